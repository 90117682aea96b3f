"""Arrays in a CUDA GPU's memory, which go in and come out without a copy."""

import ctypes
import struct
from typing import Any

import numpy as np

from dynvm.errors import InputError
from dynvm.gpu.cuda.driver import Driver
from dynvm.vm import dlpack

_LEGACY_STREAM = 1  # as both protocols number the default stream


class OnDevice(np.ndarray):
    """How the native entry takes and gives device memory. Its data pointer is the GPU's: never read its elements."""

    owner: Any

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU>"


_Answers = ctypes.c_uint64 * 7
_ANSWERS = struct.Struct("QiiiBBHQQQQ")  # a `dlpack.Tensor`, then a stream
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0))  # to make arrays at any address


class DeviceArray:
    """An output on the GPU. PyTorch, CuPy and JAX take it without a copy, by DLPack or `__cuda_array_interface__`."""

    def __init__(self, memory: OnDevice, driver: Driver) -> None:
        self._memory, self._driver = memory, driver
        self.shape, self.dtype = memory.shape, memory.dtype

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address = self._memory.ctypes.data if self._memory.size else 0
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": (address, False), "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, 0

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """A run has finished before it returns, so no stream needs to wait."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared on its GPU; .numpy() gives a copy")
        is_bfloat = self.dtype.name == "bfloat16"  # which NumPy will not export
        capsule = (self._memory.view(np.uint16) if is_bfloat else self._memory).__dlpack__()
        if is_bfloat:
            dlpack.tensor_in(capsule).code = dlpack.BFLOAT
        dlpack.tensor_in(capsule).device_type = dlpack.CUDA
        return capsule

    def numpy(self) -> np.ndarray:
        """A copy in the host's memory."""
        copy = np.empty(self.shape, self.dtype)
        if copy.size:
            self._driver.call("cuMemcpyDtoH_v2", copy.ctypes.data, self._memory.ctypes.data, copy.nbytes)
        return copy

    def __repr__(self) -> str:
        return f"<dynvm.DeviceArray: {self.dtype}{list(self.shape)}>"


def is_on_device(given: Any) -> bool:
    if hasattr(given, "__dlpack_device__"):
        return given.__dlpack_device__()[0] == dlpack.CUDA
    return hasattr(given, "__cuda_array_interface__")


def on_device(given: Any, driver: Driver | None) -> OnDevice:
    """The memory of an array that `is_on_device`, once the work that fills it is ordered before ours."""
    if driver is None:
        raise InputError("is on a GPU, but the VM does not run on CUDA\n  hint: compile for 'cuda', or copy it")
    if isinstance(given, DeviceArray) and given._driver is driver:
        return given._memory
    try:
        described = _by_dlpack(given) if hasattr(given, "__dlpack_device__") else _by_interface(given, driver)
        array = np.asarray(described).view(described.dtype, OnDevice)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot be shared: {error}") from None
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        raise InputError("is on the GPU, so it must be contiguous\n  hint: use .contiguous() or the like")
    return array


def lent(given: Any, driver: Driver) -> Any:
    """The memory of an array on the GPU if that is quick to find, or else `given`. The native entry checks the rest."""
    kind: Any = type(given)
    if kind is DeviceArray:
        return given._memory if given._driver is driver else given
    if (exchange := dlpack.exchange_of(kind)) is None or getattr(given, "requires_grad", False):
        return given
    describe, current_stream = exchange
    answers = _Answers()
    try:
        if describe(given, answers) or answers[1] != dlpack.CUDA:  # with the number of the GPU in its high half
            return given
        current_stream(dlpack.CUDA, 0, ctypes.addressof(answers) + ctypes.sizeof(dlpack.Tensor))
        data, _, _, rank, code, bits, lanes, shape, steps, offset, stream = _ANSWERS.unpack(answers)
        if stream > _LEGACY_STREAM or not data:
            return given
        dtype, numbers = dlpack.DTYPES[code, bits, lanes], f"{rank}q"
        strides = [step * bits // 8 for step in struct.unpack_from(numbers, _MEMORY, steps)] if steps else None
        array = OnDevice(struct.unpack_from(numbers, _MEMORY, shape), dtype, _MEMORY[1:], data + offset - 1, strides)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError):
        return given  # for `on_device` to explain
    array.owner = given
    return array


def _by_dlpack(given: Any) -> dlpack.Described:
    if given.__dlpack_device__()[1] != 0:
        raise ValueError("it is not on the first GPU")
    return dlpack.unpacked(given.__dlpack__(stream=_LEGACY_STREAM))


def _by_interface(given: Any, driver: Driver) -> dlpack.Described:
    fields = given.__cuda_array_interface__
    if fields.get("mask") is not None:
        raise TypeError("it has a mask")
    if fields.get("stream") not in (None, _LEGACY_STREAM):
        driver.call("cuStreamSynchronize", fields["stream"])
    return dlpack.Described(given, fields["data"][0], fields["typestr"], tuple(fields["shape"]), fields.get("strides"))


def exposed(array: np.ndarray, driver: Driver | None) -> Any:
    """An array from the native entry, in the form that users get."""
    return DeviceArray(array, driver) if driver and isinstance(array, OnDevice) else array
