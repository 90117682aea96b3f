"""Gives each call a lane of its stream, with the storage that goes with it."""

from typing import Any

from dynvm.gpu.cuda.driver import CONSTANTS
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import address_of, field_address, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import Pointer, size_of
from dynvm.vm import libc, pool
from dynvm.vm.cuda.graphs import MOST_ARGUMENTS, TAPE_WORDS, forget_graph, submit
from dynvm.vm.cuda.state import MOST_GRAPHS, Cuda, Lane, LanePool
from dynvm.vm.cuda.transfers import free_staging
from dynvm.vm.launches import STATUS_BYTES, note
from dynvm.vm.objects import fail_with
from dynvm.vm.state import OUT_OF_MEMORY, RUNNING, Execution

_MOST_IDLE = 32  # lanes that keep their memory, which is as many streams as PyTorch hands out
_NO_MEMORY = CONSTANTS["CUDA_ERROR_OUT_OF_MEMORY"]


@native
def take_lane(call: Execution, cuda: Cuda) -> Lane:
    """Null if the call has failed."""
    pool.lock(field_address(cuda, "lanes_lock"))
    link: Pointer[Lane] = field_address(cuda, "lanes")
    while link[0] and link[0].stream != call.stream:
        link = field_address(link[0], "next")
    lane = link[0]
    if lane:
        link[0] = lane.next
    pool.unlock(field_address(cuda, "lanes_lock"))
    if not lane:
        _empty_idle_lanes(call, cuda, _MOST_IDLE)
        lane = _new_lane(cuda, call.stream)
    if lane:
        lane.call = call
        _equip(lane)
    else:
        fail_with(call, OUT_OF_MEMORY, size_of(Lane))
    return lane


@native
def return_lane(lane: Lane) -> None:
    cuda = lane.cuda
    pool.lock(field_address(cuda, "lanes_lock"))
    lane.next, cuda.lanes = cuda.lanes, lane
    pool.unlock(field_address(cuda, "lanes_lock"))


@native
def _new_lane(cuda: Cuda, stream: int) -> Lane:
    """It is never freed, since output arrays may give storage back to it at any time."""
    block: Any = libc.calloc(1, size_of(Lane) + 2 * size_of(LanePool))
    lane: Lane = reinterpret(Lane, block)
    if lane:
        lane.cuda, lane.stream = cuda, stream
        lane.working = reinterpret(LanePool, block + size_of(Lane))
        lane.outputs = reinterpret(LanePool, block + (size_of(Lane) + size_of(LanePool)))
        for own in lane.working, lane.outputs:
            own.allocate, own.free = address_of(_allocate), address_of(_free)
            own.device, own.lane, own.is_sorted = cuda, lane, 1
    return lane


@script
def _equip(lane: Lane) -> None:
    """Give it what a new or emptied lane lacks."""
    call, cuda = lane.call, lane.cuda
    if not lane.tape:
        lane.tape = reinterpret(Pointer[int], libc.malloc(8 * (TAPE_WORDS + MOST_ARGUMENTS)))
        lane.pointers = lane.tape + TAPE_WORDS
        if not lane.tape:
            fail_with(call, OUT_OF_MEMORY, 8 * TAPE_WORDS)
    if not lane.status:
        note(call, cuda.cuMemAlloc_v2(field_address(lane, "status"), STATUS_BYTES))
    if not lane.status_is_clear and call.outcome.status == RUNNING:
        note(call, cuda.cuMemsetD8Async(lane.status, 0, STATUS_BYTES, lane.stream))
        lane.status_is_clear = 1


@native
def _empty_idle_lanes(call: Execution, cuda: Cuda, spared: int) -> None:
    """Free all that the idle lanes hold, but for the most recently used."""
    pool.lock(field_address(cuda, "lanes_lock"))
    link: Pointer[Lane] = field_address(cuda, "lanes")
    for _ in range(spared):
        if link[0]:
            link = field_address(link[0], "next")
    first = link[0]
    link[0] = reinterpret(Lane, 0)
    pool.unlock(field_address(cuda, "lanes_lock"))
    if first:
        note(call, cuda.cuCtxSynchronize())  # Their streams may have been destroyed, so they are not named.
    lane = first
    while lane:
        lane.call = call
        _empty(lane)
        lane = lane.next
    pool.lock(field_address(cuda, "lanes_lock"))
    link = field_address(cuda, "lanes")
    while link[0]:
        link = field_address(link[0], "next")
    link[0] = first
    pool.unlock(field_address(cuda, "lanes_lock"))


@script
def _empty(lane: Lane) -> None:
    pool.trim(lane.working, 0)
    pool.trim(lane.outputs, 0)
    for slot in range(MOST_GRAPHS):
        forget_graph(lane, slot)
    free_staging(lane)
    if lane.library:
        lane.cuda.cublasDestroy_v2(lane.library)
    libc.free(lane.tape)
    lane.library, lane.tape = 0, reinterpret(Pointer[int], 0)


@native
def _allocate(own: LanePool, size: int) -> int:
    lane, handle = own.lane, pointer_into(allocate((1,), int64))
    result = lane.cuda.cuMemAlloc_v2(handle, size)
    if result == _NO_MEMORY:
        pool.trim(lane.working, 0)
        pool.trim(lane.outputs, 0)
        _empty_idle_lanes(lane.call, lane.cuda, 0)
        result = lane.cuda.cuMemAlloc_v2(handle, size)
    if result != _NO_MEMORY:  # The driver also reports here the faults of earlier kernels.
        note(lane.call, result)
    return 0 if result else handle[0]


@native
def _free(own: LanePool, handle: int) -> None:
    """The driver waits for all that it has been given, but the tape may use the block too."""
    submit(own.lane)
    note(own.lane.call, own.lane.cuda.cuMemFree_v2(handle))
