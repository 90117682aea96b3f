"""Sequences and optionals, which are both lists: an optional holds one item or none."""

from collections.abc import Sequence

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Length, MakeList, Splice
from dynvm.ir.objects import BoxType, ListType, Nothing, ObjectType, common
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.conditions import between, from_start
from dynvm.ops.objects import field, held, record


def is_list(x: Tensor, container: str) -> bool:
    """`container` is "sequence" or "optional"."""
    return isinstance(x.value.type, ListType) and x.value.type.optional == (container == "optional")


def empty(kind: ListType) -> Tensor:
    return record(kind, ())


def empty_sequence(dtype: DType) -> Tensor:
    return empty(ListType(Nothing(dtype)))


def _type_of(items: Tensor) -> ListType:
    if not isinstance(items.value.type, ListType):
        raise ModelError("expected a sequence, but found a tensor")
    return items.value.type


def make(container: str, items: Sequence[Tensor]) -> Tensor:
    item: ObjectType = Nothing()
    for x in items:
        item = common(item, held(x))
    kind = ListType(item, container == "optional")
    return record(kind, items)


def length(items: Tensor) -> Size:
    kind = _type_of(items)
    if isinstance(items.op, MakeList):
        return len(items.inputs)

    def measure() -> Symbol:
        symbol = Symbol("length", upper=1 if kind.optional else sizes.MAX_DIM)
        current().add(Length(), [items], (), [symbol])
        return symbol

    return current().facts.simplify(current().once((Length, items.value), measure))


def _position(items: Tensor, at: Size, room: int = 0) -> Size:
    count = length(items)
    inside = between(-count, at, count + room - 1)
    require(inside, "position ", at, " is out of range for a sequence of length ", count)
    return current().facts.simplify(from_start(at, count))


def item(items: Tensor, at: Size) -> Tensor:
    found = item_or_box(items, at)
    if isinstance(found.value.type, BoxType):
        raise UnsupportedError("an item is taken from a sequence or optional whose tensors differ in rank")
    return found


def item_or_box(items: Tensor, at: Size) -> Tensor:
    """A tensor comes in a box if its rank is not known."""
    at = _position(items, at)
    kind = _type_of(items)
    if isinstance(items.op, MakeList) and isinstance(at, int):
        return items.inputs[at]
    if isinstance(kind.item, Nothing):
        raise ShapeError("an item is taken from a sequence or optional that is always empty")
    return field(items, at, kind.item)


def insert(items: Tensor, new: Tensor, at: Size | None = None) -> Tensor:
    at = length(items) if at is None else _position(items, at, room=1)
    return _spliced(at, [items, new], common(_type_of(items), ListType(held(new))), 1)


def erase(items: Tensor, at: Size = -1) -> Tensor:
    return _spliced(_position(items, at), [items], _type_of(items), -1)


def _spliced(at: Size, inputs: list[Tensor], kind: ObjectType, change: int) -> Tensor:
    """The list that is `change` items longer. Its length is remembered, so that it need not be measured."""
    count = length(inputs[0]) + change
    (items,) = current().once(
        (Splice(at), *(x.value for x in inputs)), lambda: current().add(Splice(at), inputs, [kind])
    )
    current().once((Length, items.value), lambda: count)
    return items


def as_optional(x: Tensor) -> Tensor:
    return x if is_list(x, "optional") else make("optional", [x])
