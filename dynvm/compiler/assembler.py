"""Collects instructions, registers and weights. Sizes become register arithmetic, each computed once per path."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from dynvm.bytecode import opcodes
from dynvm.bytecode.file_format import ALIGNMENT
from dynvm.bytecode.opcodes import Instruction, Opcode
from dynvm.bytecode.program import Bytecode
from dynvm.errors import ShapeError, located
from dynvm.ir import sizes
from dynvm.ir.graph import Array
from dynvm.ir.sizes import Apply, Size, SizeExpr

_CAN_FAIL = (
    opcodes.ADD,
    opcodes.MULTIPLY,
    opcodes.CHECK,
    opcodes.ALLOCATE,
    opcodes.RESERVE,
    opcodes.BRING,
    opcodes.INVOKE,
)
_BINARY = {
    "floordiv": opcodes.DIVIDE,
    "min": opcodes.MIN,
    "max": opcodes.MAX,
    "le": opcodes.LESS_EQUAL,
    "eq": opcodes.EQUAL,
}


@attrs.define(eq=False)
class Pending:
    """A label or a working register, whose number is known only when all the code is."""

    number: int = -1


class Assembler:
    def __init__(self) -> None:
        self.origins: tuple[str, ...] = ()  # of the instructions that are being emitted
        self.known: ChainMap[Any, Any] = ChainMap()  # the register of each size that has one on this path
        self._code: list[tuple[Instruction, tuple[str, ...]] | Pending] = []
        self._constants: dict[int, int] = {}
        self._ints: list[Pending] = []
        self._refs: list[str] = []
        self._messages: dict[tuple[str, ...], int] = {}
        self._offsets: dict[Array, int] = {}
        self._weight_bytes = 0

    def emit(self, opcode: Opcode, *operands: Any) -> None:
        self._code.append((Instruction(opcode, operands), self.origins))

    def place(self, label: Pending) -> None:
        self._code.append(label)

    def new_int(self) -> Pending:
        self._ints.append(Pending())
        return self._ints[-1]

    def new_ref(self, kind: str = "storage") -> int:
        self._refs.append(kind)
        return len(self._refs) - 1

    def kind_of(self, ref: int) -> str:
        return self._refs[ref]

    def message(self, pieces: tuple[str, ...]) -> int:
        return self._messages.setdefault(pieces, len(self._messages))

    def weight(self, array: Array) -> int:
        """The offset of `array` among the weights."""
        if array not in self._offsets:
            self._offsets[array] = self._weight_bytes
            self._weight_bytes += array.data.nbytes + -array.data.nbytes % ALIGNMENT
        return self._offsets[array]

    @contextlib.contextmanager
    def path(self) -> Iterator[None]:
        """Emit code that may be skipped, so that what it computes is forgotten after it."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def register(self, size: Size) -> Any:
        if isinstance(size, int):
            if not -(1 << 63) <= size < 1 << 63:
                raise ShapeError(located("a size is too large: its arithmetic overflows 64 bits", self.origins[-1]))
            return self._constants.setdefault(int(size), len(self._constants))
        if size not in self.known:
            self.known[size] = self._compute(size)
        return self.known[size]

    def registers(self, many: Any) -> tuple[Any, ...]:
        return tuple(map(self.register, many))

    def operate(self, opcode: Opcode, *operands: Any) -> Pending:
        key = (opcode, *operands)
        if key not in self.known:
            self.known[key] = self.new_int()
            self.emit(opcode, self.known[key], *operands)
        return self.known[key]

    def _compute(self, size: SizeExpr) -> Any:
        if isinstance(size, Apply):
            total, *rest = args = self.registers(size.args)
            if size.function == "select":
                return self.operate(opcodes.SELECT, *args)
            for arg in rest:
                if size.function == "broadcast":
                    total = self.operate(
                        opcodes.SELECT, self.operate(opcodes.EQUAL, total, self.register(1)), arg, total
                    )
                else:
                    total = self.operate(_BINARY[size.function], total, arg)
            return total
        assert not isinstance(size, sizes.Symbol), f"{size} has no register"
        total = None
        for monomial, factor in sizes.terms_of(size).items():
            term, *factors = self.registers((*monomial, factor) if factor != 1 or not monomial else monomial)
            for other in factors:
                term = self.operate(opcodes.MULTIPLY, term, other)
            total = term if total is None else self.operate(opcodes.ADD, total, term)
        return total

    def finish(self) -> tuple[Bytecode, memoryview]:
        """The bytecode and the weights."""
        for number, register in enumerate(self._ints, len(self._constants)):
            register.number = number
        words: list[Any] = []
        origins = []
        for item in self._code:
            if isinstance(item, Pending):
                item.number = len(words)
            else:
                if any(item[1]) and item[0].opcode in _CAN_FAIL:
                    origins.append((len(words), item[1]))
                words += item[0].encode()
        code = tuple(word.number if isinstance(word, Pending) else word for word in words)
        count = len(self._constants) + len(self._ints)
        bytecode = Bytecode(
            code, tuple(self._constants), count, tuple(self._refs), tuple(self._messages), tuple(origins)
        )
        room = np.zeros(self._weight_bytes + ALIGNMENT, np.uint8)
        weights = room[-room.ctypes.data % ALIGNMENT :][: self._weight_bytes]
        for array, offset in self._offsets.items():
            weights[offset : offset + array.data.nbytes] = array.data.reshape(-1).view(np.uint8)
        return bytecode, weights.data.toreadonly()
