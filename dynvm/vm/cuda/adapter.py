"""The functions of the device table, for a CUDA GPU."""

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import address_of, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import Pointer
from dynvm.vm import libc, pool
from dynvm.vm.cuda.graphs import add_step, submit
from dynvm.vm.cuda.lanes import return_lane, take_lane
from dynvm.vm.cuda.products import cuda_multiply
from dynvm.vm.cuda.state import Cuda, Lane
from dynvm.vm.cuda.transfers import copy_on_device, download, upload, wait
from dynvm.vm.launches import note
from dynvm.vm.state import NO_STREAM, RUNNING, Device, Execution, LoadedKernel, Storage


@script
def _lane(call: Execution) -> Lane:
    return reinterpret(Lane, call.lane)


@native
def cuda_begin(call: Execution) -> None:
    """Make our context the thread's until the call ends."""
    cuda: Cuda = reinterpret(Cuda, call.machine.device)
    result = cuda.cuCtxPushCurrent_v2(cuda.context)
    if result:
        note(call, result)
        return
    if call.stream == NO_STREAM:
        call.stream = 0
    lane = take_lane(call, cuda)
    if lane:
        call.lane, call.working, call.outputs = lane, lane.working, lane.outputs
    else:
        _pop_context(cuda)


@script
def _pop_context(cuda: Cuda) -> None:
    cuda.cuCtxPopCurrent_v2(pointer_into(allocate((1,), int64)))


@native
def cuda_copy(call: Execution, target: Storage, at: int, source: Storage, start: int, size: int) -> None:
    lane, device, to, since = _lane(call), call.machine.device, target.handle + at, source.handle + start
    if size == 0:
        return
    if source.device != device and lane.downloads:  # The source may be the target of one.
        wait(lane)
    if target.device == device and source.device == device:
        copy_on_device(lane, to, since, size)
    elif target.device == device:
        upload(lane, to, since, size)
    elif source.device == device:
        download(lane, to, since, size)
    else:
        libc.memcpy(to, since, size)


@native
def cuda_launch(call: Execution, kernel: int, arguments: Pointer[int]) -> None:
    lane, launch = _lane(call), reinterpret(LoadedKernel, kernel)
    buffers, sizes = launch.buffers, launch.sizes - 1
    blocks = arguments[2 * buffers + sizes]
    if blocks <= 0:
        return
    passed = add_step(lane, launch, blocks, buffers + sizes + 2).arguments
    for position in range(buffers):
        passed[position] = arguments[2 * position] + arguments[2 * position + 1]
    for position in range(sizes):
        passed[buffers + position] = arguments[2 * buffers + position]
    passed[buffers + sizes], passed[buffers + sizes + 1] = lane.status, call.outcome.pc + 1
    call.unheard |= launch.can_fail


@native
def cuda_synchronise(call: Execution) -> None:
    if call.lane:
        wait(_lane(call))


@native
def cuda_finish(call: Execution) -> None:
    """Wait, unless the stream's order is all that the caller needs and there is no failure to hear of."""
    lane = _lane(call)
    stays_on_stream = call.gives_device_arrays and not call.must_wait and not call.deadline
    if stays_on_stream and not call.unheard and not lane.downloads and call.outcome.status == RUNNING:
        submit(lane)
    else:
        wait(lane)


@native
def cuda_end(call: Execution) -> None:
    lane = _lane(call)
    if lane:
        if call.outcome.status != RUNNING:
            lane.status_is_clear = 0
        pool.age(lane.working)
        pool.age(lane.outputs)
        return_lane(lane)
        _pop_context(reinterpret(Cuda, call.machine.device))


@native
def open_cuda(device: Device) -> None:
    device.copy, device.launch = address_of(cuda_copy), address_of(cuda_launch)
    device.synchronise, device.multiply = address_of(cuda_synchronise), address_of(cuda_multiply)
    device.defers = 1
    device.begin, device.finish, device.end = address_of(cuda_begin), address_of(cuda_finish), address_of(cuda_end)
