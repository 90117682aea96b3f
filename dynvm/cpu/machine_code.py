"""Object code, from the cache and into this process.

Importing LLVM would be much of a short program's time, so each function imports it only once it has work for it.
"""

from collections.abc import Iterable
from typing import Protocol

import llvmlite

from dynvm.cpu import elf
from dynvm.cpu.processor import Processor
from dynvm.system import cache

TOOLCHAIN = f"llvmlite {llvmlite.__version__}"


def to_bitcode(source: str) -> bytes:
    from dynvm.cpu import llvm

    return llvm.to_bitcode(source)


def to_object(bitcode: bytes, target: Processor, optimise: bool = False) -> bytes:
    from dynvm.cpu import llvm

    return llvm.to_object(bitcode, target, optimise)


def to_cold_object(bitcode: bytes, target: Processor) -> bytes:
    from dynvm.cpu import llvm

    return llvm.to_cold_object(bitcode, target)


def cached_object(bitcode: bytes, target: Processor) -> bytes:
    return cache.cached(cache.digest("kernel", TOOLCHAIN, repr(target), bitcode), lambda: to_object(bitcode, target))


class _Image(Protocol):
    """What either linker gives: the addresses of functions, by name."""

    def __getitem__(self, name: str) -> int: ...


class Library:
    """Linked code, which stays in memory as long as this object does. It may call the C libraries in the process."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str], imports: dict[str, int] | None = None) -> None:
        objects = list(objects)
        self._image: _Image
        try:
            self._image = elf.Image(objects, imports or {})
        except elf.CannotLinkError:
            from dynvm.cpu import llvm

            self._image = llvm.Image(objects, exports, imports or {})

    def __getitem__(self, name: str) -> int:
        return self._image[name]
