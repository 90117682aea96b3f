"""Stands in for other libraries' arrays on the GPU, and their streams."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_int32, c_size_t, c_uint64, c_void_p, py_object
from typing import ClassVar

import numpy as np

from dynvm.vm import dlpack
from dynvm.vm.cuda.loading import open_gpu
from tests.support import CUDA


def driver(device=CUDA):
    return open_gpu(device).driver


def call(name, *arguments, device=CUDA):
    """A function of the driver that dynvm itself has no use for."""
    with driver(device)._entered():
        assert ctypes.CFUNCTYPE(c_int, *[c_void_p] * len(arguments))(driver(device).address(name))(*arguments) == 0


def new_stream():
    """One that does not wait for the default stream, as PyTorch's do not."""
    call("cuStreamCreate", byref(stream := c_void_p()), 1)
    return stream.value


def uploaded(array, device=CUDA, managed=False, stream=None):
    """The address of a copy, which starts off any wider alignment. Given a stream, only that is sure to see it."""
    block, size = c_uint64(), array.nbytes + array.itemsize
    if managed:
        call("cuMemAllocManaged", byref(block), size, 1, device=device)
    else:
        call("cuMemAlloc_v2", byref(block), size, device=device)
    driver(device).call("cuMemcpyHtoDAsync_v2", block.value + array.itemsize, array.ctypes.data, array.nbytes, stream)
    return block.value + array.itemsize


class Foreign:
    """An array that has only `__cuda_array_interface__`."""

    def __init__(self, array, device=CUDA, **fields):
        described = {"shape": array.shape, "typestr": array.dtype.str, "data": (uploaded(array, device), False)}
        self.__cuda_array_interface__ = {"version": 3, **described, **fields}


class ByDLPack:
    """An array that has DLPack's Python methods, and like PyTorch's will not export itself if it needs gradients."""

    def __init__(self, array, managed=False, requires_grad=False, stream=None):
        self.like, self.address = array, uploaded(array, managed=managed, stream=stream)
        self.kind, self.requires_grad = dlpack.CUDA_MANAGED if managed else dlpack.CUDA, requires_grad

    def detach(self):
        other = object.__new__(type(self))
        vars(other).update(vars(self), requires_grad=False)
        return other

    def __dlpack_device__(self):
        return self.kind, 0

    def __dlpack__(self, stream=None):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        capsule = self.like.__dlpack__()
        tensor = dlpack.tensor_in(capsule)
        tensor.data, tensor.device_type = self.address, self.kind
        return capsule


@ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)
def _describe(array, out):
    array.capsule = ByDLPack.__dlpack__(array.detach())  # which holds the shape
    ctypes.memmove(out, ctypes.addressof(dlpack.tensor_in(array.capsule)), ctypes.sizeof(dlpack.DLTensor))
    return 0


@ctypes.PYFUNCTYPE(c_int, c_int32, c_int32, ctypes.POINTER(c_size_t))
def _current_stream(kind, number, out):
    out[0] = Exchanged.current[-1]
    return 0


_TABLE = np.array([1, 0, 0, 0, 0, *(ctypes.cast(f, c_void_p).value for f in (_describe, _current_stream))], np.uint64)
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


class Exchanged(ByDLPack):
    """An array with DLPack's C functions too, whose library has a current stream, as PyTorch does."""

    current: ClassVar = [0]
    __dlpack_c_exchange_api__ = _new_capsule(_TABLE.ctypes.data, dlpack.EXCHANGE_LABEL, None)

    def __init__(self, array, **settings):
        super().__init__(array, stream=self.current[-1], **settings)


def read_on(stream, array):
    """What a consumer sees that takes the array by DLPack, and copies it on its own stream."""
    capsule, copy = array.__dlpack__(stream=stream or 1), np.empty(array.shape, array.dtype)
    driver().call("cuMemcpyDtoHAsync_v2", copy.ctypes.data, dlpack.tensor_in(capsule).data, copy.nbytes, stream)
    driver().call("cuStreamSynchronize", stream)
    return copy
