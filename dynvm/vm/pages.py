"""Storage that comes straight from the system and goes straight back, for the buffers in which state grows.

A page takes memory only once it is written, so room that is not yet used costs none.
"""

import mmap

from dynvm.hybrid.native import address_of, native, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.structs import Pointer
from dynvm.vm import libc
from dynvm.vm.state import Device, Pool

_HEADER = 64  # bytes, which hold the size of the mapping and keep what follows aligned
_PROTECTION, _FLAGS = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_NO_HUGE_PAGES = getattr(mmap, "MADV_NOHUGEPAGE", mmap.MADV_NORMAL)  # A huge page would take in the unused room.
_FAILED = -1


@native
def map_pages(pool: Pool, size: int) -> int:
    start = libc.mmap(0, size + _HEADER, _PROTECTION, _FLAGS, -1, 0)
    if start == _FAILED:
        return 0
    libc.madvise(start, size + _HEADER, _NO_HUGE_PAGES)
    reinterpret(Pointer[int], start)[0] = size + _HEADER
    return start + _HEADER


@native
def unmap_pages(pool: Pool, handle: int) -> None:
    start = handle - _HEADER
    libc.munmap(start, reinterpret(Pointer[int], start)[0])


@script
def open_pages(host: Device) -> None:
    pages = host.pages
    pages.allocate, pages.free = address_of(map_pages), address_of(unmap_pages)
    pages.device, pages.keeps_nothing, pages.lock = host, 1, 0
