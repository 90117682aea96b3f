"""ONNX Runtime's Python interface: `from dynvm import ort` takes the place of `import onnxruntime as ort`."""

import importlib
import sys
from typing import Any

from dynvm.ort.binding import IOBinding
from dynvm.ort.defaults import set_default_logger_severity, set_seed
from dynvm.ort.descriptions import VERSION, ModelMetadata, NodeArg
from dynvm.ort.missing import MissingError
from dynvm.ort.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from dynvm.ort.providers import get_all_providers, get_available_providers, get_device
from dynvm.ort.session import InferenceSession
from dynvm.ort.switching import NAME, StandIn, install
from dynvm.ort.values import OrtValue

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
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
__version__ = VERSION

sys.meta_path.append(StandIn)  # It is added here so that assigning to `sys.modules` is enough to switch a process.


def get_version_string() -> str:
    """The version of ONNX Runtime whose interface this follows."""
    return __version__


def _ignored(*args: object, **kwargs: object) -> None:
    """Does nothing: dynvm has no verbose log, no telemetry and no libraries to preload."""


set_default_logger_verbosity = disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignored


def __getattr__(name: str) -> Any:
    """`capi` is imported on first use. So are the real package's tools, for `from onnxruntime import quantization`."""
    if name == "capi":
        return importlib.import_module(f"{__name__}.capi")
    if not name.startswith("_") and StandIn.find_spec(f"{NAME}.{name}"):
        return importlib.import_module(f"{NAME}.{name}")
    raise MissingError(name)
