"""Describes a function's inputs and outputs, as users and saved files see them."""

from dynvm.bytecode.program import Entry, Spec
from dynvm.compiler.emitting.linker import Linker
from dynvm.errors import UnsupportedError
from dynvm.ir import sizes
from dynvm.ir.graph import Array, Function, TensorType, Value
from dynvm.ir.maps import MapLayout
from dynvm.ir.names import Names
from dynvm.ir.objects import BoxType, innermost
from dynvm.ir.sizes import Size

_MOST_AXES = 64  # NumPy's limit
_LONGEST_SHOWN = 40  # terms of a size, beyond which its text would help no one


def describe_entry(name: str, routine: int, function: Function, linker: Linker, names: Names) -> Entry:
    def text(size: Size | None) -> int | str:
        if size is None or sizes.weight(size) > _LONGEST_SHOWN:
            return "?"
        return size if isinstance(size, int) else sizes.format_size(size, lambda symbol: names(symbol, symbol.name))

    def spec(name: str, value: Value, layout: MapLayout | None, default: Array | None = None) -> Spec:
        shape = _shape_of(value)
        if shape is not None and len(shape) > _MOST_AXES:
            raise UnsupportedError(f"{name!r} has rank {len(shape)}, but a NumPy array has at most {_MOST_AXES} axes")
        kind = value.type.boxed if isinstance(value.type, TensorType) else value.type
        stored = (linker.weights.offset_of(default), default.data.shape) if default else None
        return Spec(name, kind, None if shape is None else tuple(map(text, shape)), stored, layout)

    inputs = tuple(
        spec(param.name, param, function.input_maps.get(param.name), function.defaults.get(param.name))
        for param in function.body.params
    )
    layouts = map(function.output_maps.get, function.output_names)
    outputs = tuple(map(spec, function.output_names, function.body.results, layouts))
    return Entry(name, routine, inputs, outputs, function.vocabulary, function.state, function.nesting)


def _shape_of(value: Value) -> tuple[Size | None, ...] | None:
    """That of the tensor, or of the tensors in the list, if its rank is fixed."""
    if isinstance(value.type, TensorType):
        return value.shape
    item = innermost(value.type)
    return item.extents if isinstance(item, BoxType) else None
