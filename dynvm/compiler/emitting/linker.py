"""Lays out what a program's routines share: the code, the messages and the weights."""

from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
import xxhash

from dynvm.bytecode import opcodes
from dynvm.bytecode.file_format import ALIGNMENT
from dynvm.bytecode.opcodes import Opcode
from dynvm.bytecode.program import Bytecode, Routine
from dynvm.ir.graph import Array

# Only for these does a program record the user's nodes, which an error names.
_CAN_FAIL = (
    *(opcodes.ADD, opcodes.MULTIPLY, opcodes.CHECK, opcodes.CALL, opcodes.TAIL_CALL),
    *(opcodes.ALLOCATE, opcodes.RESERVE, opcodes.BRING, opcodes.INVOKE, opcodes.MATMUL),
)


@attrs.define(eq=False)
class Pending:
    """A label or a working register, whose number is known only when all the code is."""

    number: int = -1


Word: TypeAlias = int | Pending
Operand: TypeAlias = Word | tuple[Word, ...]


def resolved(word: Word) -> int:
    return word.number if isinstance(word, Pending) else word


class Emitted(NamedTuple):
    """An instruction whose operands may still be `Pending`."""

    opcode: Opcode
    operands: tuple[Operand, ...]
    origins: tuple[str, ...]


Code: TypeAlias = list[Emitted | Pending]  # instructions, and the labels between them


class _Stored(NamedTuple):
    offset: int
    data: np.ndarray


class Linker:
    def __init__(self) -> None:
        self._routine_count = 0
        self._routines: dict[int, tuple[Routine, Code]] = {}
        self._messages: dict[tuple[str, ...], int] = {}
        self._offsets: dict[Array, int] = {}
        self._stored: dict[tuple[int, int], _Stored] = {}  # by length and hash
        self._weight_bytes = 0

    def reserve_routine(self) -> int:
        """The number of a routine that is still to be emitted."""
        self._routine_count += 1
        return self._routine_count - 1

    def add_routine(self, number: int, routine: Routine, code: Code) -> None:
        self._routines[number] = routine, code

    def message(self, pieces: tuple[str, ...]) -> int:
        return self._messages.setdefault(pieces, len(self._messages))

    def weight(self, array: Array) -> int:
        """The offset of `array` among the weights. Equal bytes are stored once, though each entry folded its own."""
        if array not in self._offsets:
            data = array.data.reshape(-1).view(np.uint8)
            key = len(data), xxhash.xxh3_128_intdigest(data.data)
            if key not in self._stored:
                self._stored[key] = _Stored(self._weight_bytes, data)
                padding = -len(data) % ALIGNMENT
                self._weight_bytes += len(data) + padding
            self._offsets[array] = self._stored[key].offset
        return self._offsets[array]

    def bytecode(self) -> Bytecode:
        """Join the routines, which gives each label its position."""
        words: list[Word] = []
        routines: list[Routine] = []
        origins: list[tuple[int, tuple[str, ...]]] = []
        for number in range(self._routine_count):
            routine, code = self._routines[number]
            routines.append(attrs.evolve(routine, start=len(words)))
            for item in code:
                if isinstance(item, Pending):
                    item.number = len(words)
                    continue
                if any(item.origins) and item.opcode in _CAN_FAIL:
                    origins.append((len(words), item.origins))
                words += opcodes.Instruction(item.opcode, item.operands).encode()
        return Bytecode(tuple(map(resolved, words)), tuple(routines), tuple(self._messages), tuple(origins))

    def weights(self) -> memoryview:
        """All the weights, in one aligned buffer."""
        room = np.zeros(self._weight_bytes + ALIGNMENT, np.uint8)
        start = -room.ctypes.data % ALIGNMENT
        weights = room[start : start + self._weight_bytes]
        for offset, data in self._stored.values():
            weights[offset : offset + len(data)] = data
        return weights.data.toreadonly()
