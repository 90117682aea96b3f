"""An OpenCL device. All work goes to one queue, whose order makes it safe to reuse storage at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dynvm.gpu.opencl.driver import CONSTANTS
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import address_of, field_address, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import Int32, Pointer
from dynvm.vm import libc, pool
from dynvm.vm.launches import STATUS_BYTES, conclude, count_launch, count_wait, note, report_status
from dynvm.vm.objects import new_storage, on_stack
from dynvm.vm.state import RUNNING, Device, Execution, LoadedKernel, Storage

_READ_WRITE, _BLOCKING = CONSTANTS["CL_MEM_READ_WRITE"], 1


class OpenCL(Device):
    context: int
    queue: int
    most_items: int  # in one launch
    launching: int  # a lock, since a kernel holds its arguments until it is enqueued
    clCreateBuffer: Callable[[int, int, int, Any, Any], int]
    clReleaseMemObject: Callable[[int], Int32]
    clEnqueueReadBuffer: Callable[[int, int, Int32, int, int, int, Int32, Any, Any], Int32]
    clEnqueueWriteBuffer: Callable[[int, int, Int32, int, int, int, Int32, Any, Any], Int32]
    clEnqueueCopyBuffer: Callable[[int, int, int, int, int, int, Int32, Any, Any], Int32]
    clEnqueueFillBuffer: Callable[[int, int, Any, int, int, int, Int32, Any, Any], Int32]
    clSetKernelArg: Callable[[int, Int32, int, Any], Int32]
    clEnqueueNDRangeKernel: Callable[[int, int, Int32, Any, Any, Any, Int32, Any, Any], Int32]
    clFinish: Callable[[int], Int32]


@native
def opencl_allocate(cl: OpenCL, size: int) -> int:
    return cl.clCreateBuffer(cl.context, _READ_WRITE, size, 0, 0)


@native
def opencl_free(cl: OpenCL, handle: int) -> None:
    cl.clReleaseMemObject(handle)


@script
def _device(call: Execution) -> OpenCL:
    return reinterpret(OpenCL, call.machine.device)


@native
def hear_kernels(call: Execution) -> None:
    if call.unheard and call.outcome.status == RUNNING:
        call.unheard, status = 0, pointer_into(allocate((STATUS_BYTES // 8,), int64))
        opencl_copy(call, on_stack(call, status), 0, call.status, 0, STATUS_BYTES)
        report_status(call, status)


@native
def opencl_copy(call: Execution, target: Storage, at: int, source: Storage, start: int, size: int) -> None:
    device, cl = call.machine.device, _device(call)
    if size == 0:
        return
    if target.device == device and source.device == device:
        note(call, cl.clEnqueueCopyBuffer(cl.queue, source.handle, target.handle, start, at, size, 0, 0, 0))
    elif target.device == device:
        note(
            call, cl.clEnqueueWriteBuffer(cl.queue, target.handle, _BLOCKING, at, size, source.handle + start, 0, 0, 0)
        )
        count_wait(call)
    elif source.device == device:
        note(call, cl.clEnqueueReadBuffer(cl.queue, source.handle, _BLOCKING, start, size, target.handle + at, 0, 0, 0))
        count_wait(call)
        hear_kernels(call)
    else:
        libc.memcpy(target.handle + at, source.handle + start, size)


@native
def opencl_launch(call: Execution, kernel: int, arguments: Pointer[int]) -> None:
    """`arguments` has room for two words more. Each word is one parameter."""
    launch: LoadedKernel = reinterpret(LoadedKernel, kernel)
    cl, words, count = _device(call), pointer_into(allocate((2,), int64)), 2 * launch.buffers + launch.sizes + 1
    blocks, first = arguments[count - 2], arguments + count
    if blocks <= 0:
        return
    if launch.can_fail and not call.status:
        call.status, words[0] = new_storage(call, cl, STATUS_BYTES), 0
        if not call.status:
            return
        note(call, cl.clEnqueueFillBuffer(cl.queue, call.status.handle, words, 8, 0, STATUS_BYTES, 0, 0, 0))
    call.unheard |= launch.can_fail
    arguments[count - 2], arguments[count - 1] = call.status.handle if call.status else 0, call.outcome.pc + 1
    pool.lock(field_address(cl, "launching"))
    for position in range(count):
        note(call, cl.clSetKernelArg(launch.function, position, 8, arguments + position))
    first[0] = 0
    while first[0] < blocks and call.outcome.status == RUNNING:
        some = min(blocks - first[0], cl.most_items // launch.threads)
        words[0], words[1] = some * launch.threads, launch.threads
        note(call, cl.clSetKernelArg(launch.function, count, 8, first))
        note(call, cl.clEnqueueNDRangeKernel(cl.queue, launch.function, 1, 0, words, words + 1, 0, 0, 0))
        count_launch(call)
        first[0] += some
    pool.unlock(field_address(cl, "launching"))


@native
def opencl_synchronise(call: Execution) -> None:
    hear_kernels(call)
    cl = _device(call)
    count_wait(call)
    conclude(call, cl.clFinish(cl.queue))


@native
def open_opencl(device: Device) -> None:
    device.allocate, device.free = address_of(opencl_allocate), address_of(opencl_free)
    device.copy, device.launch = address_of(opencl_copy), address_of(opencl_launch)
    device.synchronise, device.device = address_of(opencl_synchronise), device
