"""dynvm compiles a tensor model once and runs it at any size. The names here are its whole public interface."""

from dynvm.system import platforms  # noqa: F401 (first, to refuse one that cannot work)

# isort: split
from dynvm.api import bench, compile, explain, profile
from dynvm.bytecode.executable import Executable, load
from dynvm.errors import (
    DataError,
    DeviceError,
    DynvmError,
    FileError,
    InputError,
    ModelError,
    ResourceError,
    ScheduleError,
    ScriptError,
    ShapeError,
    UnsupportedError,
)
from dynvm.vm.device_arrays import DeviceArray
from dynvm.vm.machine import VirtualMachine
from dynvm.vm.streams import Stream
from dynvm.vm.structures import Closure

__version__ = "0.1.0"
__all__ = [
    "Closure",
    "DataError",
    "DeviceArray",
    "DeviceError",
    "DynvmError",
    "Executable",
    "FileError",
    "InputError",
    "ModelError",
    "ResourceError",
    "ScheduleError",
    "ScriptError",
    "ShapeError",
    "Stream",
    "UnsupportedError",
    "VirtualMachine",
    "bench",
    "compile",
    "explain",
    "load",
    "profile",
]
