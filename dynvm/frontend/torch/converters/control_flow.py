"""Converters for the higher-order operators. Their subgraphs take all that they use as arguments."""

from collections.abc import Sequence

from dynvm.frontend.torch.registry import Subgraph, converts
from dynvm.frontend.torch.scalars import Operand, as_condition, as_tensor
from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops import looping, padding, views
from dynvm.ops.branching import join
from dynvm.ops.builder import Tensor, current
from dynvm.ops.looping import FOREVER, Step


def _tensors(values: Sequence[Operand]) -> list[Tensor]:
    return [as_tensor(value) for value in values]


@converts("cond", namespace="higher_order")
def cond(predicate: Operand, then: Subgraph, otherwise: Subgraph, operands: Sequence[Operand]) -> Sequence[Operand]:
    outer = current()
    holds = as_condition(predicate)
    if (known := outer.truth(holds)) is not None:
        return (then if known else otherwise)(operands)
    sides = outer.branch(holds), outer.branch(1 - holds)
    results = []
    for side, subgraph in zip(sides, (then, otherwise)):
        with side.active(outer.origin):
            results.append(_tensors(subgraph(operands)))
    return join(holds, *sides, list(zip(*results)))


@converts("while_loop", namespace="higher_order")
def while_loop(
    condition: Subgraph, body: Subgraph, carried: Sequence[Operand], operands: Sequence[Operand]
) -> Sequence[Operand]:
    def goes_on(state: Sequence[Operand]) -> Size:
        (answer,) = condition([*state, *operands])
        return as_condition(answer)

    def iteration(counter: Size, state: list[Tensor]) -> Step:
        following = _tensors(body([*state, *operands]))
        return Step(following, again=goes_on(following))

    starts = goes_on(carried)
    if current().truth(starts) is False:
        return carried
    return looping.loop(sizes.select(starts, FOREVER, 0), _tensors(carried), iteration).state


@converts("scan", namespace="higher_order")
def scan(
    body: Subgraph, first: Sequence[Tensor], series: Sequence[Tensor], operands: Sequence[Operand]
) -> list[Tensor]:
    last = looping.scan(first, series, lambda given: _tensors(body([*given, *operands])))
    return [*last.state, *last.parts]


@converts("associative_scan", namespace="higher_order")
def associative_scan(combine: Subgraph, series: Sequence[Tensor], operands: Sequence[Operand]) -> list[Tensor]:
    """The entries are combined one after another."""
    heads = [padding.crop(x, {0: (0, 1)}) for x in series]
    tails = [views.narrow(x, 0, 1, x.shape[0] - 1) for x in series]

    def step(given: list[Tensor]) -> list[Tensor]:
        totals = _tensors(combine([*given, *operands]))
        return [*totals, *totals]

    later = looping.scan([views.squeeze(head, [0]) for head in heads], tails, step).parts
    return [views.concat(pair, 0) for pair in zip(heads, later)]


@converts("map_impl", namespace="higher_order")
def map_(body: Subgraph, series: Sequence[Tensor], operands: Sequence[Operand]) -> list[Tensor]:
    return scan(body, [], series, operands)


@converts("wrap_with_set_grad_enabled", namespace="higher_order")
def with_grad_mode(is_enabled: bool, body: Subgraph, *operands: Operand) -> list[Operand]:
    return body(operands)


@converts("wrap_with_autocast", namespace="higher_order")
def with_autocast(
    device: str, dtype: object, is_enabled: bool, is_cached: bool | None, body: Subgraph, *operands: Operand
) -> list[Operand]:
    """A region that casts has been decomposed, so this one only turns casting off."""
    assert not is_enabled
    return body(operands)
