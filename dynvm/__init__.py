"""dynvm compiles a tensor model once and runs it at any size. The names here are its whole public interface."""

from dynvm.api import compile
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
    ShapeError,
    UnsupportedError,
)
from dynvm.vm.device_arrays import DeviceArray
from dynvm.vm.machine import VirtualMachine

__all__ = [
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
    "ShapeError",
    "UnsupportedError",
    "VirtualMachine",
    "compile",
    "load",
]
