"""Turns an ONNX model into a function of the graph IR."""

from typing import Any

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.onnx import control_flow, math, selection, shapes  # noqa: F401 (they register converters)
from dynvm.frontend.onnx.files import open_model
from dynvm.frontend.onnx.reader import Name, read_model
from dynvm.frontend.onnx.registry import dtype_for
from dynvm.frontend.onnx.walk import build_graph
from dynvm.frontend.paths import Path
from dynvm.ir import sizes
from dynvm.ir.graph import Function, TensorType, Value
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.builder import Builder, Tensor

_OVERRIDABLE_FROM = 4  # before this IR version, every initializer had to be listed as an input too


def import_onnx(source: Any) -> Function:
    """The graph IR for a path, bytes or a `ModelProto`."""
    model, folder = open_model(source)
    graph = read_model(model, folder)
    inputs = [name for name in graph.inputs if name.array is None or model.ir_version >= _OVERRIDABLE_FROM]
    params = tuple(Value(_input_type(name), name.text) for name in inputs)
    path = Path(Builder(), {name: Tensor(param) for name, param in zip(inputs, params)})
    results = tuple(Name(name.text) for name in graph.outputs)
    build_graph(path, graph, results)
    path.merge(finally_=True)
    if path.failure is not None:
        raise ShapeError(path.failure)
    symbols = tuple(size for param in params for size in param.type.shape if isinstance(size, Symbol))
    body = path.builder.block([path.names[name] for name in results], params, symbols)
    return Function(body, tuple(name.text for name in results), {n.text: n.array for n in inputs if n.array})


def _input_type(name: Name) -> TensorType:
    """Every unknown size gets a symbol of its own: files give one name to sizes that differ."""
    if not isinstance(name.text, str):
        raise ModelError(f"the name of input {name.text!r} is not UTF-8")
    if name.declared.WhichOneof("value") != "tensor_type":
        raise UnsupportedError(f"input {name.text!r} is not a tensor")
    declared = name.declared.tensor_type
    try:
        dtype = dtype_for(declared.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}\n  at input {name.text!r}") from None
    if not declared.HasField("shape"):
        if name.array:
            return name.array.type
        raise UnsupportedError(
            f"input {name.text!r} has no declared rank\n  hint: give it a shape; its sizes may be unknown"
        )

    def size(axis: int, dim: Any) -> Size:
        if dim.HasField("dim_value") and dim.dim_value > sizes.MAX_DIM:
            raise ModelError(f"axis {axis} of input {name.text!r} is too long: {dim.dim_value}")
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        return Symbol(str(dim.dim_param) or f"{name.text}_{axis}")

    return TensorType(dtype, tuple(size(axis, dim) for axis, dim in enumerate(declared.shape.dim)))
