"""What crosses a branch or a loop. Tuples and dicts are taken apart at compile time, and cost nothing."""

from __future__ import annotations

from collections.abc import Iterator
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
    outline: Any  # the tuples and dicts, with `...` for each leaf
    leaves: list[Tensor]
    numbers: list[type | None]  # which of Python's numbers each leaf acts as, if any

    def value(self) -> Any:
        return _filled(self.outline, map(_unpacked, self.leaves, self.numbers))


def flatten(value: Any) -> Flat:
    found: list[Any] = []

    def outline(item: Any) -> Any:
        if isinstance(item, tuple | dict):
            return _mapped(item, outline)
        if item is not None:
            found.append(item)
        return None if item is None else ...

    shape = outline(value)
    return Flat(shape, [pack(item) for item in found], [weak_type(item) if is_weak(item) else None for item in found])


def _mapped(container: Any, change: Any) -> Any:
    if isinstance(container, dict):
        return {key: change(item) for key, item in container.items()}
    return getattr(type(container), "_make", tuple)(map(change, container))


def _filled(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is ...:
        return next(leaves)
    return outline and _mapped(outline, lambda item: _filled(item, leaves))


def _unpacked(leaf: Tensor, number: type | None) -> Any:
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
    (_, a), (_, b) = sides = first, second
    if a.outline != b.outline or _named_apart(a.outline, b.outline):
        hint = "\n  hint: every path must return a value" * (a.outline is None or b.outline is None)
        raise ModelError(f"{what} differ: one is {_shown(a)} and the other {_shown(b)}{hint}")
    order = _in_order_of(a.outline, _filled(b.outline, iter(range(len(b.leaves)))))  # dicts may differ in order
    flats = (
        Flat(a.outline, list(a.leaves), list(a.numbers)),
        Flat(a.outline, [b.leaves[at] for at in order], [b.numbers[at] for at in order]),
    )
    for at in range(len(order)):
        numbers, kinds = [flat.numbers[at] for flat in flats], [flat.leaves[at].value.type for flat in flats]
        if not all(isinstance(kind, TensorType | IntType) for kind in kinds):
            continue
        if len({getattr(kind, "ndim", 0) for kind in kinds}) > 1:
            shapes = " and ".join(str(list(getattr(kind, "shape", ()))) for kind in kinds)
            raise ShapeError(f"{what} differ in rank: {shapes}\n  hint: sizes may vary, but the number of axes may not")
        number = None if None in numbers else max(numbers, key=_NUMBERS.index)
        dtype = result_type(*(n() if n else kind.dtype.numpy for n, kind in zip(numbers, kinds)))
        in_register = all(isinstance(kind, IntType) for kind in kinds)
        for (builder, _), flat, own, kind in zip(sides, flats, numbers, kinds):
            if own is None and kind.dtype.numpy != dtype:
                shown = (n.__name__ if n else kind.dtype for n, kind in zip(numbers, kinds))
                raise ModelError("{} differ in dtype: {} and {}\n  hint: use astype".format(what, *shown))
            if own is not None:
                with builder.active(builder.origin):
                    given = _unpacked(flat.leaves[at], own)
                    flat.leaves[at] = pack(given, IntType(number is bool)) if in_register else as_tensor(given, dtype)
            flat.numbers[at] = number
    return flats


def _named_apart(a: Any, b: Any) -> bool:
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
