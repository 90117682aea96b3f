"""Lays out what a program's routines share: the code, the messages and the weights."""

from typing import Any, TypeAlias

import attrs
import numpy as np
import xxhash

from dynvm.bytecode import opcodes
from dynvm.bytecode.file_format import ALIGNMENT
from dynvm.bytecode.opcodes import Instruction
from dynvm.bytecode.program import Bytecode, Routine
from dynvm.ir.graph import Array

_CAN_FAIL = (
    *(opcodes.ADD, opcodes.MULTIPLY, opcodes.CHECK, opcodes.CALL, opcodes.TAIL_CALL),
    *(opcodes.ALLOCATE, opcodes.RESERVE, opcodes.BRING, opcodes.INVOKE, opcodes.MATMUL),
)


@attrs.define(eq=False)
class Pending:
    """A label or a working register, whose number is known only when all the code is."""

    number: int = -1


Code: TypeAlias = list[tuple[Instruction, tuple[str, ...]] | Pending]  # labels, and instructions with their origins


class Linker:
    def __init__(self) -> None:
        self.routines: list[Any] = []  # each with its `Code`
        self._messages: dict[tuple[str, ...], int] = {}
        self._offsets: dict[Array, int] = {}
        self._stored: dict[tuple[int, int], tuple[int, np.ndarray]] = {}  # by length and hash
        self._weight_bytes = 0

    def new_routine(self) -> int:
        self.routines.append(None)
        return len(self.routines) - 1

    def message(self, pieces: tuple[str, ...]) -> int:
        return self._messages.setdefault(pieces, len(self._messages))

    def weight(self, array: Array) -> int:
        """The offset of `array` among the weights. Equal bytes are stored once, though each entry folded its own."""
        if array not in self._offsets:
            data = array.data.reshape(-1).view(np.uint8)
            if (key := (len(data), xxhash.xxh3_128_intdigest(data.data))) not in self._stored:
                self._stored[key] = self._weight_bytes, data
                self._weight_bytes += len(data) + -len(data) % ALIGNMENT
            self._offsets[array] = self._stored[key][0]
        return self._offsets[array]

    def bytecode(self) -> Bytecode:
        words: list[Any] = []
        routines: list[Routine] = []
        origins = []
        for routine, code in self.routines:
            routines.append(attrs.evolve(routine, start=len(words)))
            for item in code:
                if isinstance(item, Pending):
                    item.number = len(words)
                else:
                    if any(item[1]) and item[0].opcode in _CAN_FAIL:
                        origins.append((len(words), item[1]))
                    words += item[0].encode()
        resolved = tuple(word.number if isinstance(word, Pending) else word for word in words)
        return Bytecode(resolved, tuple(routines), tuple(self._messages), tuple(origins))

    def weights(self) -> memoryview:
        room = np.zeros(self._weight_bytes + ALIGNMENT, np.uint8)
        weights = room[-room.ctypes.data % ALIGNMENT :][: self._weight_bytes]
        for offset, data in self._stored.values():
            weights[offset : offset + len(data)] = data
        return weights.data.toreadonly()
