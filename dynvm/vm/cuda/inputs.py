"""Takes arrays that are on the GPU, and has the call run on their stream. All of this runs with the GIL held."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from dynvm.gpu.cuda.driver import CONSTANTS
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import Int32, Pointer, Struct, size_of
from dynvm.vm import python_api as py
from dynvm.vm.cuda.state import Cuda
from dynvm.vm.dlpack import CUDA, CUDA_MANAGED, LEGACY_STREAM, PER_THREAD_STREAM
from dynvm.vm.launches import note
from dynvm.vm.state import NO_STREAM, Execution, InputPort


class NativeDLTensor(Struct):
    """DLPack's DLTensor."""

    data: int
    device_type: Int32
    device_id: Int32
    rank: Int32
    dtype: Int32  # its code, bits and lanes
    shape: Pointer[int]
    strides: Pointer[int]
    byte_offset: int


class Exchange(Struct):
    """DLPack's table of C functions for a type of array, which are many times quicker than its Python methods."""

    major: Int32
    minor: Int32
    unused: Annotated[Pointer[int], 4]
    describe: Callable[[Any, NativeDLTensor], Int32]
    current_stream: Callable[[Int32, Int32, Pointer[int]], Int32]


@script
def _cuda(call: Execution) -> Cuda:
    return reinterpret(Cuda, call.machine.device)


@script
def room_to_describe() -> NativeDLTensor:
    return reinterpret(NativeDLTensor, pointer_into(allocate((size_of(NativeDLTensor) // 8,), int64)))


@native
def describe_foreign(call: Execution, given: py.PyArray, port: InputPort, found: NativeDLTensor) -> bool:
    """Whether another library's array, such as PyTorch's, is contiguous on our GPU and has the port's type and rank.

    If so, the call follows that library's current stream. Whatever is refused here is explained by `device_arrays`.
    """
    cuda, stream = _cuda(call), pointer_into(allocate((1,), int64))
    capsule = py.PyObject_GetAttr(given.type, cuda.exchange_name)
    exchange: Exchange = reinterpret(Exchange, py.PyCapsule_GetPointer(capsule, cuda.exchange_label) if capsule else 0)
    py.Py_DecRef(capsule)
    can_describe = exchange.major == 1 and reinterpret(int, exchange.describe) != 0 if exchange else False
    if not can_describe or exchange.describe(given, found):
        py.PyErr_Clear()
        return False
    if found.device_type not in (CUDA, CUDA_MANAGED) or found.device_id != cuda.ordinal:
        return False
    if found.dtype != port.dlpack_dtype or found.rank != port.rank or not _is_contiguous(found):
        return False
    if _is_negated(cuda, given) or exchange.current_stream(CUDA, cuda.ordinal, stream):
        py.PyErr_Clear()
        return False
    _follow(call, stream[0])
    return True


@native
def _is_negated(cuda: Cuda, given: py.PyArray) -> bool:
    method = py.PyObject_GetAttr(given, cuda.negation_name)
    if not method:
        py.PyErr_Clear()
        return False
    answer = py.PyObject_CallNoArgs(method)
    is_negated = py.PyObject_IsTrue(answer) if answer else 1
    py.Py_DecRef(answer)
    py.Py_DecRef(method)
    return is_negated != 0


@script
def _is_contiguous(found: NativeDLTensor) -> bool:
    itemsize = int(found.dtype) >> 11 & 31
    fits, stride = (found.data + found.byte_offset) & (itemsize - 1) == 0, 1
    for axis in range(found.rank - 1 if found.strides else -1, -1, -1):
        fits = fits and (found.shape[axis] == 1 or found.strides[axis] == stride)
        stride *= found.shape[axis]
    return fits and (found.data != 0 or stride == 0)  # PyTorch's wrapper subclasses have a shape, but no memory.


@native
def follow_array(call: Execution, given: py.PyArray) -> None:
    """Have the call follow the stream of an `OnDevice`."""
    number = py.PyObject_GetAttr(given, _cuda(call).stream_name)
    stream = py.PyLong_AsLongLong(number)
    py.Py_DecRef(number)
    call.must_wait |= int(stream == NO_STREAM)
    _follow(call, max(stream, 0))


@native
def _follow(call: Execution, stream: int) -> None:
    """The first input decides the call's stream. That waits for the streams of the others."""
    cuda, event = _cuda(call), pointer_into(allocate((2,), int64))
    # A lane cannot belong to a number that means another stream in each thread. The default is in order with them all.
    wanted = 0 if stream in (LEGACY_STREAM, PER_THREAD_STREAM) else stream
    if call.stream == NO_STREAM:
        call.stream = wanted
    if call.stream == wanted:
        return
    call.must_wait = 1  # The other stream is free to reuse the input's memory once the call returns.
    result = cuda.cuCtxPushCurrent_v2(cuda.context)
    if not result:
        result = cuda.cuEventCreate(event, CONSTANTS["CU_EVENT_DISABLE_TIMING"])
        if not result:
            result = cuda.cuEventRecord(event[0], wanted) or cuda.cuStreamWaitEvent(call.stream, event[0], 0)
            cuda.cuEventDestroy_v2(event[0])
        cuda.cuCtxPopCurrent_v2(event + 1)
    note(call, result)


@native
def mark_stream(call: Execution, array: py.PyArray) -> bool:
    """Tell an output which stream fills it. False with a Python error set."""
    number = py.PyLong_FromLongLong(call.stream)
    if not number:
        return False
    failed = py.PyObject_SetAttr(array, _cuda(call).stream_name, number)
    py.Py_DecRef(number)
    return failed == 0
