"""Joins two branches that were built apart into an `If`."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from dynvm.errors import ModelError
from dynvm.ir import sizes
from dynvm.ir.graph import Box, Check, If, TensorType, Type, Wrap, sizes_in
from dynvm.ir.objects import BoxType, IntType, common
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops import objects
from dynvm.ops.builder import Builder, Tensor, current
from dynvm.ops.folding import Folded, Unwrapped, fixed_shape, unwrapped


class _Output(NamedTuple):
    """An output of the `If`, and what each branch gives for it."""

    type: Type
    then: Tensor
    otherwise: Tensor


def same_rank(a: Tensor, b: Tensor) -> bool:
    return isinstance(a.value.type, TensorType) and isinstance(b.value.type, TensorType) and a.ndim == b.ndim


def join(condition: Size, then: Builder, otherwise: Builder, pairs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """For each pair, the first if `condition` holds and else the second. Tensors that differ in rank are boxed."""
    local = {symbol for side in (then, otherwise) for node in side.nodes for symbol in node.defines}
    fresh: dict[tuple[Size, Size], Symbol] = {}

    def is_outer(*many: Size) -> bool:
        """Whether the sizes mean something outside the branches."""
        return local.isdisjoint(sizes.symbols_of(many))

    def extent(a: Size, b: Size) -> Size:
        """One size for both branches: either of the two, if it holds in the other branch too, or else a symbol."""
        a, b = then.facts.simplify(a), otherwise.facts.simplify(b)
        for size, side, other in (a, otherwise, b), (b, then, a):
            if is_outer(size) and side.facts.simplify(size) == other:
                return size
        lows, highs = zip(sizes.bounds(a), sizes.bounds(b))
        return fresh.setdefault((a, b), Symbol("merged", max(min(lows), 0), min(max(highs), sizes.MAX_DIM)))

    def choice(a: Tensor, b: Tensor) -> Tensor | None:
        """The merged value without the `If`, where both sides have sizes that mean something outside them."""
        if a.value.type != b.value.type:
            return None
        if isinstance(a.op, Wrap) and isinstance(b.op, Wrap) and is_outer(a.op.size, b.op.size):
            assert isinstance(a.value.type, IntType)
            return objects.wrap(sizes.select(condition, a.op.size, b.op.size), a.value.type)
        these, those = a.known, b.known
        if these is None or those is None or a.dtype.name == "uint64" or not is_outer(*these, *those):
            return None
        values = tuple(sizes.select(condition, x, y) for x, y in zip(these, those))
        return current().from_sizes(values, fixed_shape(a.value.tensor_type), a.dtype)

    def output_for(a: Tensor, b: Tensor) -> _Output:
        if not all(isinstance(x.value.type, TensorType | BoxType) for x in (a, b)):
            return _Output(common(objects.held(a), objects.held(b)), a, b)
        if a.dtype is not b.dtype:
            raise ModelError(f"the branches give {a.dtype} and {b.dtype} for one result")
        if not same_rank(a, b):
            return _Output(common(objects.held(a), objects.held(b)), _box(then, a), _box(otherwise, b))
        if then.halves and (a.value in then.halves.unrounded or b.value in then.halves.unrounded):
            a, b = _widen(then, a), _widen(otherwise, b)
        shape = tuple(map(extent, a.value.shape, b.value.shape))
        return _Output(TensorType(a.dtype, shape), a, b)

    def either(a: Folded, b: Folded) -> Folded:
        this, that = unwrapped(a), unwrapped(b)
        size = sizes.select(condition, this.size, that.size)
        checks = [(1 - condition, check) for check in this.checks] + [(condition, check) for check in that.checks]
        if not isinstance(a, Unwrapped) and not isinstance(b, Unwrapped):
            return size
        return Unwrapped(size, tuple(Check(sizes.maximum(idle, x.condition), x.message) for idle, x in checks))

    def finished(output: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """The `If`'s output for this pair: in the pair's dtype, and with its sizes if only wrapping hid them."""
        if isinstance(output.value.type, TensorType) and output.dtype is not a.dtype:
            return current().narrow(output, a.dtype)
        if a.value.type != b.value.type or (these := a.folded) is None or (those := b.folded) is None:
            return output
        if a.dtype.name == "uint64" or not is_outer(*sizes_in(these + those)):
            return output
        return attrs.evolve(output, if_unwrapped=tuple(map(either, these, those)))

    merged = [a if a.value is b.value else choice(a, b) for a, b in pairs]
    left = [pair for pair, found in zip(pairs, merged) if found is None]
    needed = [output_for(a, b) for a, b in left]
    blocks = [then.block([each.then for each in needed]), otherwise.block([each.otherwise for each in needed])]
    given = current().add(If(condition), (), [each.type for each in needed], fresh.values(), blocks)
    outputs = (finished(output, *pair) for output, pair in zip(given, left))
    return [found or next(outputs) for found in merged]


def _widen(builder: Builder, x: Tensor) -> Tensor:
    with builder.active(builder.origin):
        return builder.widen(x)


def _box(builder: Builder, x: Tensor) -> Tensor:
    return x if isinstance(x.value.type, BoxType) else builder.add(Box(), [x], [BoxType(x.dtype)])[0]
