"""Object code, from the cache and into this process. LLVM is imported only if there is work for it."""

from collections.abc import Iterable
from typing import Any

import llvmlite

from dynvm.cpu import elf
from dynvm.cpu.processor import Processor
from dynvm.system import cache

TOOLCHAIN = f"llvmlite {llvmlite.__version__}"


def _llvm() -> Any:
    from dynvm.cpu import llvm

    return llvm


def to_bitcode(source: str) -> bytes:
    return _llvm().to_bitcode(source)


def to_object(bitcode: bytes, target: Processor, optimise: bool = False) -> bytes:
    return _llvm().to_object(bitcode, target, optimise)


def cached_object(bitcode: bytes, target: Processor) -> bytes:
    return cache.cached(cache.digest("kernel", TOOLCHAIN, repr(target), bitcode), lambda: to_object(bitcode, target))


class Library:
    """Linked code, which stays in memory as long as this object does. It may call the C libraries in the process."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str], imports: dict[str, int] | None = None) -> None:
        objects = list(objects)
        try:
            self._code: Any = elf.Image(objects, imports or {})
        except elf.CannotLinkError:
            self._jit, self._code = _llvm().link(objects, exports, imports or {})

    def __getitem__(self, name: str) -> int:
        return self._code[name]
