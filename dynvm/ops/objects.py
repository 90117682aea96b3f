"""Builds integers, tuples and records as objects, and takes them apart.

Taking apart what was just put together, or the reverse, builds nothing. So a call whose results are only passed on
stays the last node of its block, where it becomes a tail call.
"""

from collections.abc import Sequence

from dynvm.ir.dtypes import int64
from dynvm.ir.graph import Item, MakeList, Tag, TensorType, Unwrap, Wrap
from dynvm.ir.objects import BoxType, IntType, ObjectType
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.builder import Tensor, current


def held(x: Tensor) -> ObjectType:
    """The type of `x` inside a list, tuple or record."""
    return TensorType(x.dtype, x.shape).boxed if isinstance(x.value.type, TensorType) else x.value.type


def unknown(kind: IntType, name: str) -> Symbol:
    return Symbol(name, 0, 1) if kind.boolean else Symbol(name, int64.lowest, int64.highest)


def wrap(size: Size, kind: IntType) -> Tensor:
    size = current().compact(size)
    return current().once((Wrap, size, kind), lambda: current().add(Wrap(size), (), [kind])[0])


def unwrap(x: Tensor) -> Size:
    def read() -> Symbol:
        assert isinstance(x.value.type, IntType)
        symbol = unknown(x.value.type, x.value.name)
        current().add(Unwrap(), [x], (), [symbol])
        current().once((Wrap, symbol, x.value.type), lambda: x)
        return symbol

    size = x.op.size if isinstance(x.op, Wrap) else current().once((Unwrap, x.value), read)
    return current().facts.simplify(size)


def record(kind: ObjectType, items: Sequence[Tensor], tag: int | None = None) -> Tensor:
    """Without a `tag`, a tuple or a list."""
    key = MakeList(tag), kind, *(x.value for x in items)
    return current().once(key, lambda: current().add(MakeList(tag), items, [kind])[0])


def tag_of(x: Tensor, variants: int) -> Size:
    def read() -> Symbol:
        symbol = Symbol("tag", upper=variants - 1)
        current().add(Tag(), [x], (), [symbol])
        return symbol

    if variants == 1:
        return 0
    if isinstance(x.op, MakeList):
        return x.op.tag or 0
    return current().once((Tag, x.value), read)


def field(x: Tensor, at: Size, kind: ObjectType) -> Tensor:
    """The item at a position that is in range, which is known to be of `kind`."""

    def take() -> Tensor:
        if not isinstance(kind, BoxType) or kind.extents is None:
            return current().add(Item(at), [x], [kind])[0]
        shape = tuple(Symbol("item") if size is None else size for size in kind.extents)
        defines = [size for size in shape if isinstance(size, Symbol)]
        return current().add(Item(at), [x], [TensorType(kind.dtype, shape)], defines)[0]

    if isinstance(x.op, MakeList) and isinstance(at, int):
        return x.inputs[at]
    return current().once((Item, x.value, at, kind), take)


def fields(x: Tensor, kinds: Sequence[ObjectType], tag: int | None = None) -> list[Tensor]:
    """All that a tuple holds, or a record that is known to have this `tag`."""
    items = [field(x, at, kind) for at, kind in enumerate(kinds)]
    current().once((MakeList(tag), x.value.type, *(item.value for item in items)), lambda: x)
    return items
