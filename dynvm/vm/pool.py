"""The pooled allocator: one pool for each device, shared by every VM in the process.

Sizes are rounded up to one of four classes per doubling, so ever-changing shapes keep finding blocks to reuse.
Idle memory is bounded by the recent peak of memory in use, which fades with each call.
"""

from dynvm.hybrid.intrinsics import leading_zeros
from dynvm.hybrid.native import atomic_store, compare_and_swap, field_address, native, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.structs import size_of
from dynvm.vm import libc
from dynvm.vm.state import POOLED, SIZE_CLASSES, Device, Storage

SMALLEST = 256
LARGEST = 1 << 47
_ALWAYS_KEPT = 16 << 20


@script
def _lock(device: Device) -> None:
    while not compare_and_swap(field_address(device, "lock"), 0, 1):
        libc.sched_yield()


@script
def _unlock(device: Device) -> None:
    atomic_store(field_address(device, "lock"), 0)


@script
def classify(size: int) -> tuple[int, int]:
    """The class that holds `size` bytes, and the size of its blocks."""
    last = max(size, SMALLEST) - 1
    shift = 61 - leading_zeros(last)
    return 4 * shift + (last >> shift), ((last >> shift) + 1) << shift


@native
def take(device: Device, size: int) -> Storage:
    """Storage for at least `size` bytes, with one reference, or null."""
    size_class, rounded = classify(size)
    _lock(device)
    storage = device.idle[size_class]
    if storage:
        device.idle[size_class] = storage.next
        device.idle_bytes -= rounded
    device.busy_bytes += rounded
    device.recent_peak = max(device.recent_peak, device.busy_bytes)
    _unlock(device)
    if not storage:
        storage = _fresh(device, size_class, rounded)
    if storage:
        storage.references = 1
    return storage


@native
def _fresh(device: Device, size_class: int, size: int) -> Storage:
    _trim(device, 2 * device.recent_peak + _ALWAYS_KEPT)
    handle = device.allocate(device, size)
    if not handle:
        _trim(device, 0)
        handle = device.allocate(device, size)
    storage: Storage = reinterpret(Storage, libc.malloc(size_of(Storage)) if handle else 0)
    if not storage:
        _lock(device)
        device.busy_bytes -= size
        device.recent_peak = device.busy_bytes
        _unlock(device)
        return storage
    storage.kind, storage.handle, storage.device = POOLED, handle, device
    storage.size, storage.size_class = size, size_class
    return storage


@native
def give_back(storage: Storage) -> None:
    device = storage.device
    _lock(device)
    storage.next = device.idle[storage.size_class]
    device.idle[storage.size_class] = storage
    device.idle_bytes += storage.size
    device.busy_bytes -= storage.size
    _unlock(device)


@script
def age(device: Device) -> None:
    """Let the recent peak fade, after a call."""
    if device.idle_bytes > _ALWAYS_KEPT:
        _lock(device)
        device.recent_peak -= device.recent_peak >> 5
        _unlock(device)
        _trim(device, 3 * device.recent_peak + _ALWAYS_KEPT)


@native
def _trim(device: Device, allowed: int) -> None:
    """Free idle blocks, the largest first, until at most `allowed` bytes are idle."""
    size_class = SIZE_CLASSES - 1
    while size_class >= 0 and device.idle_bytes > allowed:
        _lock(device)
        storage = device.idle[size_class]
        if storage:
            device.idle[size_class] = storage.next
            device.idle_bytes -= storage.size
        _unlock(device)
        if storage:
            device.free(device, storage.handle)
            libc.free(storage)
        else:
            size_class -= 1
