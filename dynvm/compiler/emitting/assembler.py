"""Collects one routine's instructions and registers. Sizes become register arithmetic, each computed once per path.

A routine has two banks of registers. Those for integers start with its constants, so the number of a working one is
`Pending` until the constants are all known. Those for references, here called *refs*, are numbered as they are made.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterable, Iterator

from dynvm.bytecode import opcodes
from dynvm.bytecode.opcodes import Opcode
from dynvm.bytecode.program import Routine
from dynvm.compiler.emitting.linker import Code, Emitted, Linker, Operand, Pending, Word
from dynvm.errors import ShapeError, located
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Apply, Size, SizeExpr, Symbol

_BINARY = {
    "floordiv": opcodes.DIVIDE,
    "min": opcodes.MIN,
    "max": opcodes.MAX,
    "le": opcodes.LESS_EQUAL,
    "eq": opcodes.EQUAL,
}


class Assembler:
    def __init__(self, linker: Linker) -> None:
        self.linker = linker
        self.number = linker.reserve_routine()
        self.origins: tuple[str, ...] = ()  # of the instructions that are being emitted
        # The register that holds each size, or the result of each operation, on every way to this point.
        self._available: ChainMap[SizeExpr | tuple[Opcode, tuple[Word, ...]], Word] = ChainMap()
        self._code: Code = []
        self._constants: dict[int, int] = {}
        self._ints: list[Pending] = []
        self._ref_kinds: list[str] = []

    # Instructions and labels

    def emit(self, opcode: Opcode, *operands: Operand) -> None:
        self._code.append(Emitted(opcode, operands, self.origins))

    def bind(self, label: Pending) -> None:
        """Let `label` stand for the position of the next instruction."""
        self._code.append(label)

    def here(self) -> Pending:
        """A label for the next instruction."""
        label = Pending()
        self.bind(label)
        return label

    @contextlib.contextmanager
    def skippable(self) -> Iterator[None]:
        """Emit code that a jump may skip, so that what it computes is forgotten after it."""
        self._available = self._available.new_child()
        yield
        self._available = self._available.parents

    @property
    def may_be_skipped(self) -> bool:
        return len(self._available.maps) > 1

    # Registers

    def new_int(self) -> Pending:
        self._ints.append(Pending())
        return self._ints[-1]

    def new_ref(self, kind: str = "storage") -> int:
        self._ref_kinds.append(kind)
        return len(self._ref_kinds) - 1

    def kind_of(self, ref: int) -> str:
        return self._ref_kinds[ref]

    # Sizes

    def define(self, symbol: Symbol, register: Word | None = None) -> Word:
        """Give `symbol` a register: a new one, which the caller must write, unless it is to share `register`."""
        self._available[symbol] = self.new_int() if register is None else register
        return self._available[symbol]

    def variable(self) -> Symbol:
        """A size with a register of its own, which instructions set."""
        symbol = Symbol("variable", upper=(1 << 63) - 1)
        self.define(symbol)
        return symbol

    def holder_of(self, size: Size) -> Word | None:
        """The working register in which `size` already is, if any."""
        return None if isinstance(size, int) else self._available.get(size)

    def register(self, size: Size) -> Word:
        """A register that holds `size`, which is computed now if need be."""
        if isinstance(size, int):
            if not int64.lowest <= size <= int64.highest:
                raise ShapeError(located("a size is too large: its arithmetic overflows 64 bits", self.origins[-1]))
            return self._constants.setdefault(int(size), len(self._constants))
        if size not in self._available:
            assert not isinstance(size, Symbol), f"{size} has no register"
            self._available[size] = self._function(size) if isinstance(size, Apply) else self._polynomial(size)
        return self._available[size]

    def registers(self, many: Iterable[Size]) -> tuple[Word, ...]:
        return tuple(map(self.register, many))

    def operate(self, opcode: Opcode, *operands: Word) -> Word:
        """The register for the result of an integer instruction, which is emitted unless an equal one has been."""
        key = opcode, operands
        if key not in self._available:
            self._available[key] = self.new_int()
            self.emit(opcode, self._available[key], *operands)
        return self._available[key]

    def _function(self, size: Apply) -> Word:
        args = self.registers(size.args)
        if size.function == "select":
            return self.operate(opcodes.SELECT, *args)
        result = args[0]
        for arg in args[1:]:
            if size.function == "broadcast":
                is_one = self.operate(opcodes.EQUAL, result, self.register(1))
                result = self.operate(opcodes.SELECT, is_one, arg, result)
            else:
                result = self.operate(_BINARY[size.function], result, arg)
        return result

    def _polynomial(self, size: SizeExpr) -> Word:
        total: Word | None = None
        for monomial, coefficient in sizes.terms_of(size).items():
            factors: tuple[Size, ...] = monomial if monomial and coefficient == 1 else (*monomial, coefficient)
            term, *others = self.registers(factors)
            for other in others:
                term = self.operate(opcodes.MULTIPLY, term, other)
            total = term if total is None else self.operate(opcodes.ADD, total, term)
        assert total is not None
        return total

    def finish(self, name: str, params: int, results: int) -> None:
        """Add the routine to the program."""
        for number, register in enumerate(self._ints, start=len(self._constants)):
            register.number = number
        count = len(self._constants) + len(self._ints)
        routine = Routine(name, 0, params, results, tuple(self._constants), count, tuple(self._ref_kinds))
        self.linker.add_routine(self.number, routine, self._code)
