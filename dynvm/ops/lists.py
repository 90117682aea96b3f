"""Sequences and optionals, which are both lists: an optional holds one item or none."""

from collections.abc import Sequence
from typing import Any

import attrs

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.ir import sizes
from dynvm.ir.graph import Item, Length, ListType, MakeList, Splice, TensorType
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.builder import Tensor, current, require


def holding(container: str, item: Tensor) -> ListType:
    """The type of a list with just `item` in it."""
    if isinstance(kind := item.value.type, ListType):
        if (container, kind.containers) != ("optional", ("sequence",)):
            raise UnsupportedError(f"a {container} cannot hold a {kind.containers[0]}")
        return attrs.evolve(kind, containers=(container, *kind.containers))
    return ListType((container,), item.dtype, tuple(size if isinstance(size, int) else None for size in item.shape))


def common_type(a: Any, b: Any) -> ListType:
    """The narrowest list type that covers both."""
    if not (isinstance(a, ListType) and isinstance(b, ListType)) or (a.containers, a.dtype) != (b.containers, b.dtype):
        raise ModelError("a sequence or optional meets a value of another type")
    if a.mixed or b.mixed or ranks_differ(a, b):
        return attrs.evolve(a, extents=None, mixed=True)
    if a.extents is None or b.extents is None:
        return b if a.extents is None else a
    return attrs.evolve(a, extents=tuple(x if x == y else None for x, y in zip(a.extents, b.extents)))


def ranks_differ(a: ListType, b: ListType) -> bool:
    return a.extents is not None and b.extents is not None and len(a.extents) != len(b.extents)


def is_list(x: Tensor, container: str) -> bool:
    return isinstance(x.value.type, ListType) and x.value.type.containers[0] == container


def empty(kind: ListType) -> Tensor:
    return current().add(MakeList(), (), [kind])[0]


def make(container: str, items: Sequence[Tensor]) -> Tensor:
    kind = holding(container, items[0])
    for other in items[1:]:
        kind = common_type(kind, holding(container, other))
    return current().add(MakeList(), items, [kind])[0]


def length(items: Tensor) -> Size:
    if not isinstance(items.value.type, ListType):
        raise ModelError("expected a sequence, but found a tensor")
    if isinstance(items.op, MakeList):
        return len(items.inputs)

    def measure() -> Symbol:
        symbol = Symbol("length", upper=1 if is_list(items, "optional") else sizes.MAX_DIM)
        current().add(Length(), [items], (), [symbol])
        return symbol

    return current().facts.simplify(current().once((Length, items.value), measure))


def _position(items: Tensor, at: Size, room: int = 0) -> Size:
    count = length(items)
    inside = sizes.minimum(sizes.less_equal(-count, at), sizes.less(at, count + room))
    require(inside, "position ", at, " is out of range for a sequence of length ", count)
    return current().facts.simplify(sizes.select(sizes.less(at, 0), at + count, at))


def item(items: Tensor, at: Size) -> Tensor:
    at, kind = _position(items, at), items.value.type
    if isinstance(items.op, MakeList) and isinstance(at, int):
        return items.inputs[at]
    if len(kind.containers) > 1:
        return current().add(Item(at), [items], [attrs.evolve(kind, containers=kind.containers[1:])])[0]
    if kind.mixed:
        raise UnsupportedError("an item is taken from a sequence or optional whose tensors differ in rank")
    if kind.extents is None:
        raise ShapeError("an item is taken from a sequence or optional that is always empty")
    shape = tuple(Symbol("item") if size is None else size for size in kind.extents)
    defines = [size for size in shape if isinstance(size, Symbol)]
    return current().add(Item(at), [items], [TensorType(kind.dtype, shape)], defines)[0]


def insert(items: Tensor, new: Tensor, at: Size | None = None) -> Tensor:
    at = length(items) if at is None else _position(items, at, room=1)
    return _spliced(at, [items, new], common_type(items.value.type, holding("sequence", new)), 1)


def erase(items: Tensor, at: Size = -1) -> Tensor:
    return _spliced(_position(items, at), [items], items.value.type, -1)


def _spliced(at: Size, inputs: list[Tensor], kind: ListType, change: int) -> Tensor:
    count = length(inputs[0]) + change
    (items,) = current().add(Splice(at), inputs, [kind])
    current().once((Length, items.value), lambda: count)
    return items


def as_optional(x: Tensor) -> Tensor:
    return x if is_list(x, "optional") else make("optional", [x])
