"""The types of objects: values that carry their own sizes, so that they can be stored, passed on and returned.

None of these types holds a symbol. Saved files describe their inputs and outputs with them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from dynvm.errors import ModelError
from dynvm.ir.dtypes import BY_NAME, DType
from dynvm.ir.frozen import Frozen

# A loop may raise a rank with every iteration, so the ranks that are provided for must end somewhere.
MOST_GROWN_AXES = 16


class BoxType(Frozen, hidden=("ranks",)):
    """A tensor. `extents` has None on each axis that is not fixed, and is None itself if even the rank is not.

    `ranks` then has those that are possible, if they are known. Any that it leaves out are above all that it has.
    """

    dtype: DType
    extents: tuple[int | None, ...] | None = None
    ranks: tuple[int, ...] | None = None

    def __str__(self) -> str:
        sizes = ["..."] if self.extents is None else ["?" if size is None else str(size) for size in self.extents]
        return f"{self.dtype}[{', '.join(sizes)}]"


class IntType(Frozen):
    boolean: bool = False

    def __str__(self) -> str:
        return "bool" if self.boolean else "int"


class Nothing(Frozen):
    """The items of a list that is always empty. ONNX knows their dtype even so."""

    dtype: DType | None = None

    def __str__(self) -> str:
        return "nothing" if self.dtype is None else f"{self.dtype}[...]"


class ListType(Frozen):
    """An `optional` holds one item or none."""

    item: ObjectType
    optional: bool = False

    def __str__(self) -> str:
        return f"{'optional' if self.optional else 'sequence'} of {self.item}"


class TupleType(Frozen):
    items: tuple[ObjectType, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.items))})"


class RecordType(Frozen):
    """One of the `Variant`s that the program lists under this name. Its tag is the position of that."""

    name: str

    def __str__(self) -> str:
        return self.name


class FunctionType(Frozen):
    params: tuple[ObjectType, ...]
    result: ObjectType

    def __str__(self) -> str:
        return f"{TupleType(self.params)} -> {self.result}"


class Variant(Frozen):
    name: str
    fields: tuple[str, ...]
    types: tuple[ObjectType, ...]


ObjectType: TypeAlias = BoxType | IntType | Nothing | ListType | TupleType | RecordType | FunctionType
Records: TypeAlias = dict[str, tuple[Variant, ...]]
CLASSES = {cls.__name__: cls for cls in (*ObjectType.__args__, Variant)}


def common(a: ObjectType, b: ObjectType) -> ObjectType:
    """The narrowest type that covers both."""
    if isinstance(b, Nothing):
        a, b = b, a
    match a, b:
        case Nothing(dtype), _ if dtype is None or not isinstance(b, BoxType | Nothing) or b.dtype in (dtype, None):
            return a if b == Nothing() else b
        case BoxType(dtype, these), BoxType(other, those) if dtype is other:
            if these is None or those is None or len(these) != len(those):
                return BoxType(dtype, ranks=_ranks_of_either(a, b))
            return BoxType(dtype, tuple(x if x == y else None for x, y in zip(these, those)))
        case ListType(), ListType() if a.optional == b.optional:
            return ListType(common(a.item, b.item), a.optional)
        case TupleType(), TupleType() if len(a.items) == len(b.items):
            return TupleType(tuple(map(common, a.items, b.items)))
    if a != b:
        raise ModelError(f"a value is {a} in one place and {b} in another")
    return a


def _ranks_of_either(a: BoxType, b: BoxType) -> tuple[int, ...] | None:
    these, those = (box.ranks if box.extents is None else (len(box.extents),) for box in (a, b))
    if these is None or those is None:
        return None
    return tuple(sorted(rank for rank in {*these, *those} if rank <= MOST_GROWN_AXES)) or None


def innermost(kind: Any) -> Any:
    """What is inside all the lists."""
    return innermost(kind.item) if isinstance(kind, ListType) else kind


def lacks_rank(kind: object) -> bool:
    return isinstance(item := innermost(kind), BoxType) and item.extents is None


def reachable(roots: Iterable[ObjectType], records: Records) -> Iterator[ObjectType]:
    """`roots`, and each type that a value of those can hold or give."""
    found = list(dict.fromkeys(roots))
    for kind in found:  # which grows meanwhile
        yield kind
        match kind:
            case ListType(inner) | FunctionType(_, inner):
                inside: Sequence[ObjectType] = [inner]
            case TupleType(inside):
                pass
            case RecordType(name):
                inside = [field for variant in records[name] for field in variant.types]
            case _:
                inside = []
        found += [each for each in dict.fromkeys(inside) if each not in found]


def to_json(item: object) -> object:
    if isinstance(item, DType):
        return {"DType": item.name}
    if isinstance(item, Frozen):
        return {type(item).__name__: to_json(tuple(item.as_dict().values()))}
    return list(map(to_json, item)) if isinstance(item, tuple) else item


def from_json(item: object) -> Any:
    if isinstance(item, dict):
        ((name, content),) = item.items()
        return BY_NAME[content] if name == "DType" else CLASSES[name](*from_json(content))
    return tuple(map(from_json, item)) if isinstance(item, (list, tuple)) else item
