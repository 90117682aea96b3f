"""The structs of the running VM. All that a run changes belongs to its `Call`, but for the count of random keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from dynvm.cpu.abi import Context
from dynvm.ir.messages import MAX_VALUES
from dynvm.ir.structs import Int32, Pointer, Struct

SIZE_CLASSES = 256

# The kinds of object
POOLED, BORROWED, TENSOR, LIST = range(4)

# How a call stands
RUNNING, RETURNED, CHECK_FAILED, KERNEL_FAILED, OVERFLOWED, OUT_OF_MEMORY, OVER_LIMIT, INTERRUPTED, DEVICE_FAILED = (
    range(9)
)


class Object(Struct):
    references: int
    kind: int


class Storage(Object):
    """A block of a device's memory. `BORROWED` storage is an input or the weights, and is never written."""

    handle: int
    size: int
    size_class: int
    device: Device
    next: Storage  # among the idle blocks of its class


class Tensor(Object):
    storage: Storage
    offset: int
    dtype: int
    rank: int
    shape: Annotated[Pointer[int], 0]


class List(Object):
    optional: int  # whether Python sees it as None or its one item
    length: int
    capacity: int
    items: Annotated[Pointer[Object], 0]


class Device(Struct):
    """All that the VM knows of a device, and then its pool. The functions that take a call may make it fail."""

    allocate: Callable[[Device, int], int]  # (bytes) to a handle, or 0
    free: Callable[[Device, int], None]
    # (target, offset, source, offset, bytes), each side in this device's memory or the host's
    copy: Callable[[Call, Storage, int, Storage, int, int], None]
    launch: Callable[[Call, int, Pointer[int]], None]  # (kernel, arguments)
    synchronise: Callable[[Call], None]
    lock: int
    idle_bytes: int
    busy_bytes: int
    recent_peak: int
    idle: Annotated[Pointer[Storage], SIZE_CLASSES]


class Port(Struct):
    """An input, as the entry from Python must find it."""

    name: Any
    scalar_type: Any
    dtype: int
    rank: int  # -1 if any will do, as in some sequences
    shape: Pointer[int]  # -1 where any size will do
    depth: int  # of the lists round the tensors
    optional: int  # whether the outermost is an optional


class Machine(Struct):
    code: Pointer[Int32]
    constants: Pointer[int]
    constant_count: int
    int_count: int
    ref_count: int
    most_arguments: int  # that any kernel takes, or results that there are
    kernels: Pointer[int]
    weights: int
    device: Device
    host: Device
    device_array: Any  # the type of the arrays whose memory is the device's
    threads: int
    memory_limit: int
    entropy: int
    keys_drawn: int
    input_count: int
    inputs: Pointer[Port]  # pointers to them
    descriptors: Pointer[Any]  # NumPy's dtypes, by our dtypes' codes


class Failure(Struct):
    status: int
    pc: int  # of the instruction that is running, or that failed
    message: int
    count: int
    values: Annotated[Pointer[int], MAX_VALUES]


class Call(Context):
    machine: Machine
    r: Pointer[int]
    s: Pointer[Object]
    arguments: Pointer[int]
    pc: int  # of the next instruction
    results: Pointer[Int32]  # the operand of `return`
    bytes_used: int
    thread: Any  # the state that Python gave for the GIL
    gives_device_arrays: int
    status: Storage  # where a device's kernels record a failed check
    unheard: int  # whether one may have since the last look
    jumps: int
    last_polled: int  # for signals, in nanoseconds
    outcome: Failure
