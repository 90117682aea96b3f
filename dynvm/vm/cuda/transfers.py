"""Copies, and waiting for the GPU.

A copy is a step on the tape like any other, done by a kernel. The host's side of it lies in the lane's staging memory,
which that kernel can reach. So an upload never blocks, and all the downloads that a wait finds pending share it.
"""

from dynvm.gpu.cuda.copying import BLOCK_BYTES, SEGMENTS
from dynvm.gpu.cuda.driver import CONSTANTS
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import field_address, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import size_of
from dynvm.vm import libc
from dynvm.vm.cuda.graphs import add_step, submit
from dynvm.vm.cuda.state import Lane, TapedLaunch, Transfer
from dynvm.vm.launches import STATUS_BYTES, conclude, count_wait, note, report_status
from dynvm.vm.state import RUNNING

_LEAST_STAGING, _MOST_STAGING = 1 << 16, 1 << 26
_MOST_STAGED = 1 << 22  # bytes in one copy. The driver overlaps the two halves of a larger one, and is quicker.
_WORDS = 4  # of a segment: its target, its source, its bytes and its first block
_UNUSED = (1 << 63) - 1  # the first block of a segment that is not there


@native
def copy_on_device(lane: Lane, target: int, source: int, size: int) -> None:
    """Add the copy to the last step if that is a copy with room, which it does not depend on."""
    step, segment = lane.last, 0
    if lane.steps and step.serial == lane.cuda.copier.serial:
        segment = _free_segment(step, target, source, size)
    if segment == 0:
        step = add_step(lane, lane.cuda.copier, 0, _WORDS * SEGMENTS)
        for position in range(_WORDS * SEGMENTS):
            step.arguments[position] = _UNUSED if position % _WORDS == _WORDS - 1 else 0
    words = step.arguments + _WORDS * segment
    words[0], words[1], words[2], words[3] = target, source, size, step.blocks
    step.blocks += (size + BLOCK_BYTES - 1) // BLOCK_BYTES


@native
def _free_segment(step: TapedLaunch, target: int, source: int, size: int) -> int:
    """The first that is unused, or 0 if the copy cannot run beside the others."""
    for segment in range(SEGMENTS):
        words = step.arguments + _WORDS * segment
        if words[3] == _UNUSED:
            return segment
        for ours, theirs in (target, words[0]), (target, words[1]), (source, words[0]):
            if ours < theirs + words[2] and theirs < ours + size:
                return 0
    return 0


@native
def upload(lane: Lane, target: int, source: int, size: int) -> None:
    if size > _MOST_STAGED:
        submit(lane)
        note(lane.call, lane.cuda.cuMemcpyHtoDAsync_v2(target, source, size, lane.stream))
        lane.is_busy = 1
        wait(lane)  # If the source is pinned, the driver is still reading it.
        return
    transfer = _stage(lane, size)
    if transfer:
        libc.memcpy(_data(transfer), source, size)
        copy_on_device(lane, target, _data(transfer) - lane.staging + lane.staging_on_device, size)


@native
def download(lane: Lane, target: int, source: int, size: int) -> None:
    """The next wait completes it. Only a call's outputs are too large to be staged, and those stay until then."""
    is_staged = size <= _MOST_STAGED
    transfer = _stage(lane, size if is_staged else 0)
    if transfer:
        transfer.target, transfer.size = target, size
        lane.downloads += 1
        if is_staged:
            copy_on_device(lane, _data(transfer) - lane.staging + lane.staging_on_device, source, size)
        else:
            transfer.source = source


@script
def _data(transfer: Transfer) -> int:
    return reinterpret(int, transfer) + size_of(Transfer)


@native
def _stage(lane: Lane, size: int) -> Transfer:
    """A place for `size` bytes, or null if the call has failed."""
    room = size_of(Transfer) + (size + 31 & -32)
    needed = lane.staged + room
    if needed > lane.staging_size:
        wait(lane)
        if lane.staging_size < _MOST_STAGING:
            free_staging(lane)
            _allocate_staging(lane, min(max(2 * needed, _LEAST_STAGING), _MOST_STAGING))
    if lane.call.outcome.status != RUNNING:
        return reinterpret(Transfer, 0)
    transfer: Transfer = reinterpret(Transfer, lane.staging + lane.staged)
    transfer.room, transfer.target, transfer.source = room, 0, 0
    lane.staged += room
    return transfer


@script
def _allocate_staging(lane: Lane, size: int) -> None:
    cuda = lane.cuda
    result = cuda.cuMemHostAlloc(field_address(lane, "staging"), size, CONSTANTS["CU_MEMHOSTALLOC_DEVICEMAP"])
    if not result:
        lane.staging_size = size
        result = cuda.cuMemHostGetDevicePointer_v2(field_address(lane, "staging_on_device"), lane.staging, 0)
    note(lane.call, result)


@native
def free_staging(lane: Lane) -> None:
    """No work may be under way."""
    if lane.staging_size:
        lane.cuda.cuMemFreeHost(lane.staging)
    lane.staging_size, lane.staged = 0, 0


@native
def wait(lane: Lane) -> None:
    """Run all that is on the tape, complete the downloads, and report a kernel's failed check."""
    call, status = lane.call, pointer_into(allocate((STATUS_BYTES // 8,), int64))
    status[0] = 0
    if call.unheard:
        call.unheard = 0
        download(lane, reinterpret(int, status), lane.status, STATUS_BYTES)
    submit(lane)
    if lane.downloads and call.outcome.status == RUNNING:
        _fetch_unstaged(lane)
    if lane.is_busy:
        lane.is_busy = 0
        count_wait(call)
        conclude(call, lane.cuda.cuStreamSynchronize(lane.stream))
    if lane.downloads and call.outcome.status == RUNNING:  # The targets of a call that has failed may be gone.
        _deliver(lane)
    lane.staged, lane.downloads = 0, 0
    report_status(call, status)


@script
def _fetch_unstaged(lane: Lane) -> None:
    position = 0
    while position < lane.staged:
        transfer: Transfer = reinterpret(Transfer, lane.staging + position)
        if transfer.source:
            note(
                lane.call, lane.cuda.cuMemcpyDtoHAsync_v2(transfer.target, transfer.source, transfer.size, lane.stream)
            )
            count_wait(lane.call)  # The driver blocks for memory that is not pinned.
            lane.is_busy = 1
        position += transfer.room


@script
def _deliver(lane: Lane) -> None:
    position = 0
    while position < lane.staged:
        transfer: Transfer = reinterpret(Transfer, lane.staging + position)
        if transfer.target and not transfer.source:
            libc.memcpy(transfer.target, _data(transfer), transfer.size)
        position += transfer.room
