"""Recurrent cells, and the layer that runs one over a sequence.

A cell holds no weights. It is given functions for its products and its activations, so that one definition serves
plain and quantised weights alike. The layer projects the inputs of all steps by one product, ahead of the loop.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import attrs

from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.activations import Activation
from dynvm.ops.builder import Tensor, only_element, require, scalar
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.quantisation import Quantised, quantise_dynamically
from dynvm.ops.quantised_products import quantised_layer
from dynvm.ops.reductions import reduce

Product: TypeAlias = Callable[[Tensor], Tensor]  # from `[..., features]` to `[..., gates * hidden]`


def linear(weights: Tensor, bias: Tensor | None = None) -> Product:
    """The product with `weights[features, gates * hidden]`, plus the bias."""

    def product(x: Tensor) -> Tensor:
        y = matmul(x, weights)
        return y if bias is None else ew.add(y, bias)

    return product


def quantised_linear(weights: Quantised, bias: Tensor | None = None) -> Product:
    """As `linear`, in integers. Each input is first quantised over its own range."""
    return lambda x: quantised_layer(quantise_dynamically(x), weights, bias)


def clipped(activation: Activation, limit: float | None) -> Activation:
    """`activation`, of its input held between `-limit` and `limit`."""
    if limit is None:
        return activation
    return lambda x: activation(ew.clip(x, -limit, limit))


def _by_gate(x: Tensor, names: Sequence[str], hidden: Size) -> dict[str, Tensor]:
    """The gates that lie side by side along the last axis."""
    return dict(zip(names, views.split(x, x.ndim - 1, [hidden] * len(names))))


class Cell(Protocol):
    def step(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        """The next state, given one step's projected input. Each item is `[batch, hidden]`; the first is the output."""


@attrs.frozen
class RnnCell:
    """Elman's cell, whose state is its output."""

    recurrent: Product
    activation: Activation = ew.tanh

    def step(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (h,) = state
        return [self.activation(ew.add(self.recurrent(h), projected))]


@attrs.frozen
class GruCell:
    """A gated recurrent unit. `order` says how its "reset" and "update" gates, and then the "candidate", are laid out.

    The reset gate scales the candidate's part of the `recurrent` product, as in PyTorch and cuDNN. Given
    `after_reset`, it scales the state instead, as in the original paper: `after_reset` is then the candidate's product,
    and `recurrent` covers only the two gates.
    """

    recurrent: Product
    order: tuple[str, ...] = ("reset", "update", "candidate")
    gate_activation: Activation = ew.sigmoid
    candidate_activation: Activation = ew.tanh
    after_reset: Product | None = None

    def step(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (h,) = state
        hidden = h.shape[1]
        product = self.recurrent(h)
        from_input = _by_gate(projected, self.order, hidden)
        from_state = _by_gate(product, self.order if self.after_reset is None else self.order[:2], hidden)
        update = self.gate_activation(ew.add(from_input["update"], from_state["update"]))
        reset = self.gate_activation(ew.add(from_input["reset"], from_state["reset"]))
        if self.after_reset is None:
            remembered = ew.multiply(reset, from_state["candidate"])
        else:
            remembered = self.after_reset(ew.multiply(reset, h))
        candidate = self.candidate_activation(ew.add(remembered, from_input["candidate"]))
        return [ew.add(ew.multiply(ew.subtract(1, update), candidate), ew.multiply(update, h))]


@attrs.frozen
class LstmCell:
    """Long short-term memory, whose state is its output and its memory. `order` says how its gates are laid out.

    `peepholes` has, for a gate's name, the vector by which that gate also sees the memory. If `coupled`, the cell
    forgets as much as it admits, and the forget gate's own weights are unused. A `projection` maps the output to
    another width than the memory's.
    """

    recurrent: Product
    order: tuple[str, ...] = ("input", "forget", "candidate", "output")
    gate_activation: Activation = ew.sigmoid
    candidate_activation: Activation = ew.tanh
    output_activation: Activation = ew.tanh
    peepholes: dict[str, Tensor] = attrs.Factory(dict)
    coupled: bool = False
    projection: Product | None = None

    def step(self, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        h, memory = state
        gates = _by_gate(ew.add(self.recurrent(h), projected), self.order, memory.shape[1])

        def gate(name: str, seen: Tensor) -> Tensor:
            if name not in self.peepholes:
                return self.gate_activation(gates[name])
            return self.gate_activation(ew.add(gates[name], ew.multiply(self.peepholes[name], seen)))

        admit = gate("input", memory)
        keep = ew.subtract(1, admit) if self.coupled else gate("forget", memory)
        kept = ew.multiply(keep, memory)
        memory = ew.add(kept, ew.multiply(admit, self.candidate_activation(gates["candidate"])))
        output = ew.multiply(gate("output", memory), self.output_activation(memory))
        return [self.projection(output) if self.projection else output, memory]


@attrs.frozen
class Direction:
    """One pass over the sequence. `project` is the product that the cell's gates take of the input."""

    project: Product
    cell: Cell
    reverse: bool = False


class Recurrence(NamedTuple):
    outputs: Tensor  # of every step
    last: list[Tensor]  # the state after the last step


def recurrent_layer(
    x: Tensor, directions: Sequence[Direction], initial: Sequence[Tensor], lengths: Tensor | None = None
) -> Recurrence:
    """Run over `x[steps, batch, features]`, to give outputs of `[steps, directions, batch, hidden]`.

    Each item of the state, `initial` or last, is `[directions, batch, hidden]`. `lengths[batch]` says how many steps
    each sequence has. Its outputs beyond those are zeros, and so is its last state if it has none.
    """
    if lengths is not None:
        lengths = _checked_lengths(lengths, x.shape[0])
    passes = []
    for number, direction in enumerate(directions):
        projected = direction.project(x)
        first = [views.pick(state, 0, number) for state in initial]
        passes.append(_run(direction, projected, first, lengths))

    def stacked(parts: Sequence[Tensor]) -> Tensor:
        return views.concat([views.unsqueeze(part, [-3]) for part in parts], -3)

    outputs = stacked([each.outputs for each in passes])
    return Recurrence(outputs, [stacked(parts) for parts in zip(*(each.last for each in passes))])


def _checked_lengths(lengths: Tensor, steps: Size) -> Tensor:
    """As a column, which broadcasts against the state."""
    lengths = ew.cast(lengths, int64)
    shortest = only_element(reduce("min", lengths, [0]))
    require(sizes.less_equal(0, shortest), "sequence_lens holds ", shortest, ", but there are ", steps, " steps")
    longest = only_element(reduce("max", lengths, [0]))
    require(sizes.less_equal(longest, steps), "sequence_lens holds ", longest, ", but there are ", steps, " steps")
    return views.unsqueeze(lengths, [1])


def _run(direction: Direction, projected: Tensor, first: list[Tensor], lengths: Tensor | None) -> Recurrence:
    steps = projected.shape[0]

    def iteration(counter: Size, state: list[Tensor]) -> Step:
        time = steps - 1 - counter if direction.reverse else counter
        following = direction.cell.step(views.pick(projected, 0, time), state)
        output = following[0]
        if lengths is not None:
            running = ew.less(scalar(time), lengths)
            output = ew.where(running, output, 0)
            following = [ew.where(running, new, old) for new, old in zip(following, state)]
        return Step(following, [views.unsqueeze(output, [0])])

    finished = loop(steps, first, iteration)
    (outputs,) = finished.parts
    last = list(finished.state)
    if lengths is not None:
        last = [ew.where(ew.less(0, lengths), state, 0) for state in last]
    return Recurrence(views.flip(outputs, [0]) if direction.reverse else outputs, last)
