"""The table of converters, and what they share.

A converter takes a node's inputs by position, None for an absent one, and its attributes by name. An attribute that
is not among its parameters is refused. It may also ask for `opset`; for `outputs`, the number that the node has;
and for the `path` that it is on.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dynvm.errors import UnsupportedError
from dynvm.frontend.onnx import protos
from dynvm.frontend.onnx.records import Converter, ConverterFunction
from dynvm.frontend.onnx.schemas import Schema, schema_for
from dynvm.ir import dtypes
from dynvm.ir.dtypes import DType
from dynvm.ops.builder import Tensor

Function = TypeVar("Function", bound=ConverterFunction)
T = TypeVar("T")

ML_DOMAIN = "ai.onnx.ml"
CONVERTERS: dict[str, Converter] = {}  # those that ONNX has a schema for, as in "Add" and "ai.onnx.ml.Scaler"
EXTENSIONS: dict[str, Converter] = {}  # by domain and op_type, as in "com.microsoft.Gelu"
OLD_CONVERTERS: dict[str, tuple[int, Converter]] = {}  # each with the opset that replaced it
_ATTRIBUTE_TYPES: dict[object, int] = {
    int: protos.AttributeProto.INT,
    float: protos.AttributeProto.FLOAT,
    str: protos.AttributeProto.STRING,
    float | None: protos.AttributeProto.FLOAT,
    Sequence[int]: protos.AttributeProto.INTS,
    Sequence[float]: protos.AttributeProto.FLOATS,
}


def converts(*op_types: str, also: Iterable[str] = ()) -> Callable[[Function], Function]:
    """`also` names the attributes that the converter takes as `**keywords`."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            assert op_type not in CONVERTERS, op_type
            CONVERTERS[op_type] = Converter(function, frozenset([*inspect.signature(function).parameters, *also]))
        return function

    return register


def converts_before(opset: int, op_type: str, also: Iterable[str] = ()) -> Callable[[Function], Function]:
    """For the versions of a standard operator that are older than `opset`, in place of today's converter."""

    def register(function: Function) -> Function:
        assert op_type not in OLD_CONVERTERS, op_type
        schema = None if schema_for(op_type, opset - 1) else _schema_of(function)
        parameters = frozenset([*inspect.signature(function).parameters, *also])
        OLD_CONVERTERS[op_type] = opset, Converter(function, parameters, schema)
        return function

    return register


def converts_extension(name: str, like: str | None = None) -> Callable[[Function], Function]:
    """For an operator that ONNX has no schema for. The converter's annotated signature serves as one.

    It takes the attributes of the standard operator `like` too, as `**keywords`.
    """

    def register(function: Function) -> Function:
        assert name not in EXTENSIONS, name
        schema = _schema_of(function, like)
        parameters = frozenset([*inspect.signature(function).parameters, *schema.attributes])
        EXTENSIONS[name] = Converter(function, parameters, schema)
        return function

    return register


def _schema_of(function: ConverterFunction, like: str | None = None) -> Schema:
    parameters = inspect.signature(function).parameters.values()
    optional = [p.annotation is not Tensor for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    most = len(optional)
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        optional.append(False)
        most = sys.maxsize
    fewest = max((position + 1 for position, is_optional in enumerate(optional) if not is_optional), default=0)
    keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "outputs"]
    attributes = {p.name: _ATTRIBUTE_TYPES[p.annotation] for p in keywords}
    required = [p.name for p in keywords if p.default is p.empty]
    if like:
        standard = schema_for(like, sys.maxsize)
        assert standard, like
        attributes = standard.attributes | attributes
        required += standard.required
    return Schema(fewest, most, optional, attributes, required)


def converter_named(name: str, opset: int) -> Converter | None:
    """`name` is the op_type, after its domain unless that is the standard one, whose version is `opset`."""
    replaced_in, old = OLD_CONVERTERS.get(name, (0, None))
    return old if opset < replaced_in else CONVERTERS.get(name) or EXTENSIONS.get(name)


def dtype_for(code: int) -> DType:
    if code not in dtypes.BY_CODE:
        known = code in protos.TensorProto.DataType.values()
        raise UnsupportedError(
            f"the dtype {protos.TensorProto.DataType.Name(code).lower() if known else code} is not supported"
        )
    return dtypes.BY_CODE[code]


def one_of(value: T, what: str, *allowed: T) -> T:
    if value not in allowed:
        raise UnsupportedError(
            f"{what} = {value!r} is not supported\n  hint: it can be {', '.join(map(repr, allowed))}"
        )
    return value
