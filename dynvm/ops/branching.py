"""Joins two branches that were built apart into an `If`."""

from collections.abc import Sequence
from typing import Any

from dynvm.errors import ModelError
from dynvm.ir import sizes
from dynvm.ir.graph import Box, If, TensorType, Wrap
from dynvm.ir.objects import BoxType, common
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops import objects
from dynvm.ops.builder import Builder, Tensor, current


def same_rank(a: Tensor, b: Tensor) -> bool:
    return isinstance(a.value.type, TensorType) and isinstance(b.value.type, TensorType) and a.ndim == b.ndim


def join(condition: Size, then: Builder, otherwise: Builder, pairs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """For each pair, the first if `condition` holds and else the second. Tensors that differ in rank are boxed."""
    local = {symbol for side in (then, otherwise) for node in side.nodes for symbol in node.defines}
    fresh: dict[tuple[Size, Size], Symbol] = {}

    def is_outer(*many: Size) -> bool:
        return local.isdisjoint(sizes.symbols_of(many))

    def extent(a: Size, b: Size) -> Size:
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
            return objects.wrap(sizes.select(condition, a.op.size, b.op.size), a.value.type)
        these, those = a.known, b.known
        if these is None or those is None or a.dtype.name == "uint64" or not is_outer(*these, *those):
            return None
        values = tuple(sizes.select(condition, x, y) for x, y in zip(these, those))
        return current().from_sizes(values, a.value.type.shape, a.dtype)

    def passed(a: Tensor, b: Tensor) -> tuple[Any, Tensor, Tensor]:
        if not all(isinstance(x.value.type, TensorType | BoxType) for x in (a, b)):
            return common(objects.held(a), objects.held(b)), a, b
        if a.dtype is not b.dtype:
            raise ModelError(f"the branches give {a.dtype} and {b.dtype} for one result")
        if not same_rank(a, b):
            return BoxType(a.dtype), _box(then, a), _box(otherwise, b)
        return TensorType(a.dtype, tuple(map(extent, a.value.type.shape, b.value.type.shape))), a, b

    merged = [a if a.value is b.value else choice(a, b) for a, b in pairs]
    rows = [passed(*pair) for pair, found in zip(pairs, merged) if found is None]
    blocks = [side.block([row[n] for row in rows]) for n, side in enumerate((then, otherwise), 1)]
    outputs = iter(current().add(If(condition), (), [row[0] for row in rows], fresh.values(), blocks))
    return [found or next(outputs) for found in merged]


def _box(builder: Builder, x: Tensor) -> Tensor:
    return x if isinstance(x.value.type, BoxType) else builder.add(Box(), [x], [BoxType(x.dtype)])[0]
