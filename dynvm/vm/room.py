"""Keeps the process within the host's memory. The system would grant more, and kill the process when that is used.

All runs draw on the same memory, as does the rest of the program, so the process is judged as a whole.
"""

import os

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64, uint8
from dynvm.ir.structs import Byte, Pointer
from dynvm.vm import libc, pool
from dynvm.vm.state import Device, Execution

_STEP = 16 << 20  # The system is asked what is resident only once for each so many bytes that are taken.
_TEXT_BYTES = 160


@native
def _resident(host: Device) -> int:
    """The bytes of this process that no file stands behind, or 0 if the system does not tell."""
    file = libc.open(host.usage_path, os.O_RDONLY | os.O_CLOEXEC)
    if file < 0:
        return 0
    text = pointer_into(allocate((_TEXT_BYTES,), uint8))
    length = libc.read(file, text, _TEXT_BYTES - 1)
    libc.close(file)
    text[max(length, 0)] = 0
    rest: Pointer[Pointer[Byte]] = reinterpret(Pointer[Pointer[Byte]], pointer_into(allocate((1,), int64)))
    libc.strtol(text, rest, 10)  # the pages that are mapped
    pages = libc.strtol(rest[0], rest, 10)
    pages_of_files = libc.strtol(rest[0], rest, 10)
    return (pages - pages_of_files) * libc.getpagesize()


@script
def _fits(host: Device, size: int) -> bool:
    return _resident(host) + size + _STEP <= host.most_bytes


@script
def has_room_for_block(host: Device, size: int) -> bool:
    """The pool counts the block as busy already. Its count also covers blocks that are not resident yet."""
    total = host.busy_bytes + host.idle_bytes
    return total <= host.most_bytes and (total // _STEP == (total - size) // _STEP or _fits(host, size))


@script
def has_room(call: Execution, size: int) -> bool:
    """For memory that does not come from the pool."""
    call.unchecked_bytes += size
    return call.unchecked_bytes < _STEP or _make_room(call, size)


@native
def _make_room(call: Execution, size: int) -> bool:
    host, call.unchecked_bytes = call.machine.host, 0
    if _fits(host, size):
        return True
    pool.trim(host, 0)
    return _fits(host, size)
