"""ONNX Runtime's Python interface: `from dynvm import ort` takes the place of `import onnxruntime as ort`."""

from typing import Any

from dynvm.ort.descriptions import ModelMetadata, NodeArg
from dynvm.ort.missing import IOBinding, MissingError, OrtValue
from dynvm.ort.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from dynvm.ort.providers import get_all_providers, get_available_providers, get_device
from dynvm.ort.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
__version__ = "1.32.0"  # of the ONNX Runtime whose interface this follows, since programs compare it with those


def _ignored(*args: object, **kwargs: object) -> None:
    """Does nothing: dynvm has no log, no telemetry and no libraries to preload."""


set_default_logger_severity = set_default_logger_verbosity = _ignored
disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignored


def __getattr__(name: str) -> Any:
    raise MissingError(name)
