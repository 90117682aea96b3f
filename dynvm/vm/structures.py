"""Values other than arrays, to and from the flat tables that the native entry takes and gives.

A table has a row for each object, which refers to others by their positions. So no side needs recursion, and a record
that occurs twice crosses once. Going in, a row is `(dtype, array)`, `(INTEGER_ROW, value)` or `(LIST_ROW, tag,
*positions)`, and follows those that it refers to. Coming out, it is an array, an int or `(tag, *positions)`.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dynvm.bytecode.program import Program
from dynvm.errors import DynvmError, InputError
from dynvm.ir.dtypes import dtype_of
from dynvm.ir.objects import (
    BoxType,
    FunctionType,
    IntType,
    ListType,
    Nothing,
    ObjectType,
    Records,
    RecordType,
    TupleType,
)
from dynvm.vm.state import INTEGER_ROW, LIST_ROW, NO_TAG

T = TypeVar("T")
Kind = TypeVar("Kind")


class Table(list[tuple[Any, ...]]):
    """The native entry trusts these rows, so it takes them in this class alone."""


_Items: TypeAlias = Iterator[tuple[object, ObjectType]]  # what an object holds, with the types
_Layout: TypeAlias = tuple[int, tuple[str, ...], tuple[ObjectType, ...], Callable[[object], tuple[object, ...]]]


class Closure:
    """A function that a model returned, with the values that it keeps. Call it, or pass it back to the model."""

    def __init__(self, program: Program, kind: FunctionType, rows: Table, apply: Callable[..., Any]) -> None:
        self._program, self._type, self._rows, self._apply = program, kind, rows, apply

    def __call__(self, *args: object) -> Any:
        return self._apply(self, *args)

    def __repr__(self) -> str:
        return f"<dynvm.Closure: {self._type}>"


class Structures:
    """Converts for one program. `array(given, type)` gives an array that the native entry can take."""

    def __init__(
        self, program: Program, classes: Mapping[str, type], array: Callable[[object, BoxType], np.ndarray]
    ) -> None:
        self.program, self.classes, self.array = program, classes, array
        self._variant: Callable[[type, str], _Layout] = functools.lru_cache(256)(
            functools.partial(_variant, program.records)
        )

    def encode(self, value: object, kind: ObjectType, name: str) -> Table:
        rows = Table()
        seen: dict[int | None, int | None] = {}  # by its `id`, the row of each record, or None while inside it
        kept = []  # the records, so that no `id` is used twice
        add, variant = rows.append, self._variant  # The loop below runs once for each object.
        # For each object being filled: what remains of it, its row so far, the names of its fields, its key in `seen`.
        stack: list[tuple[_Items, list[int], tuple[str, ...] | None, int | None]]
        stack = [(iter([(value, kind)]), [LIST_ROW, NO_TAG], None, None)]
        try:
            while True:
                rest, row, _, key = stack[-1]
                for given, kind in rest:
                    if type(kind) is RecordType:
                        tag, fields, types, read = variant(type(given), kind.name)
                        if (inner := id(given)) not in seen:
                            seen[inner] = None
                            kept.append(given)
                            try:
                                stack.append((zip(read(given), types), [LIST_ROW, tag], fields, inner))
                            except AttributeError as error:
                                raise InputError(f"lacks the field {error.name}") from None
                            break
                        if (earlier := seen[inner]) is None:
                            raise InputError("contains itself")
                        row.append(earlier)
                        continue
                    if type(kind) is BoxType:
                        add((kind.dtype.code, self.array(given, kind)))
                    elif type(kind) is IntType:
                        add((INTEGER_ROW, as_integer(given, kind)))
                    elif type(kind) is FunctionType:
                        rows += self._closure(given, kind, len(rows))
                    else:
                        assert isinstance(kind, (ListType, TupleType, Nothing))
                        stack.append((_items(given, kind), [LIST_ROW, NO_TAG], None, None))
                        break
                    row.append(len(rows) - 1)
                else:
                    stack.pop()
                    if not stack:
                        return rows
                    seen[key] = position = len(rows)
                    stack[-1][1].append(position)
                    add(tuple(row))
        except DynvmError as error:
            steps = [f".{fields[len(row) - 2]}" if fields else f"[{len(row) - 2}]" for _, row, fields, _ in stack[1:]]
            path = "".join(steps if len(steps) < 12 else [*steps[:5], " ... ", *steps[-5:]])
            raise type(error)(f"input {name!r}{path} {error}") from None

    def _closure(self, given: object, kind: FunctionType, start: int) -> list[tuple[Any, ...]]:
        if not isinstance(given, Closure) or given._program is not self.program or given._type != kind:
            raise InputError(
                f"must be a function of type {kind} that this executable returned\n"
                "  hint: no Python runs during a call, so pass Python's own functions inside the model"
            )
        return [(*row[:2], *(at + start for at in row[2:])) if row[0] == LIST_ROW else row for row in given._rows]

    def decode(
        self,
        rows: Sequence[Any],
        kinds: Sequence[ObjectType],
        expose: Callable[[np.ndarray], object],
        applier: Callable[[FunctionType], Callable[..., object]],
    ) -> list[Any]:
        """The items of the first row. `applier(type)` gives the function that calls a closure of that type."""

        def inside(position: int, kind: ObjectType) -> Sequence[ObjectType] | None:
            if type(kind) is RecordType:
                return self.program.records[kind.name][rows[position][0]].types
            if type(kind) is ListType:
                return [kind.item] * (len(rows[position]) - 1)
            return kind.items if type(kind) is TupleType else None

        def make(position: int, kind: ObjectType, items: list[object]) -> object:
            row = rows[position]
            match kind:
                case BoxType():
                    return expose(row)
                case IntType(boolean):
                    return bool(row) if boolean else row
                case RecordType(name):
                    return self.classes[self.program.records[name][row[0]].name](*items)
                case ListType(_, True):
                    return items[0] if items else None
                case FunctionType():
                    return Closure(self.program, kind, _kept_by(rows, position), applier(kind))
            return items if type(kind) is ListType else tuple(items)

        return _bottom_up(rows, list(zip(rows[0][1:], kinds)), inside, make)


def _bottom_up(
    rows: Sequence[Any],
    roots: list[tuple[int, Kind]],
    inside: Callable[[int, Kind], Sequence[Kind] | None],
    make: Callable[[int, Kind, list[T]], T],
) -> list[T]:
    """`make(position, type, items)` for each root, with the same done first for the rows `inside` it."""
    made: dict[int, T] = {}
    pending = list(roots)
    while pending:
        position, kind = pending[-1]
        kinds = None if position in made else inside(position, kind)
        items = rows[position][1:] if kinds else ()
        if missing := [pair for pair in zip(items, kinds or ()) if pair[0] not in made]:
            pending += missing
            continue
        pending.pop()
        if position not in made:
            made[position] = make(position, kind, [made[at] for at in items])
    return [made[position] for position, _ in roots]


def _kept_by(rows: Sequence[Any], closure: int) -> Table:
    """The rows with which a closure goes back in. What it keeps has no declared type."""
    table = Table()

    def make(position: int, kind: None, items: list[int]) -> int:
        if isinstance(row := rows[position], tuple):
            table.append((LIST_ROW, row[0], *items))
        else:
            table.append((INTEGER_ROW, row) if isinstance(row, int) else (dtype_of(row.dtype).code, row))
        return len(table) - 1

    def inside(position: int, kind: None) -> list[None] | None:
        return [None] * len(rows[position]) if isinstance(rows[position], tuple) else None

    _bottom_up(rows, [(closure, None)], inside, make)
    return table


def _variant(records: Records, cls: type, family: str) -> _Layout:
    """The tag, the names and types of the fields, and a function that reads those and perhaps more."""
    families = {variant.name: (name, tag) for name in records for tag, variant in enumerate(records[name])}
    name, tag = next((families[base.__name__] for base in cls.__mro__ if base.__name__ in families), ("", 0))
    if name != family:
        raise InputError(f"is {cls.__name__}, but must be {' or '.join(each.name for each in records[family])}")
    variant = records[family][tag]
    padding = ["__class__"] * (2 - len(variant.fields))  # so that it always gives a tuple
    return tag, variant.fields, variant.types, operator.attrgetter(*variant.fields, *padding)


def _items(given: object, kind: ListType | TupleType | Nothing) -> _Items:
    if isinstance(kind, Nothing):
        raise InputError("is one item too many: this list must be empty")
    if isinstance(kind, ListType) and kind.optional:
        return iter([] if given is None else [(given, kind.item)])
    if not isinstance(given, (list, tuple)):
        what = "a sequence, so it must be a list" if isinstance(kind, ListType) else "a tuple, so it must be one"
        raise InputError(f"is {what}, not {type(given).__name__}")
    if isinstance(kind, TupleType) and len(given) != len(kind.items):
        raise InputError(f"has {len(given)} items, but must have {len(kind.items)}")
    return zip(given, kind.items if isinstance(kind, TupleType) else [kind.item] * len(given))


def as_integer(given: Any, kind: IntType) -> int:
    is_bool = isinstance(given, bool) or getattr(given, "dtype", None) == np.bool_
    try:
        value = operator.index(np.asarray(given, np.int8) if is_bool else given)
    except TypeError:
        value = None
    if value is None or (kind.boolean and not is_bool):
        raise InputError(f"is {type(given).__name__}, but must be {'a bool' if kind.boolean else 'an int'}")
    if not -(1 << 63) <= value < 1 << 63:
        raise InputError("does not fit in 64 bits")
    return value
