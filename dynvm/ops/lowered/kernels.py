"""The operators that hold a kernel as loop IR, and how a CPU runs one that was written for any target."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import attrs

from dynvm.errors import UnsupportedError
from dynvm.hybrid.intrinsics import AtMost
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import DType, HasDType, dtype_of
from dynvm.ir.exprs import Const, Expr, ExternCall, Guard, Load, Var, as_expr, var_of, walk
from dynvm.ir.fingerprints import fingerprint
from dynvm.ir.graph import TensorType
from dynvm.ir.loop_rewriting import rewritten
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.ops.lowered.versioning import with_checks_hoisted
from dynvm.ops.primitive import LoweredOp, operator
from dynvm.shape_funcs.results import Extent
from dynvm.shape_funcs.symbolic import Operand

MOST_THREADS = 1024  # in a block, on every CUDA device


@attrs.frozen
class KernelCode:
    """`body` works on `buffers`, the inputs and then the outputs, where `symbols` are the sizes of the call.

    `places` has the user's line for each piece of scratch. `refusal` says why a CPU cannot run it, if so.
    """

    buffers: tuple[Var, ...] = attrs.field(eq=False, repr=False)
    symbols: tuple[Symbol, ...] = attrs.field(eq=False, repr=False)
    body: loops.Body = attrs.field(eq=False, repr=False)
    places: Mapping[Var, str] = attrs.field(eq=False, repr=False, factory=dict)
    refusal: str = attrs.field(eq=False, repr=False, default="")
    key: str = attrs.field(init=False)

    @key.default
    def _fingerprint(self) -> str:
        return fingerprint((*self.buffers, *map(var_of, self.symbols)), self.body)


@operator
class LoopKernel(LoweredOp):
    """An irregular operator, as loop IR for no target in particular."""

    name: str
    code: KernelCode
    values: Shape  # of the code's symbols
    results: tuple[TensorType, ...]  # with its bound for each size that the kernel counts
    count_numbers: tuple[tuple[int | None, ...], ...] = ()  # as `OutputShapes` has them, if it counts any
    sums_in_blocks: bool = False

    @property
    def title(self) -> str:
        return self.name

    @property
    def runs_on_host(self) -> bool:
        return not self.code.refusal

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return tuple(kind.dtype for kind in self.results)

    def shape(self, *inputs: Operand) -> tuple[tuple[Extent, ...], ...]:
        if not self.count_numbers:
            return tuple(kind.shape for kind in self.results)
        counts: dict[int, AtMost] = {}

        def extent(size: Size, number: int | None) -> Extent:
            return size if number is None else counts.setdefault(number, AtMost(size))

        return tuple(tuple(map(extent, kind.shape, numbers)) for kind, numbers in zip(self.results, self.count_numbers))

    def concrete(self, size: Size) -> Size:
        """A size of the code's, in terms of those of the call."""
        return sizes.substitute(size, dict(zip(self.code.symbols, self.values, strict=True)))

    def _bindings(self, pointers: list[Var]) -> loops.Body:
        buffers = (loops.Let(var, pointer) for var, pointer in zip(self.code.buffers, pointers, strict=True))
        values = (loops.Let(var_of(symbol), as_expr(value)) for symbol, value in zip(self.code.symbols, self.values))
        return (*buffers, *values)

    def statements(self, pointers: list[Var]) -> loops.Body:
        """The kernel for a CPU. A GPU replaces the operator by `Scheduled` ones first."""
        if self.code.refusal:
            raise UnsupportedError(self.code.refusal)
        has_atomics = bool(loops.calls(self.code.body))
        body = rewritten(self.code.body, statement=functools.partial(_on_cpu, has_atomics))
        return (*self._bindings(pointers), *with_checks_hoisted(_with_registers_zeroed(body)))


@operator
class Scheduled(LoopKernel):
    """A kernel whose loops are arranged for one target, by a user's schedule or by the mapping to a GPU's threads."""

    runs_on_host = False

    def statements(self, pointers: list[Var]) -> loops.Body:
        body = self.code.body
        match body:
            case (loops.For(kind="block") as grid,) if grid.extent.size is not None:
                # The host counts the blocks, so that number must be in terms of the sizes that it passes.
                body = (attrs.evolve(grid, extent=as_expr(self.concrete(grid.extent.size))),)
        return (*self._bindings(pointers), *body)


def _on_cpu(has_atomics: bool, stmt: loops.Stmt) -> list[loops.Stmt]:
    """Blocks are parallel and their threads serial. With atomics every loop is serial, which makes them atomic."""
    match stmt:
        case loops.For(kind=kind) if has_atomics or kind == "thread":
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

    return rewritten(body, statement=zeroed)


def is_check(stmt: loops.Stmt) -> bool:
    """Whether `stmt` only checks, as an `assert` does, and as a user's tensor does before each access."""
    return isinstance(stmt, loops.Let) and isinstance(stmt.value, Guard)
