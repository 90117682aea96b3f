"""The operator for a user's `kernel`, or shape function that scans data: loop IR for no target in particular."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from dynvm.errors import UnsupportedError
from dynvm.ir import exprs, loops
from dynvm.ir.dtypes import DType, dtype_of
from dynvm.ir.exprs import Const, Expr, ExternCall, Guard, Load, Var, as_expr, var_of, walk
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Symbol
from dynvm.ops.custom.code import fingerprint, rewritten
from dynvm.ops.custom.versioning import with_checks_hoisted
from dynvm.ops.primitive import Access, LoweredOp, operator

MOST_THREADS = 1024  # in a block


@attrs.frozen
class Program:
    """`body` works on `buffers`, the inputs and then the outputs, where `symbols` are the sizes of the call.

    `places` has the user's line for each piece of scratch. `refusal` says why a CPU cannot run it, if so.
    """

    key: str
    buffers: tuple[Var, ...] = attrs.field(eq=False, repr=False)
    symbols: tuple[Symbol, ...] = attrs.field(eq=False, repr=False)
    body: loops.Body = attrs.field(eq=False, repr=False)
    places: dict[Var, str] = attrs.field(eq=False, repr=False, factory=dict)
    refusal: str = attrs.field(eq=False, repr=False, default="")

    @staticmethod
    def of(buffers: tuple[Var, ...], symbols: tuple[Symbol, ...], body: loops.Body, *notes: Any) -> Program:
        return Program(fingerprint((*buffers, *map(var_of, symbols)), body), buffers, symbols, body, *notes)


@operator
class CustomKernel(LoweredOp):
    """A user's irregular operator. Its kernel is loop IR already."""

    name: str
    program: Program
    values: Shape  # of the program's symbols
    results: tuple[TensorType, ...]

    @property
    def title(self) -> str:
        return self.name

    @property
    def runs_on_host(self) -> bool:  # type: ignore[override]
        return not self.program.refusal

    def dtype(self, *inputs: Any) -> tuple[DType, ...]:
        return tuple(kind.dtype for kind in self.results)

    def shape(self, *inputs: Any) -> tuple[Shape, ...]:
        return tuple(kind.shape for kind in self.results)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def bindings(self, pointers: list[Var]) -> loops.Body:
        program = self.program
        pairs = (*zip(program.buffers, pointers, strict=True), *zip(map(var_of, program.symbols), self.values))
        return tuple(loops.Let(var, as_expr(value)) for var, value in pairs)

    def statements(self, pointers: list[Var]) -> loops.Body:
        """The kernel for a CPU, given its buffers."""
        if self.program.refusal:
            raise UnsupportedError(self.program.refusal)
        body = self.program.body
        ordered = any(
            isinstance(stmt, loops.Let) and isinstance(stmt.value, ExternCall) for stmt in loops.statements(body)
        )
        body = rewritten(body, lambda node: node, functools.partial(_on_cpu, ordered))
        return (*self.bindings(pointers), *with_checks_hoisted(_with_registers_zeroed(body)))


def _on_cpu(ordered: bool, stmt: loops.Stmt) -> list[loops.Stmt]:
    """Blocks are parallel and their threads serial. With atomics all is `ordered`, which makes them atomic."""
    match stmt:
        case loops.For(kind=kind) if ordered or kind == "thread":
            return [attrs.evolve(stmt, kind="serial")]
        case loops.For(kind="block"):
            return [attrs.evolve(stmt, kind="parallel", cost=as_expr(MOST_THREADS))]
        case loops.Let(var, ExternCall(callee="atomic_add", args=(pointer, at, amount))):
            return [loops.Let(var, Load(pointer, at)), loops.Store(pointer, at, var + amount)]
        case loops.Let(var, ExternCall(callee="atomic_swap_if", args=(pointer, at, expected, value))):
            bits = dtype_of(f"int{var.dtype.bits}")
            same = exprs.bitcast(var, bits) == exprs.bitcast(expected, bits)
            return [loops.Let(var, Load(pointer, at)), loops.If(same, (loops.Store(pointer, at, value),))]
    return [stmt]


def _with_registers_zeroed(body: loops.Body) -> loops.Body:
    """LLVM keeps scratch that is read at fixed places in registers. One that nothing has written may have another value
    at each use, and so could pass its check as an index and still be out of range."""
    operands = (operand for stmt in loops.statements(body) for operand in stmt.operands)
    places: dict[Expr, set[int]] = {}
    for node in walk(operands):
        if isinstance(node, Load) and isinstance(node.args[1], Const):
            places.setdefault(node.args[0], set()).add(node.args[1].value)

    def zeroed(stmt: loops.Stmt) -> list[loops.Stmt]:
        if not (isinstance(stmt, loops.Allocate) and isinstance(stmt.count, Const)):
            return [stmt]
        inside = sorted(at for at in places.get(stmt.var, ()) if 0 <= at < stmt.count.value)
        return [stmt, *(loops.Store(stmt.var, as_expr(at), Const(0, stmt.var.dtype.target)) for at in inside)]

    return rewritten(body, lambda node: node, zeroed)


def is_check(stmt: loops.Stmt) -> bool:
    """In a program, a `Guard` stands alone in its statement."""
    return isinstance(stmt, loops.Let) and isinstance(stmt.value, Guard)
