"""Collects one routine's instructions and registers. Sizes become register arithmetic, each computed once per path."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from dynvm.bytecode import opcodes
from dynvm.bytecode.opcodes import Instruction, Opcode
from dynvm.bytecode.program import Routine
from dynvm.compiler.emitting.linker import Code, Linker, Pending
from dynvm.errors import ShapeError, located
from dynvm.ir import sizes
from dynvm.ir.sizes import Apply, Size, SizeExpr

_BINARY = {
    "floordiv": opcodes.DIVIDE,
    "min": opcodes.MIN,
    "max": opcodes.MAX,
    "le": opcodes.LESS_EQUAL,
    "eq": opcodes.EQUAL,
}


class Assembler:
    def __init__(self, linker: Linker) -> None:
        self.linker, self.number = linker, linker.new_routine()
        self.origins: tuple[str, ...] = ()  # of the instructions that are being emitted
        self.known: ChainMap[Any, Any] = ChainMap()  # the register of each size that has one on this path
        self._code: Code = []
        self._constants: dict[int, int] = {}
        self._ints: list[Pending] = []
        self._refs: list[str] = []

    def emit(self, opcode: Opcode, *operands: Any) -> None:
        self._code.append((Instruction(opcode, operands), self.origins))

    def place(self, label: Pending) -> None:
        self._code.append(label)

    def here(self) -> Pending:
        """The position of the next instruction."""
        self.place(label := Pending())
        return label

    def new_int(self) -> Pending:
        self._ints.append(Pending())
        return self._ints[-1]

    def new_ref(self, kind: str = "storage") -> int:
        self._refs.append(kind)
        return len(self._refs) - 1

    def kind_of(self, ref: int) -> str:
        return self._refs[ref]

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
                    is_one = self.operate(opcodes.EQUAL, total, self.register(1))
                    total = self.operate(opcodes.SELECT, is_one, arg, total)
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

    def finish(self, name: str, params: int, results: int) -> None:
        """Add the routine to the program."""
        for number, register in enumerate(self._ints, len(self._constants)):
            register.number = number
        count = len(self._constants) + len(self._ints)
        routine = Routine(name, 0, params, results, tuple(self._constants), count, tuple(self._refs))
        self.linker.routines[self.number] = routine, self._code
