"""The sizes of inputs that a user pins or bounds by name, with `dims=`."""

import operator
from collections.abc import Mapping
from typing import SupportsIndex

from dynvm.errors import InputError
from dynvm.ir import sizes
from dynvm.ir.graph import TensorType, Type, Value, map_sizes
from dynvm.ir.names import Names
from dynvm.ir.sizes import Shape, Symbol
from dynvm.ops.builder import Builder


class Limits:
    """A name stands for every axis that is declared with it. It may also be spelled as signatures show it."""

    def __init__(self, dims: object = None) -> None:
        if dims is not None and not isinstance(dims, Mapping):
            raise InputError(f"dims must be a dict such as {{'batch': 1}}, not {type(dims).__name__}")
        self._ranges = {name: _range(name, given) for name, given in (dims or {}).items()}
        self._seen: dict[str, None] = {}

    def _of(self, symbol: Symbol) -> tuple[int, int]:
        spellings = symbol.name, Names()(symbol, symbol.name)
        self._seen.update(dict.fromkeys(spellings))
        return next((self._ranges[name] for name in spellings if name in self._ranges), (0, sizes.MAX_DIM))

    def inputs(self, types: list[tuple[str, Type]], builder: Builder) -> tuple[tuple[Value, ...], tuple[Symbol, ...]]:
        """Values of these types with their sizes pinned, and the symbols that are left, which `builder` then checks."""
        axes = {
            size: (f"axis {axis} of input {name!r} is ", *self._of(size))
            for name, kind in reversed(types)
            for axis, size in enumerate(_shape_of(kind))
            if isinstance(size, Symbol)
        }
        pinned = {symbol: low for symbol, (_, low, high) in axes.items() if low == high}
        for symbol, (label, low, high) in axes.items():
            if low < high:
                problem = label, symbol, f", but {symbol.name} was compiled for {low} to {high}"
                builder.require(sizes.less_equal(low, symbol), *problem)
                builder.require(sizes.less_equal(symbol, high), *problem)
        values = tuple(
            Value(map_sizes(kind, lambda size: sizes.substitute(size, pinned)), name) for name, kind in types
        )
        shapes = (_shape_of(value.type) for value in values)
        return values, tuple(dict.fromkeys(size for shape in shapes for size in shape if isinstance(size, Symbol)))

    def need_all_used(self) -> None:
        if unknown := [name for name in self._ranges if name not in self._seen]:
            known = ", ".join(map(repr, sorted(self._seen))) or "none"
            raise InputError(f"no input has a size named {unknown[0]!r}\n  hint: those that vary are {known}")


def _shape_of(kind: Type) -> Shape:
    return kind.shape if isinstance(kind, TensorType) else ()


def _range(name: object, given: object) -> tuple[int, int]:
    ends = given if isinstance(given, tuple | list) else (given, given)
    if len(ends) == 2 and all(isinstance(end, SupportsIndex) and not isinstance(end, bool) for end in ends):
        low, high = map(operator.index, ends)
        if 0 <= low <= high <= sizes.MAX_DIM:
            return low, high
    raise InputError(f"the size {name!r} must be an integer from 0 up, or a pair (lowest, highest), not {given!r}")
