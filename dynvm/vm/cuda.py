"""A CUDA GPU as a device. All work goes to the default stream, whose order makes it safe to reuse storage at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import address_of, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import Int32, Pointer
from dynvm.vm import libc
from dynvm.vm.launches import STATUS_BYTES, conclude, hear_kernels, note
from dynvm.vm.objects import new_storage
from dynvm.vm.state import Call, Device, Launch, Storage

_MOST_BLOCKS = (1 << 31) - 1  # in a row of the grid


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


@script
def _entered(device: Device) -> Cuda:
    cuda: Cuda = reinterpret(Cuda, device)
    cuda.cuCtxSetCurrent(cuda.context)
    return cuda


@native
def cuda_allocate(device: Device, size: int) -> int:
    handle = pointer_into(allocate((1,), int64))
    return 0 if _entered(device).cuMemAlloc_v2(handle, size) else handle[0]


@native
def cuda_free(device: Device, handle: int) -> None:
    cuda = _entered(device)
    cuda.lapsed = cuda.cuMemFree_v2(handle) or cuda.lapsed


@native
def cuda_copy(call: Call, target: Storage, at: int, source: Storage, start: int, size: int) -> None:
    device, to, since = call.machine.device, target.handle + at, source.handle + start
    if size == 0:
        return
    cuda = _entered(device)
    if target.device == device and source.device == device:
        note(call, cuda.cuMemcpyDtoDAsync_v2(to, since, size, 0))
    elif target.device == device:
        note(call, cuda.cuMemcpyHtoD_v2(to, since, size))
    elif source.device == device:
        note(call, cuda.cuMemcpyDtoH_v2(to, since, size))
        hear_kernels(call)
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
        call.status = new_storage(call, cuda, STATUS_BYTES)
        if not call.status:
            return
        note(call, cuda.cuMemsetD8Async(call.status.handle, 0, STATUS_BYTES, 0))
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
    note(call, cuda.cuLaunchKernel(launch.function, width, rows, 1, launch.threads, 1, 1, 0, 0, pointers, 0))


@native
def cuda_synchronise(call: Call) -> None:
    cuda = _entered(call.machine.device)
    hear_kernels(call)  # first, so that its copy queues behind the kernels and the host waits only once
    if conclude(call, cuda.cuStreamSynchronize(0) or cuda.lapsed):
        cuda.lapsed = 0


@native
def open_cuda(device: Device) -> None:
    device.allocate, device.free = address_of(cuda_allocate), address_of(cuda_free)
    device.copy, device.launch = address_of(cuda_copy), address_of(cuda_launch)
    device.synchronise = address_of(cuda_synchronise)
