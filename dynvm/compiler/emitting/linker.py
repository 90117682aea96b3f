"""Lays out what a program's routines share: the code, the messages and the weights."""

from typing import NamedTuple, TypeAlias

import attrs

from dynvm.bytecode import opcodes
from dynvm.bytecode.opcodes import Opcode
from dynvm.bytecode.program import Bytecode, Routine
from dynvm.compiler.emitting.weights import Weights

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


class Linker:
    def __init__(self) -> None:
        self._routine_count = 0
        self._routines: dict[int, tuple[Routine, Code]] = {}
        self._messages: dict[tuple[str, ...], int] = {}
        self.weights = Weights()

    def reserve_routine(self) -> int:
        """The number of a routine that is still to be emitted."""
        self._routine_count += 1
        return self._routine_count - 1

    def add_routine(self, number: int, routine: Routine, code: Code) -> None:
        self._routines[number] = routine, code

    def message(self, pieces: tuple[str, ...]) -> int:
        return self._messages.setdefault(pieces, len(self._messages))

    def bytecode(self) -> Bytecode:
        """Join the routines, which gives each label its position."""
        words: list[Word] = []
        routines: list[Routine] = []
        origins: list[tuple[int, tuple[str, ...]]] = []
        for number in range(self._routine_count):
            routine, code = self._routines[number]
            routines.append(routine.replace(start=len(words)))
            for item in code:
                if isinstance(item, Pending):
                    item.number = len(words)
                    continue
                if any(item.origins) and item.opcode in _CAN_FAIL:
                    origins.append((len(words), item.origins))
                words += opcodes.Instruction(item.opcode, item.operands).encode()
        return Bytecode(tuple(map(resolved, words)), tuple(routines), tuple(self._messages), tuple(origins))
