"""The state that a stream holds between its calls, and the opcodes by which it grows.

Each state is a tensor that starts its storage, on the machine's device, and shares that storage with no other state.
Seen round the axis along which it grows, it is some *runs* of *rows*, and each run has *room* for more rows than it
holds. A state that does not grow counts as one run of one row.

A call prepares a *successor* for each state, and the successors take over only once nothing can fail any more. Until
then the rows that the state has stay as they are. Where a step has to write over some, they are put aside first, and
if it fails, the stream's next call puts them back.
"""

from dynvm.bytecode import opcodes
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import native, pointer_into, product_overflows, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.messages import MAX_VALUES
from dynvm.ir.structs import Struct, size_of
from dynvm.vm import libc, pool
from dynvm.vm.conversion import takes_shape
from dynvm.vm.frames import holds, sound
from dynvm.vm.handlers import Operands, collect, handles, pool_for_site, tensor_in
from dynvm.vm.objects import fail, fail_with, new_storage, new_tensor, put, release, shared
from dynvm.vm.room import has_room
from dynvm.vm.state import (
    OUT_OF_MEMORY,
    OVERFLOWED,
    POOLED,
    RUNNING,
    STATE_MISFITS,
    TENSOR,
    Execution,
    NativeState,
    Slot,
    Storage,
    TensorObject,
)

_LEAST_PAGED = 1 << 16  # bytes. A smaller buffer would waste much of its pages, and costs the pool little.
_ALWAYS_SNUG = 4096  # bytes of storage that a state may keep, however little of it is used


class Growth(Struct):
    """The sizes of `grow`."""

    runs: int
    row_bytes: int
    length: int
    wanted: int
    first: int
    end: int


@native
def elements(tensor: TensorObject, start: int, stop: int) -> int:
    """The product of the sizes of those axes."""
    count = 1
    for axis in range(start, stop):
        count *= tensor.shape[axis]
    return count


@script
def length_of(slot: Slot, tensor: TensorObject) -> int:
    return tensor.shape[slot.axis] if slot.axis >= 0 else 1


@script
def row_bytes_of(slot: Slot, tensor: TensorObject) -> int:
    return elements(tensor, slot.axis + 1, tensor.rank) * slot.itemsize


@native
def copy_runs(
    call: Execution, target: Storage, at: int, step: int, source: Storage, start: int, pace: int, runs: int, size: int
) -> None:
    """Copy runs of `size` bytes, which are `pace` apart in the source and `step` apart in the target."""
    device = call.machine.device
    if step == size and pace == size:
        device.copy(call, target, at, source, start, runs * size)
    elif size:
        for run in range(runs):
            device.copy(call, target, at + run * step, source, start + run * pace, size)


@native
def new_like(call: Execution, slot: Slot, like: TensorObject, size: int) -> TensorObject:
    """A tensor of the same type, in so many bytes of storage of its own. Null if the call has failed."""
    storage = new_storage(call, call.outputs, size)
    if not storage:
        return reinterpret(TensorObject, 0)
    storage.holder = slot
    tensor = new_tensor(call, storage, 0, like.dtype, like.rank)
    release(call, storage)
    if tensor:
        libc.memcpy(tensor.shape, like.shape, 8 * like.rank)
    return tensor


@native
def copied(call: Execution, slot: Slot, source: TensorObject, source_room: int, room: int) -> TensorObject:
    """A copy of a tensor for this slot, with another room. Null if the call has failed."""
    runs, row = elements(source, 0, slot.axis), row_bytes_of(slot, source)
    target = new_like(call, slot, source, runs * room * row)
    if target:
        size = length_of(slot, source) * row
        copy_runs(call, target.storage, 0, room * row, source.storage, source.offset, source_room * row, runs, size)
    return target


# Growing


@script
def _has_slot(call: Execution, number: int) -> bool:
    return sound(call, number < call.state.count)


@handles(opcodes.ROOM)
def room(call: Execution, out: int, state: int, length: int) -> None:
    call.r[out] = call.r[length]
    if call.state and _has_slot(call, state):
        call.r[out] = call.state.slots[state].room


@handles(opcodes.GROW)
def grow(call: Execution, out: int, room: int, state: int, tensor: int, sizes: Operands) -> None:
    words = pointer_into(allocate((size_of(Growth) // 8,), int64))
    collect(call, sizes, words)
    growth: Growth = reinterpret(Growth, words)
    if not call.state:
        if holds(call, tensor, TENSOR):
            call.r[room] = growth.wanted
            put(call, out, _moved(call, tensor_in(call, tensor), growth, growth.length, growth.wanted))
    elif _has_slot(call, state):
        slot = call.state.slots[state]
        put(call, out, _grown(call, slot, growth))
        call.r[room] = slot.next_room


@native
def _moved(call: Execution, tensor: TensorObject, growth: Growth, old_room: int, room: int) -> Storage:
    """New storage that has the tensor's rows, and this room. Null if the call has failed."""
    runs, row, machine = growth.runs, growth.row_bytes, call.machine
    if product_overflows(runs, row) or product_overflows(runs * row, room):
        fail_with(call, OVERFLOWED)
        return reinterpret(Storage, 0)
    size, source = runs * row * room, pool_for_site(call)
    if call.state and machine.device == machine.host and size >= _LEAST_PAGED:
        source = machine.host.pages
        if not has_room(call, size):
            fail_with(call, OUT_OF_MEMORY, size)
            return reinterpret(Storage, 0)
    elif call.state:
        source = call.outputs
    storage = new_storage(call, source, size)
    if storage:
        copy_runs(
            call, storage, 0, room * row, tensor.storage, tensor.offset, old_room * row, runs, growth.length * row
        )
    return storage


@native
def _grown(call: Execution, slot: Slot, growth: Growth) -> Storage:
    """The storage in which a stream's state is to grow. Null if the call has failed."""
    tensor = slot.tensor
    if not _is_laid_out_as(slot, growth):
        return _regridded(call, slot, growth)
    if growth.wanted <= slot.room:
        slot.next_room = slot.room
        storage = shared(tensor.storage)
    else:
        slot.next_room = 2 * growth.wanted
        storage = _moved(call, tensor, growth, slot.room, slot.next_room)
        if not storage:
            return storage
        storage.holder = slot
        # On the host the copy is done, so the old storage can go before the next state grows.
        if call.machine.device == call.machine.host:
            release(call, tensor.storage)
            tensor.storage, slot.room = shared(storage), slot.next_room
    rows = min(growth.end, growth.length) - growth.first
    if rows > 0 and storage == tensor.storage:
        _put_aside(call, slot, growth, rows)
    return storage


@script
def _is_laid_out_as(slot: Slot, growth: Growth) -> bool:
    tensor = slot.tensor
    has_runs = growth.runs == elements(tensor, 0, slot.axis)
    return has_runs and growth.length == length_of(slot, tensor) and growth.row_bytes == row_bytes_of(slot, tensor)


@native
def _regridded(call: Execution, slot: Slot, growth: Growth) -> Storage:
    """For a state that the step takes under another shape, as it may an empty one for a batch of another size."""
    dense = copied(call, slot, slot.tensor, slot.room, length_of(slot, slot.tensor))
    if not dense:
        return reinterpret(Storage, 0)
    slot.next_room = 2 * growth.wanted
    storage = _moved(call, dense, growth, growth.length, slot.next_room)
    release(call, dense)
    return storage


@script
def _put_aside(call: Execution, slot: Slot, growth: Growth, rows: int) -> None:
    row, device = growth.row_bytes, call.machine.device
    aside = new_storage(call, call.outputs, growth.runs * rows * row)
    if aside:
        start, size = growth.first * row, rows * row
        copy_runs(call, aside, 0, size, slot.tensor.storage, start, slot.room * row, growth.runs, size)
        if device.defers:  # It would drop the copy if the call failed later on.
            device.synchronise(call)
        if call.outcome.status == RUNNING:
            slot.aside, slot.first_aside, slot.rows_aside = aside, growth.first, rows
            call.state.has_rows_aside = 1
        else:
            release(call, aside)


@native
def put_rows_back(call: Execution, state: NativeState) -> None:
    """Undo what a failed step wrote."""
    if not state.has_rows_aside:
        return
    for number in range(state.count):
        slot = state.slots[number]
        if slot.aside:
            tensor = slot.tensor
            row, runs = row_bytes_of(slot, tensor), elements(tensor, 0, slot.axis)
            size = slot.rows_aside * row
            copy_runs(call, tensor.storage, slot.first_aside * row, slot.room * row, slot.aside, 0, size, runs, size)
    call.machine.device.synchronise(call)
    if call.outcome.status == RUNNING:
        _drop_rows_aside(state)


@native
def _drop_rows_aside(state: NativeState) -> None:
    state.has_rows_aside = 0
    for number in range(state.count):
        slot = state.slots[number]
        if slot.aside:
            pool.give_back(slot.aside)
            slot.aside = reinterpret(Storage, 0)


# Succeeding


@native
def choose_successors(call: Execution) -> None:
    """From the results that the routine has returned."""
    for number in range(call.state.count):
        slot = call.state.slots[number]
        register = call.results[slot.output + 1]
        if call.outcome.status != RUNNING or not holds(call, register, TENSOR):
            return
        result = tensor_in(call, register)
        if slot.placeholder and _is_placeholder(slot, result):
            continue
        if not takes_shape(slot.port, result.rank, result.shape):
            fail(call, STATE_MISFITS, number, result.shape, min(result.rank, MAX_VALUES))
            return
        slot.next_room = max(slot.next_room, length_of(slot, result))
        if _may_keep(call, slot, result):
            slot.successor, result.storage.holder = shared(result), slot
            if call.machine.device.defers:
                call.machine.escapes[result.storage.site] = 1
        else:
            slot.successor = copied(call, slot, result, slot.next_room, slot.next_room)


@native
def _is_placeholder(slot: Slot, result: TensorObject) -> bool:
    """A state that is computed afresh may be empty too, so the whole shape must match."""
    if result.rank != slot.tensor.rank or elements(result, 0, result.rank) != 0:
        return False
    for axis in range(result.rank):
        if slot.placeholder[axis] >= 0 and slot.placeholder[axis] != result.shape[axis]:
            return False
    return True


@script
def _may_keep(call: Execution, slot: Slot, result: TensorObject) -> bool:
    """Not the storage of an input, of the weights or of another state, nor one of which the result is a small part."""
    storage = result.storage
    may_keep = storage.kind == POOLED and result.offset == 0 and storage.device == call.machine.device
    if may_keep and storage.holder != slot:
        size = elements(result, 0, slot.axis) * slot.next_room * row_bytes_of(slot, result)
        may_keep = not storage.holder and storage.size <= max(2 * size, _ALWAYS_SNUG)
    return may_keep


@native
def replace_state(call: Execution) -> None:
    """Let the successors take over, or drop them if the call has failed."""
    state, has_succeeded = call.state, call.outcome.status == RUNNING
    has_changed = False
    for number in range(state.count):
        slot = state.slots[number]
        dropped = slot.successor
        if dropped and has_succeeded:
            dropped, slot.tensor, slot.room, has_changed = slot.tensor, slot.successor, slot.next_room, True
        if dropped:
            release(call, dropped)
        slot.successor, slot.next_room = reinterpret(TensorObject, 0), 0
    if has_changed and state.has_rows_aside:
        _drop_rows_aside(state)


@native
def free_state(state: NativeState) -> None:
    """For a stream that is gone. Between calls, nothing else refers to its tensors or their storage."""
    _drop_rows_aside(state)
    for number in range(state.count):
        tensor = state.slots[number].tensor
        if tensor:
            pool.give_back(tensor.storage)
            libc.free(tensor)
