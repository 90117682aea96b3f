"""DLPack, by which arrays pass between libraries without a copy."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np

from dynvm.ir import dtypes

CUDA = 2
_HOST = 1, 3  # the second is pinned for a GPU
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
BFLOAT = 4
_NARROW = {
    BFLOAT: "bfloat16",
    **dict(enumerate(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), 10)),
}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
DTYPES = {
    (code, dtype.bits if dtype.kind != "bool" else 8, 1): dtype.numpy
    for dtype in (*dtypes.ALL, dtypes.float16)
    for code, kind in _KINDS.items()
    if kind == dtype.numpy.kind
}


def tensor_in(capsule: Any) -> Tensor:
    return Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


class Tensor(ctypes.Structure):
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


class Described:
    """What NumPy builds an array from. It keeps the memory's owner alive."""

    def __init__(self, owner: Any, address: int, dtype: Any, shape: Any, strides: Any) -> None:
        self.owner, self.dtype = owner, np.dtype(dtype)
        typestr = f"|V{self.dtype.itemsize}" if self.dtype.isbuiltin == 2 else self.dtype.str
        data = (address if math.prod(shape) else 256, True)  # NumPy would replace a null pointer
        self.__array_interface__ = {"version": 3, "data": data, "typestr": typestr, "shape": shape, "strides": strides}


def in_host_memory(given: Any) -> np.ndarray:
    """The memory of an array that offers DLPack. NumPy's own reader lacks the narrow floats."""
    if given.__dlpack_device__()[0] not in _HOST:
        raise TypeError("it is on a device that dynvm cannot read: copy it to the CPU")
    try:
        return np.from_dlpack(given)
    except (BufferError, RuntimeError):
        described = unpacked(given.__dlpack__())
        return np.asarray(described).view(described.dtype)


def unpacked(capsule: Any) -> Described:
    """Left unconsumed, the capsule releases the memory when it is dropped."""
    tensor = tensor_in(capsule)
    if tensor.code in _NARROW and tensor.lanes == 1:
        dtype = dtypes.BY_NAME[_NARROW[tensor.code]].numpy
    elif tensor.code in _KINDS and tensor.lanes == 1:
        dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    else:
        raise TypeError("its dtype is not one of NumPy's")
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    return Described(capsule, tensor.data + tensor.byte_offset, dtype, tuple(tensor.shape[: tensor.ndim]), strides)


@functools.lru_cache(64)
def exchange_of(kind: Any) -> tuple[Any, Any] | None:
    try:
        table = _Exchange.from_address(_capsule_pointer(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api"))
    except (AttributeError, ValueError):
        return None
    return (table.describe, table.stream) if table.major == 1 and table.describe else None
