"""What crosses a branch or a loop. Tuples and dicts are taken apart at compile time, and cost nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import attrs

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.python.arrays import Array, as_tensor, is_weak, weak_type
from dynvm.frontend.python.dtypes import result_type
from dynvm.frontend.python.values import pack, unpack
from dynvm.ir.graph import TensorType
from dynvm.ir.objects import IntType
from dynvm.ops import objects
from dynvm.ops.builder import Builder, Tensor

_NUMBERS = (bool, int, float)


@attrs.frozen
class Flat:
    outline: object  # the tuples and dicts, with `...` for each leaf
    leaves: list[Tensor]
    numbers: list[type | None]  # which of Python's numbers each leaf acts as, if any

    def value(self) -> Any:
        return _filled(self.outline, map(_unpacked, self.leaves, self.numbers))


def flatten(value: object) -> Flat:
    found: list[object] = []

    def outline(item: object) -> object:
        if isinstance(item, tuple | dict):
            return _mapped(item, outline)
        if item is not None:
            found.append(item)
        return None if item is None else ...

    shape = outline(value)
    return Flat(shape, [pack(item) for item in found], [weak_type(item) if is_weak(item) else None for item in found])


def _mapped(container: Any, change: Callable[[object], object]) -> object:
    if isinstance(container, dict):
        return {key: change(item) for key, item in container.items()}
    return getattr(type(container), "_make", tuple)(map(change, container))


def _filled(outline: object, leaves: Iterator[object]) -> object:
    if outline is ...:
        return next(leaves)
    return outline and _mapped(outline, lambda item: _filled(item, leaves))


def _unpacked(leaf: Tensor, number: type | None) -> object:
    value = unpack(leaf)
    if isinstance(value, Array):
        value.weak = number is not None
    return value


def _shown(flat: Flat) -> str:
    names = (_Text(str(objects.held(x) if not isinstance(x.value.type, TensorType) else x.dtype)) for x in flat.leaves)
    return repr(_filled(flat.outline, names))


class _Text(str):
    __repr__ = str.__str__


def unified(first: tuple[Builder, Flat], second: tuple[Builder, Flat], what: str) -> tuple[Flat, Flat]:
    """Both with one outline, and with each number turned into what it meets on the other side."""
    a, b = first[1], second[1]
    if a.outline != b.outline or _named_apart(a.outline, b.outline):
        hint = "\n  hint: every path must return a value" if a.outline is None or b.outline is None else ""
        raise ModelError(f"{what} differ: one is {_shown(a)} and the other {_shown(b)}{hint}")
    order = _in_order_of(a.outline, _filled(b.outline, iter(range(len(b.leaves)))))  # dicts may differ in order
    a = Flat(a.outline, list(a.leaves), list(a.numbers))
    b = Flat(a.outline, [b.leaves[at] for at in order], [b.numbers[at] for at in order])
    for at in range(len(order)):
        if all(isinstance(flat.leaves[at].value.type, TensorType | IntType) for flat in (a, b)):
            _unify_leaf([(first[0], a), (second[0], b)], at, what)
    return a, b


def _unify_leaf(sides: list[tuple[Builder, Flat]], at: int, what: str) -> None:
    """Bring one leaf, which is an array or an integer on each side, to one type. The `Flat`s change in place."""
    values = [flat.leaves[at].value for _, flat in sides]
    numbers = [flat.numbers[at] for _, flat in sides]
    shapes = [list(value.shape) if isinstance(value.type, TensorType) else [] for value in values]
    if len(shapes[0]) != len(shapes[1]):
        hint = "sizes may vary, but the number of axes may not"
        raise ShapeError(f"{what} differ in rank: {shapes[0]} and {shapes[1]}\n  hint: {hint}")
    number = None if None in numbers else max(numbers, key=_NUMBERS.index)
    dtype = result_type(*(own() if own else value.dtype.numpy for own, value in zip(numbers, values)))
    in_register = all(isinstance(value.type, IntType) for value in values)
    for (builder, flat), own, value in zip(sides, numbers, values):
        if own is not None:
            with builder.active(builder.origin):
                given = _unpacked(flat.leaves[at], own)
                flat.leaves[at] = pack(given, IntType(number is bool)) if in_register else as_tensor(given, dtype)
        elif value.dtype.numpy != dtype:
            one, other = (kind.__name__ if kind else each.dtype for kind, each in zip(numbers, values))
            raise ModelError(f"{what} differ in dtype: {one} and {other}\n  hint: use astype")
        flat.numbers[at] = number


def _named_apart(a: object, b: Any) -> bool:
    """Whether equal outlines have named tuples whose fields differ, which `==` does not see."""
    if isinstance(a, dict):
        return any(_named_apart(item, b[key]) for key, item in a.items())
    names = {each._fields for each in (a, b) if hasattr(each, "_fields")}
    return isinstance(a, tuple) and (len(names) > 1 or any(map(_named_apart, a, b)))


def _in_order_of(outline: Any, filled: Any) -> list[int]:
    if outline is ... or outline is None:
        return [filled] if outline else []
    keys = outline if isinstance(outline, dict) else range(len(outline))
    return [at for key in keys for at in _in_order_of(outline[key], filled[key])]
