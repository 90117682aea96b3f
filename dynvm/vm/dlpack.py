"""DLPack, by which arrays pass between libraries without a copy."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from dynvm.ir import dtypes

CUDA, CUDA_MANAGED = 2, 13
LEGACY_STREAM = 1  # as DLPack and `__cuda_array_interface__` number the default stream, which the driver also calls 0
PER_THREAD_STREAM = 2
EXCHANGE_NAME, EXCHANGE_LABEL = "__dlpack_c_exchange_api__", b"dlpack_exchange_api"
NEGATION_NAME = "is_neg"  # PyTorch's test for a negation that it has put off, and would leave out of an export
HOST = 1, 3  # the second is pinned for a GPU
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
BFLOAT = 4
_NARROW = {
    BFLOAT: "bfloat16",
    **dict(enumerate(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), 10)),
}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dtype_word(dtype: dtypes.DType) -> int:
    """The code, bits and lanes that DLPack gives this dtype, as one word; 0 if it has none that we read."""
    if dtype.name in _NARROW.values():
        code = next(code for code, name in _NARROW.items() if name == dtype.name)
    elif dtype in (*dtypes.ALL, dtypes.float16):
        code = next(code for code, kind in _KINDS.items() if kind == dtype.numpy.kind)
    else:
        return 0
    return code | 8 * dtype.itemsize << 8 | 1 << 16


def tensor_in(capsule: object) -> DLTensor:
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


class DLTensor(ctypes.Structure):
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
    """DLPack's table of C functions for a type of array."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_size_t * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)),
        ("stream", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p)),
    )


class Described:
    """What NumPy builds an array from. It keeps the memory's owner alive."""

    def __init__(
        self,
        owner: object,
        address: int,
        dtype: np.dtype | str,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        writable: bool = False,
    ) -> None:
        self.owner, self.dtype = owner, np.dtype(dtype)
        typestr = f"|V{self.dtype.itemsize}" if self.dtype.isbuiltin == 2 else self.dtype.str
        data = (address if math.prod(shape) else 256, not writable)  # NumPy would replace a null pointer
        self.__array_interface__ = {"version": 3, "data": data, "typestr": typestr, "shape": shape, "strides": strides}


def readable(given: Any) -> Any:
    """The array in a form that PyTorch will export, and export whole."""
    given = given.detach() if getattr(given, "requires_grad", False) else given  # a run only reads it
    return given.resolve_neg() if getattr(given, NEGATION_NAME, bool)() else given


def in_host_memory(given: Any) -> np.ndarray:
    """The memory of an array that offers DLPack. NumPy's own reader lacks the narrow floats."""
    if given.__dlpack_device__()[0] not in HOST:
        raise TypeError("it is on a device that dynvm cannot read: copy it to the CPU")
    try:
        return np.from_dlpack(given)
    except (BufferError, RuntimeError):
        described = unpacked(given.__dlpack__())
        return np.asarray(described).view(described.dtype)


def unpacked(capsule: object) -> Described:
    """Left unconsumed, the capsule releases the memory when it is dropped."""
    return _described(tensor_in(capsule), capsule)


def _described(tensor: DLTensor, owner: object) -> Described:
    if tensor.code in _NARROW and tensor.lanes == 1:
        dtype = dtypes.BY_NAME[_NARROW[tensor.code]].numpy
    elif tensor.code in _KINDS and tensor.lanes == 1:
        dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    else:
        raise TypeError("its dtype is not one of NumPy's")
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return Described(owner, tensor.data + tensor.byte_offset, dtype, tuple(tensor.shape[: tensor.ndim]), strides)


def _exchange(given: object) -> _Exchange | None:
    if not hasattr(type(given), EXCHANGE_NAME):
        return None
    table = _Exchange.from_address(_capsule_pointer(getattr(type(given), EXCHANGE_NAME), EXCHANGE_LABEL))
    return table if table.major == 1 else None


def on_gpu(given: Any, ordinal: int) -> tuple[Described, int | None]:
    """The memory of an array on that GPU, and the stream on which its library now puts its work, if it tells.

    If it does not, the memory is ready for the default stream. The C functions are preferred, since PyTorch's
    `__dlpack__` refuses a tensor that is not on its current GPU.
    """
    given = readable(given)
    table = _exchange(given)
    stream = ctypes.c_size_t()
    tensor = DLTensor()
    if table is None or table.stream(CUDA, ordinal, ctypes.byref(stream)):
        return unpacked(given.__dlpack__(stream=LEGACY_STREAM)), None
    if table.describe and not table.describe(given, ctypes.byref(tensor)):
        return _described(tensor, given), stream.value
    return unpacked(given.__dlpack__(stream=stream.value or LEGACY_STREAM)), stream.value
