"""A CUDA GPU as a device. All work goes to the default stream, whose order makes it safe to reuse storage at once.

A kernel cannot stop a call. It records a failed check in the call's `status` block on the device, which is looked at
whenever the host has had to wait anyway.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import address_of, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.messages import MAX_VALUES
from dynvm.ir.structs import Int32, Pointer, Struct
from dynvm.vm import libc
from dynvm.vm.objects import fail, fail_with, new_storage
from dynvm.vm.state import DEVICE_FAILED, INTERRUPTED, KERNEL_FAILED, RUNNING, Call, Device, Storage

_MOST_BLOCKS = (1 << 31) - 1  # in a row of the grid
_STATUS_WORDS = 2 + MAX_VALUES  # the site of the launch, or 0; the message; its values


class Cuda(Device):
    context: int
    lapsed: int  # an error from freeing, which has no call to fail
    cuCtxSetCurrent: Callable[[int], Int32]
    cuMemAlloc_v2: Callable[[Pointer[int], int], Int32]
    cuMemFree_v2: Callable[[int], Int32]
    cuMemcpyHtoD_v2: Callable[[int, int, int], Int32]
    cuMemcpyDtoH_v2: Callable[[int, int, int], Int32]
    cuMemcpyDtoDAsync_v2: Callable[[int, int, int, Any], Int32]
    cuMemsetD8Async: Callable[[int, Int32, int, Any], Int32]
    cuLaunchKernel: Callable[[int, Int32, Int32, Int32, Int32, Int32, Int32, Int32, Any, Any, Any], Int32]
    cuStreamSynchronize: Callable[[Any], Int32]


class Launch(Struct):
    """A kernel as the adapter knows it. The last of its sizes is the number of blocks, which it is not given."""

    function: int
    threads: int
    buffers: int
    sizes: int
    can_fail: int


@script
def _entered(device: Device) -> Cuda:
    cuda: Cuda = reinterpret(Cuda, device)
    cuda.cuCtxSetCurrent(cuda.context)
    return cuda


@script
def _note(call: Call, result: int) -> None:
    if result:
        fail_with(call, DEVICE_FAILED, result)


@native
def cuda_allocate(device: Device, size: int) -> int:
    handle = pointer_into(allocate((1,), int64))
    return 0 if _entered(device).cuMemAlloc_v2(handle, size) else handle[0]


@native
def cuda_free(device: Device, handle: int) -> None:
    cuda = _entered(device)
    cuda.lapsed = cuda.cuMemFree_v2(handle) or cuda.lapsed


@native
def _hear_kernels(call: Call, cuda: Cuda) -> None:
    if call.unheard and call.outcome.status == RUNNING:
        call.unheard, status = 0, pointer_into(allocate((_STATUS_WORDS,), int64))
        _note(call, cuda.cuMemcpyDtoH_v2(status, call.status.handle, 8 * _STATUS_WORDS))
        if call.outcome.status == RUNNING and status[0]:
            fail(call, KERNEL_FAILED, status[1], status + 2, MAX_VALUES)
            call.outcome.pc = status[0] - 1


@native
def cuda_copy(call: Call, target: Storage, at: int, source: Storage, start: int, size: int) -> None:
    device, to, since = call.machine.device, target.handle + at, source.handle + start
    if size == 0:
        return
    cuda = _entered(device)
    if target.device == device and source.device == device:
        _note(call, cuda.cuMemcpyDtoDAsync_v2(to, since, size, 0))
    elif target.device == device:
        _note(call, cuda.cuMemcpyHtoD_v2(to, since, size))
    elif source.device == device:
        _note(call, cuda.cuMemcpyDtoH_v2(to, since, size))
        _hear_kernels(call, cuda)
    else:
        libc.memcpy(to, since, size)


@native
def cuda_launch(call: Call, kernel: int, arguments: Pointer[int]) -> None:
    """`arguments` has room for twice its length and four words more."""
    launch: Launch = reinterpret(Launch, kernel)
    buffers, count = launch.buffers, launch.buffers + launch.sizes + 1
    blocks = arguments[buffers + count - 2]
    if blocks <= 0:
        return
    cuda = _entered(call.machine.device)
    if launch.can_fail and not call.status:
        call.status = new_storage(call, cuda, 8 * _STATUS_WORDS)
        if not call.status:
            return
        _note(call, cuda.cuMemsetD8Async(call.status.handle, 0, 8 * _STATUS_WORDS, 0))
    call.unheard |= launch.can_fail
    for position in range(buffers):
        arguments[position] = arguments[2 * position] + arguments[2 * position + 1]
    for position in range(buffers, count - 2):
        arguments[position] = arguments[buffers + position]
    arguments[count - 2], arguments[count - 1] = call.status.handle if call.status else 0, call.outcome.pc + 1
    pointers = arguments + count
    for position in range(count):
        pointers[position] = reinterpret(int, arguments + position)
    rows = (blocks - 1) // _MOST_BLOCKS + 1
    width = (blocks - 1) // rows + 1
    _note(call, cuda.cuLaunchKernel(launch.function, width, rows, 1, launch.threads, 1, 1, 0, 0, pointers, 0))


@native
def cuda_synchronise(call: Call) -> None:
    cuda = _entered(call.machine.device)
    _hear_kernels(call, cuda)  # first, so that its copy queues behind the kernels and the host waits only once
    result = cuda.cuStreamSynchronize(0) or cuda.lapsed
    if result and call.outcome.status != INTERRUPTED:  # it is the cause of any other failure too
        call.outcome.status, call.outcome.message, cuda.lapsed = DEVICE_FAILED, result, 0


@native
def open_cuda(device: Device) -> None:
    device.allocate, device.free = address_of(cuda_allocate), address_of(cuda_free)
    device.copy, device.launch = address_of(cuda_copy), address_of(cuda_launch)
    device.synchronise = address_of(cuda_synchronise)
