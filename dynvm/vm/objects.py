"""Making and releasing the objects that reference registers hold, and recording a call's failure."""

from typing import Any

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import atomic_add, compare_and_swap, field_address, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.ir.structs import Pointer, size_of
from dynvm.vm import libc, pool
from dynvm.vm.room import has_room
from dynvm.vm.state import (
    BORROWED,
    DEVICE_FULL,
    INTEGER,
    LIST,
    OUT_OF_MEMORY,
    OVER_LIMIT,
    POOLED,
    RUNNING,
    TENSOR,
    Device,
    Execution,
    Integer,
    List,
    Object,
    Pool,
    Storage,
    TensorObject,
)


@native
def fail(call: Execution, status: int, message: int, values: Pointer[int], count: int) -> None:
    """Stop the call. Of several threads that fail together, the first is heard."""
    outcome = call.outcome
    if compare_and_swap(field_address(outcome, "status"), RUNNING, status):
        outcome.message, outcome.count = message, count
        for position in range(count):
            outcome.values[position] = values[position]


@script
def fail_with(call: Execution, status: int, number: int = 0) -> None:
    fail(call, status, number, reinterpret(Pointer[int], 0), 0)


@native
def new_storage(call: Execution, source: Pool, size: int) -> Storage:
    """Null if the call has failed for want of memory."""
    machine, used = call.machine, field_address(call, "bytes_used")
    storage: Storage = reinterpret(Storage, 0)
    if 0 <= size <= pool.LARGEST:
        rounded = pool.classify(size)[1]
        if machine.memory_limit:
            total = atomic_add(used, rounded) + rounded
            if total > machine.memory_limit:
                fail_with(call, OVER_LIMIT, size)
                return storage
            if machine.trace:
                machine.trace.peak = max(machine.trace.peak, total)
        # What counts towards a limit, and the addresses in a GPU's graphs, must not depend on earlier calls.
        storage = pool.take(source, size, machine.memory_limit == 0 and source.device == machine.host)
    if storage:
        storage.site = call.outcome.pc
    else:
        fail_with(call, OUT_OF_MEMORY if source.device == machine.host else DEVICE_FULL, size)
    return storage


@script
def _new_object(call: Execution, kind: int, size: int) -> Any:
    """With one reference, or null if the call has failed."""
    thing: Object = reinterpret(Object, libc.malloc(size) if has_room(call, size) else 0)
    if thing:
        thing.references, thing.kind = 1, kind
    else:
        fail_with(call, OUT_OF_MEMORY, size)
    return thing


@native
def borrow(call: Execution, device: Device, handle: int) -> Storage:
    storage: Storage = reinterpret(Storage, _new_object(call, BORROWED, size_of(Storage)))
    if storage:
        storage.device, storage.handle, storage.size = device, handle, 0
    return storage


@script
def on_stack(call: Execution, address: Any) -> Storage:
    """Host memory as storage, for a copy within the caller's block."""
    storage: Storage = reinterpret(Storage, pointer_into(allocate((size_of(Storage) // 8,), int64)))
    storage.device, storage.handle = call.machine.host, reinterpret(int, address)
    return storage


@native
def new_list(call: Execution, tag: int, capacity: int) -> List:
    items: List = reinterpret(List, _new_object(call, LIST, size_of(List) + 8 * capacity))
    if items:
        items.tag, items.link, items.length, items.capacity = tag, 0, 0, capacity
    return items


@native
def new_integer(call: Execution, value: int) -> Integer:
    integer: Integer = reinterpret(Integer, _new_object(call, INTEGER, size_of(Integer)))
    if integer:
        integer.value = value
    return integer


@script
def shared(thing: Any) -> Any:
    """One more reference to `thing`."""
    thing.references += 1
    return thing


@native
def new_tensor(call: Execution, storage: Storage, offset: int, dtype: int, rank: int) -> TensorObject:
    """A tensor whose shape is still to be filled in. Null if the call has failed."""
    tensor: TensorObject = reinterpret(TensorObject, _new_object(call, TENSOR, size_of(TensorObject) + 8 * rank))
    if tensor:
        tensor.storage, tensor.offset, tensor.dtype, tensor.rank = storage, offset, dtype, rank
        storage.references += 1
    return tensor


@native
def release(call: Execution, thing: Object) -> None:
    thing.references -= 1
    if thing.references:
        return
    if thing.kind == POOLED:
        storage: Storage = reinterpret(Storage, thing)
        if call.machine.memory_limit:
            atomic_add(field_address(call, "bytes_used"), -storage.size)
        pool.give_back(storage)
        return
    if thing.kind == LIST:
        _free_lists(call, reinterpret(List, thing))
        return
    if thing.kind == TENSOR:
        release(call, reinterpret(TensorObject, thing).storage)
    libc.free(thing)


@native
def _free_lists(call: Execution, pending: List) -> None:
    """Without recursion, since records may nest deeper than the C stack."""
    pending.link = 0
    while pending:
        items, pending = pending, reinterpret(List, pending.link)
        for position in range(items.length):
            item = items.items[position]
            if item.kind == LIST and item.references == 1:
                inner: List = reinterpret(List, item)
                inner.link, pending = reinterpret(int, pending), inner
            else:
                release(call, item)
        libc.free(items)


@native
def with_room(call: Execution, old: List) -> List:
    """A copy that has room for more items. Null if the call has failed."""
    new = new_list(call, old.tag, 2 * old.length + 2)
    if new:
        new.length = old.length
        for position in range(old.length):
            new.items[position] = shared(old.items[position])
    return new


@script
def put(call: Execution, register: int, thing: Any) -> None:
    """Hand one reference to `thing`, which may be null, over to a register."""
    old = call.s[register]
    call.s[register] = thing
    if old:
        release(call, old)
