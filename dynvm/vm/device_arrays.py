"""Other libraries' arrays, which go in without a copy; and those in a GPU's memory, which come out so too."""

import ctypes
import functools
import math
import struct
from typing import Any

import numpy as np

from dynvm.errors import InputError
from dynvm.gpu.cuda.driver import Driver
from dynvm.ir import dtypes

_DLPACK_CUDA = 2
_DLPACK_HOST = 1, 3  # the second is pinned for a GPU
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_DLPACK_BFLOAT = 4
_DLPACK_NARROW = {
    _DLPACK_BFLOAT: "bfloat16",
    **dict(enumerate(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), 10)),
}
_LEGACY_STREAM = 1  # as both protocols number the default stream
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class OnDevice(np.ndarray):
    """How the native entry takes and gives device memory. Its data pointer is the GPU's: never read its elements."""

    owner: Any

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU>"


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Exchange(ctypes.Structure):
    """DLPack's table of C functions for a type of array, which are many times quicker than its Python methods."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_size_t * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)),
        ("stream", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)),
    )


_Answers = ctypes.c_uint64 * 7
_ANSWERS = struct.Struct("QiiiBBHQQQQ")  # a `_DLTensor`, then a stream
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0))  # to make arrays at any address
_DTYPES = {
    (code, dtype.bits if dtype.kind != "bool" else 8, 1): dtype.numpy
    for dtype in (*dtypes.ALL, dtypes.float16)
    for code, kind in _DLPACK_KINDS.items()
    if kind == dtype.numpy.kind
}


def _tensor_in(capsule: Any) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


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
        return _DLPACK_CUDA, 0

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """A run has finished before it returns, so no stream needs to wait."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared on its GPU; .numpy() gives a copy")
        is_bfloat = self.dtype.name == "bfloat16"  # which NumPy will not export
        capsule = (self._memory.view(np.uint16) if is_bfloat else self._memory).__dlpack__()
        if is_bfloat:
            _tensor_in(capsule).code = _DLPACK_BFLOAT
        _tensor_in(capsule).device_type = _DLPACK_CUDA
        return capsule

    def numpy(self) -> np.ndarray:
        """A copy in the host's memory."""
        copy = np.empty(self.shape, self.dtype)
        if copy.size:
            self._driver.call("cuMemcpyDtoH_v2", copy.ctypes.data, self._memory.ctypes.data, copy.nbytes)
        return copy

    def __repr__(self) -> str:
        return f"<dynvm.DeviceArray: {self.dtype}{list(self.shape)}>"


class _Described:
    """What NumPy builds an `OnDevice` from. It keeps the memory's owner alive."""

    def __init__(self, owner: Any, address: int, dtype: Any, shape: Any, strides: Any) -> None:
        self.owner, self.dtype = owner, np.dtype(dtype)
        typestr = f"|V{self.dtype.itemsize}" if self.dtype.isbuiltin == 2 else self.dtype.str
        data = (address if math.prod(shape) else 256, True)  # NumPy would replace a null pointer
        self.__array_interface__ = {"version": 3, "data": data, "typestr": typestr, "shape": shape, "strides": strides}


def is_on_device(given: Any) -> bool:
    if hasattr(given, "__dlpack_device__"):
        return given.__dlpack_device__()[0] == _DLPACK_CUDA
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
    if (exchange := _exchange(kind)) is None or getattr(given, "requires_grad", False):
        return given
    describe, current_stream = exchange
    answers = _Answers()
    try:
        if describe(given, answers) or answers[1] != _DLPACK_CUDA:  # with the number of the GPU in its high half
            return given
        current_stream(_DLPACK_CUDA, 0, ctypes.addressof(answers) + ctypes.sizeof(_DLTensor))
        data, _, _, rank, code, bits, lanes, shape, steps, offset, stream = _ANSWERS.unpack(answers)
        if stream > _LEGACY_STREAM or not data:
            return given
        dtype, numbers = _DTYPES[code, bits, lanes], f"{rank}q"
        strides = [step * bits // 8 for step in struct.unpack_from(numbers, _MEMORY, steps)] if steps else None
        array = OnDevice(struct.unpack_from(numbers, _MEMORY, shape), dtype, _MEMORY[1:], data + offset - 1, strides)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError):
        return given  # for `on_device` to explain
    array.owner = given
    return array


@functools.lru_cache(64)
def _exchange(kind: Any) -> tuple[Any, Any] | None:
    try:
        table = _Exchange.from_address(_capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api"))
    except (AttributeError, ValueError):
        return None
    return (table.describe, table.stream) if table.major == 1 and table.describe else None


def _by_dlpack(given: Any) -> _Described:
    if given.__dlpack_device__()[1] != 0:
        raise ValueError("it is not on the first GPU")
    return _unpacked(given.__dlpack__(stream=_LEGACY_STREAM))


def in_host_memory(given: Any) -> np.ndarray:
    """The memory of an array that offers DLPack. NumPy's own reader lacks the narrow floats."""
    if given.__dlpack_device__()[0] not in _DLPACK_HOST:
        raise TypeError("it is on a device that dynvm cannot read: copy it to the CPU")
    try:
        return np.from_dlpack(given)
    except (BufferError, RuntimeError):
        described = _unpacked(given.__dlpack__())
        return np.asarray(described).view(described.dtype)


def _unpacked(capsule: Any) -> _Described:
    """Left unconsumed, the capsule releases the memory when it is dropped."""
    tensor = _tensor_in(capsule)
    if tensor.code in _DLPACK_NARROW and tensor.lanes == 1:
        dtype = dtypes.BY_NAME[_DLPACK_NARROW[tensor.code]].numpy
    elif tensor.code in _DLPACK_KINDS and tensor.lanes == 1:
        dtype = np.dtype(f"{_DLPACK_KINDS[tensor.code]}{tensor.bits // 8}")
    else:
        raise TypeError("its dtype is not one of NumPy's")
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return _Described(capsule, tensor.data + tensor.byte_offset, dtype, tuple(tensor.shape[: tensor.ndim]), strides)


def _by_interface(given: Any, driver: Driver) -> _Described:
    fields = given.__cuda_array_interface__
    if fields.get("mask") is not None:
        raise TypeError("it has a mask")
    if fields.get("stream") not in (None, _LEGACY_STREAM):
        driver.call("cuStreamSynchronize", fields["stream"])
    return _Described(given, fields["data"][0], fields["typestr"], tuple(fields["shape"]), fields.get("strides"))


def exposed(array: np.ndarray, driver: Driver | None) -> Any:
    """An array from the native entry, in the form that users get."""
    return DeviceArray(array, driver) if driver and isinstance(array, OnDevice) else array
