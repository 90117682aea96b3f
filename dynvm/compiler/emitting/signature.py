"""Describes a function's inputs and outputs, as users and saved files see them."""

from typing import Any

from dynvm.bytecode.program import Entry, Spec
from dynvm.compiler.emitting.linker import Linker
from dynvm.errors import UnsupportedError
from dynvm.ir import sizes
from dynvm.ir.graph import Array, Function, TensorType, Value
from dynvm.ir.names import Names
from dynvm.ir.objects import innermost
from dynvm.ir.sizes import Size

_MOST_AXES = 64
_LONGEST_SHOWN = 40  # terms of a size


def describe_entry(name: str, routine: int, function: Function, linker: Linker, names: Names) -> Entry:
    def text(size: Size | None) -> int | str:
        if size is None or sizes.weight(size) > _LONGEST_SHOWN:
            return "?"
        return size if isinstance(size, int) else sizes.format_size(size, lambda symbol: names(symbol, symbol.name))

    def spec(name: str, value: Value, default: Array | None = None) -> Spec:
        plain = isinstance(value.type, TensorType)
        shape: Any = value.shape if plain else getattr(innermost(value.type), "extents", None)
        if len(shape or ()) > _MOST_AXES:
            raise UnsupportedError(f"{name!r} has rank {len(shape)}, but a NumPy array has at most {_MOST_AXES} axes")
        stored = (linker.weight(default), default.data.shape) if default else None
        return Spec(name, value.type.boxed if plain else value.type, shape and tuple(map(text, shape)), stored)

    inputs = tuple(spec(param.name, param, function.defaults.get(param.name)) for param in function.body.params)
    return Entry(name, routine, inputs, tuple(map(spec, function.output_names, function.body.results)))
