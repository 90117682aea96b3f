"""Lays out a program's weights, and joins them without holding them all twice."""

import gc
import weakref
from typing import NamedTuple

import numpy as np
import xxhash

from dynvm.bytecode.file_format import ALIGNMENT
from dynvm.ir.graph import Array
from dynvm.system import mappings

# Looking for cycles can take a tenth of a second, which is worth it only to free this much.
_WORTH_COLLECTING = 1 << 26


class _Stored(NamedTuple):
    offset: int
    data: np.ndarray


class Weights:
    def __init__(self) -> None:
        self._offsets: dict[Array, int] = {}
        self._stored: dict[tuple[int, int], _Stored] = {}  # by length and hash
        self._length = 0

    def offset_of(self, array: Array) -> int:
        """Equal bytes are stored once, though each entry folded its own."""
        if array not in self._offsets:
            data = array.data.reshape(-1).view(np.uint8)
            key = len(data), xxhash.xxh3_128_intdigest(data.data)
            mappings.release(data)
            if key not in self._stored:
                self._stored[key] = _Stored(self._length, data)
                padding = -len(data) % ALIGNMENT
                self._length += len(data) + padding
            self._offsets[array] = self._stored[key].offset
        return self._offsets[array]

    def drain(self) -> memoryview:
        """All the weights, in one aligned buffer. Each is freed once it is copied, if nothing else holds it."""
        self._offsets.clear()
        room = np.zeros(self._length + ALIGNMENT, np.uint8)
        start = -room.ctypes.data % ALIGNMENT
        weights = room[start : start + self._length]
        still_held = 0  # bytes
        while self._stored:
            _, (offset, data) = self._stored.popitem()
            length = len(data)
            weights[offset : offset + length] = data
            is_released = mappings.release(data)
            owner = weakref.ref(data.base)
            del data
            if not is_released and owner() is not None:
                if still_held < _WORTH_COLLECTING <= still_held + length:
                    gc.collect()  # A pass's recursive function is a cycle, which may hold on to an old graph.
                still_held += length
        return weights.data.toreadonly()
