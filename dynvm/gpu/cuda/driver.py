"""The CUDA driver API, from libcuda or from the emulator that stands in for it."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from dynvm.errors import DeviceError, DynvmError, ResourceError

# Every function gives a CUresult. Where cuda.h renames one with a macro, this is the name that the macro gives.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, c_ubyte, c_size_t, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
}
CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": 2,
    "CUDA_ERROR_NO_DEVICE": 100,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
}
_OLDEST_DRIVER = 13000  # that reads the PTX of the CUDA 13.0 toolkit
_WITHOUT = "to test without a GPU, use device='cuda-emulated'"


def libcuda(path: str = "libcuda.so.1") -> Callable[[str], int]:
    """The addresses of the real driver's functions."""
    try:
        library = ctypes.CDLL(path)
    except OSError:
        raise DeviceError(
            f"there is no NVIDIA driver: {path} cannot be loaded\n  hint: install one; {_WITHOUT}"
        ) from None
    return lambda name: ctypes.cast(library[name], c_void_p).value or 0


class Driver:
    """The first device, in its primary context, which PyTorch and CuPy use too."""

    def __init__(self, address: Callable[[str], int]) -> None:
        self.address = address
        started = self._function("cuInit")(0)
        if started == CONSTANTS["CUDA_ERROR_NO_DEVICE"] or (not started and not self.get("cuDeviceGetCount")):
            raise DeviceError(f"the NVIDIA driver finds no GPU\n  hint: check CUDA_VISIBLE_DEVICES; {_WITHOUT}")
        if started:
            raise self.error(started, "starting the NVIDIA driver")
        if (version := self.get("cuDriverGetVersion")) < _OLDEST_DRIVER:
            found = f"{version // 1000}.{version % 1000 // 10}"
            raise DeviceError(
                f"the NVIDIA driver supports CUDA {found}, but 13.0 is needed\n  hint: upgrade the driver"
            )
        device = self.get("cuDeviceGet", 0)
        parts = (CONSTANTS[f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"] for part in ("MAJOR", "MINOR"))
        self.capability = tuple(self.get("cuDeviceGetAttribute", part, device) for part in parts)
        self.context = self.get("cuDevicePrimaryCtxRetain", device)

    def _function(self, name: str) -> Any:
        return ctypes.CFUNCTYPE(c_int, *FUNCTIONS[name])(self.address(name))

    def call(self, name: str, *args: Any) -> None:
        if hasattr(self, "context"):
            self._function("cuCtxSetCurrent")(self.context)
        if result := self._function(name)(*args):
            raise self.error(result, name)

    def get(self, name: str, *args: Any) -> int:
        """Call a function whose first parameter is where it puts its answer."""
        answer = FUNCTIONS[name][0]._type_()
        self.call(name, ctypes.byref(answer), *args)
        return answer.value

    def error(self, result: int, doing: str) -> DynvmError:
        if result == CONSTANTS["CUDA_ERROR_OUT_OF_MEMORY"]:
            return ResourceError(f"the GPU is out of memory, in {doing}\n  hint: free some, or use a smaller model")
        texts = c_char_p(), c_char_p()
        for name, text in zip(("cuGetErrorName", "cuGetErrorString"), texts):
            self._function(name)(result, ctypes.byref(text))
        name, description = ((text.value or b"unknown").decode(errors="replace") for text in texts)
        return DeviceError(f"the GPU failed in {doing}: {description} ({name}, {result})")
