"""The table of converters, and what they share.

A converter takes a node's inputs by position, None for an absent one, and its attributes by name. An attribute that
is not among its parameters is refused. It may also ask for `opset`; for `outputs`, the number that the node has;
and for the `path` that it is on.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import onnx

from dynvm.errors import UnsupportedError
from dynvm.frontend.onnx.records import Converter, ConverterFunction
from dynvm.ir import dtypes
from dynvm.ir.dtypes import DType
from dynvm.ops.builder import Tensor

Function = TypeVar("Function", bound=ConverterFunction)
T = TypeVar("T")

ML_DOMAIN = "ai.onnx.ml"
CONVERTERS: dict[str, Converter] = {}  # those that ONNX has a schema for, as in "Add" and "ai.onnx.ml.Scaler"
EXTENSIONS: dict[str, Converter] = {}  # by domain and op_type, as in "com.microsoft.Gelu"
_Schema = onnx.defs.OpSchema
_ATTRIBUTE_TYPES = {
    int: _Schema.AttrType.INT,
    float: _Schema.AttrType.FLOAT,
    str: _Schema.AttrType.STRING,
    Sequence[int]: _Schema.AttrType.INTS,
}


def converts(*op_types: str, also: Iterable[str] = ()) -> Callable[[Function], Function]:
    """`also` names the attributes that the converter takes as `**keywords`."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            assert op_type not in CONVERTERS, op_type
            CONVERTERS[op_type] = Converter(function, frozenset([*inspect.signature(function).parameters, *also]))
        return function

    return register


def converts_extension(name: str) -> Callable[[Function], Function]:
    """For an operator that ONNX has no schema for. The converter's annotated signature serves as one."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        options = _Schema.FormalParameterOption
        inputs = [
            _Schema.FormalParameter(
                p.name, "T", param_option=options.Single if p.annotation is Tensor else options.Optional
            )
            for p in parameters.values()
            if p.kind is not p.KEYWORD_ONLY
        ]
        attributes = [
            _Schema.Attribute(p.name, _ATTRIBUTE_TYPES[p.annotation], required=p.default is p.empty)
            for p in parameters.values()
            if p.kind is p.KEYWORD_ONLY and p.name != "outputs"
        ]
        schema = _Schema(name, "", 1, inputs=inputs, attributes=attributes, type_constraints=[("T", [], "")])
        EXTENSIONS[name] = Converter(function, frozenset(parameters), schema)
        return function

    return register


def dtype_for(code: int) -> DType:
    if code not in dtypes.BY_CODE:
        known = code in onnx.TensorProto.DataType.values()
        raise UnsupportedError(
            f"the dtype {onnx.TensorProto.DataType.Name(code).lower() if known else code} is not supported"
        )
    return dtypes.BY_CODE[code]


def one_of(value: T, what: str, *allowed: T) -> T:
    if value not in allowed:
        raise UnsupportedError(
            f"{what} = {value!r} is not supported\n  hint: it can be {', '.join(map(repr, allowed))}"
        )
    return value
