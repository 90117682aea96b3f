"""ONNX's protobuf classes, without the rest of its package.

`import onnx` imports `ml_dtypes`, which takes longer than all the compiler's own modules. So the file that protoc
generated is run by itself. Protobuf keeps one class for each message, so these are the very classes that `onnx` has.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "SparseTensorProto",
    "StringStringEntryProto",
    "TensorProto",
    "TensorShapeProto",
    "TypeProto",
    "ValueInfoProto",
]


def find_in_onnx(module: str) -> ModuleSpec:
    """Where a module of the package `onnx` is. Nothing is imported."""
    package = importlib.util.find_spec("onnx")
    found = package and PathFinder.find_spec(f"onnx.{module}", package.submodule_search_locations)
    if not found:
        raise ModuleNotFoundError(f"No module named 'onnx.{module}'", name="onnx")
    return found


def _generated_module() -> ModuleType:
    spec = find_in_onnx("onnx_ml_pb2")
    if spec.name in sys.modules:
        return importlib.import_module(spec.name)
    module = importlib.util.module_from_spec(spec)
    assert spec.loader
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        StringStringEntryProto,
        TensorProto,
        TensorShapeProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    _module = _generated_module()
    globals().update({name: getattr(_module, name) for name in __all__})
