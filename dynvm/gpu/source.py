"""Writes a GPU kernel of the loop IR as Numba-CUDA source.

Numba widens small integers and bare literals, so every result and constant is cast to its type. After the kernel's
own parameters come `status`, where the first check to fail is recorded, and `site`, which names the launch.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs

from dynvm.gpu.simple_ops import simplified
from dynvm.ir import dtypes, loops
from dynvm.ir.dtypes import DType, bool_, float32, int32, int64, uint8
from dynvm.ir.exprs import FLOAT_FUNCTIONS, Call, Choose, Const, Expr, Guard, Load, Op, Var, cast, walk
from dynvm.ir.names import Names

INTRINSICS = ("select", "quotient", "bits_as", "atomic_add", "atomic_swap_if")  # which `numba_cuda` provides
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"raw_shl": "<<", "raw_shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
_LIBDEVICE = {**{name: name for name in FLOAT_FUNCTIONS}, "round": "rint", "abs": "fabs", "rem": "fmod", "fma": "fma"}
_WHOLE_WARP = "0xFFFFFFFF"
_LONG = 70  # characters, beyond which an expression gets a line of its own


@attrs.frozen
class Source:
    text: str
    blocks: Expr
    threads: int
    registers: int | None  # the most for one thread, if it needs a limit
    messages: list[tuple[tuple[str, ...], int | None]]


def type_name(dtype: DType) -> str:
    return "boolean" if dtype is bool_ else dtype.name


def kernel_source(kernel: loops.Procedure) -> Source:
    *ahead, grid = (stmt for stmt in kernel.body if not isinstance(stmt, loops.Return))
    assert isinstance(grid, loops.For) and grid.kind == "block", "a GPU kernel must end in a loop over blocks"
    *between, team = grid.body
    assert isinstance(team, loops.For) and team.kind == "thread" and isinstance(team.extent, Const)
    writer = _Writer()
    params = ", ".join([*map(writer.name, kernel.params), "status", "site"])
    writer.line(f"{writer.name(team.var)} = int64(cuda.threadIdx.x)")
    writer.block(tuple(ahead))
    count = writer.value(grid.extent)
    block = writer.name(grid.var)
    writer.line(f"{block} = int64(cuda.blockIdx.y) * int64(cuda.gridDim.x) + int64(cuda.blockIdx.x)")
    with writer.nested(f"if {block} < {count}"):  # a loop over blocks would double the registers that a thread needs
        writer.block((*between, *team.body))
    text = "\n".join([f"def {kernel.name}({params}):", *writer.declarations, *writer.lines, ""])
    return Source(text, grid.extent, team.extent.value, _registers(team), writer.messages)


def _registers(team: Any) -> int | None:
    """A tile of sums must leave room for a second block, and a large block for itself.

    Other kernels get no limit, since the assembler takes one as leave to use more.
    """
    scratch: Any = (stmt for stmt in loops.statements(team.body) if isinstance(stmt, loops.Allocate))
    crowded = team.extent.value > 512 or any(not stmt.shared and stmt.count.value >= 32 for stmt in scratch)
    return (64 if team.extent.value > 512 else 128) if crowded else None


def _literal(value: Const) -> str:
    number = value.value
    if value.dtype in (bool_, int64) and number != int64.lowest:
        return repr(number) if number >= 0 else f"({number})"
    if value.dtype.is_float and not math.isfinite(number):
        return f"{value.dtype}({'math.nan' if number != number else '-math.inf' if number < 0 else 'math.inf'})"
    return f"{value.dtype}({number!r})"


class _Writer:
    def __init__(self) -> None:
        reserved = ("cuda", "libdevice", "math", "range", "status", "site", "boolean", *dtypes.BY_NAME, *INTRINSICS)
        self.names = Names(reserved)
        self.lines: list[str] = []
        self.declarations: list[str] = []
        self.messages: list[tuple[tuple[str, ...], int | None]] = []
        self.indent = "    "
        self.checks: dict[Expr, frozenset[str]] = {}  # the flags of the guards that each value depends on
        self.texts: dict[Expr, str] = {}  # within one statement
        self.uses: Counter[int] = Counter()
        self.arrays: set[Expr] = set()

    def name(self, var: Var) -> str:
        return self.names(var, var.name)

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    @contextlib.contextmanager
    def nested(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        outer, texts, start = self.indent, dict(self.texts), len(self.lines)
        self.indent += "    "
        yield
        if len(self.lines) == start:
            self.line("pass")
        self.indent, self.texts = outer, texts

    def provided(self, *addressing: Expr) -> contextlib.AbstractContextManager[None]:
        """Skip what follows if an address depends on a check that has failed."""
        flags = sorted(frozenset().union(*(self.checks.get(part, ()) for part in addressing)))
        return self.nested(f"if {' & '.join(flags)}") if flags else contextlib.nullcontext()

    def element(self, pointer: Expr, name: str, at: str) -> str:
        """Numba counts a signed index into an array from the end if it is negative, which takes time to rule out."""
        return f"{name}[uint64({at})]" if pointer in self.arrays and not at.isdigit() else f"{name}[{at}]"

    def temporary(self, text: str, hint: str = "t") -> str:
        name = self.names(object(), hint)
        self.line(f"{name} = {text}")
        return name

    # Statements

    def block(self, body: loops.Body) -> None:
        for stmt in body:
            self.texts = {}
            self.statement(stmt)

    def statement(self, stmt: loops.Stmt) -> None:
        match stmt:
            case loops.Let(_, Call(callee="barrier")):
                self.line("cuda.syncthreads()")
            case loops.Let(var, value) | loops.Assign(var, value):
                text = self.value(value)
                bare = isinstance(value, Const) and var.dtype is int64
                self.line(f"{self.name(var)} = {f'int64({text})' if bare else text}")
                self.checks[var] = self.checks.get(var, frozenset()) | self.checks.get(value, frozenset())
            case loops.Store(pointer, index, value):
                at, stored = self.value(index), self.value(cast(value, uint8) if value.dtype is bool_ else value)
                with self.provided(index):
                    self.line(f"{self.element(pointer, self.value(pointer), at)} = {stored}")
            case loops.Allocate(var, count, shared):
                assert isinstance(count, Const), "scratch on a GPU needs a constant size"
                self.arrays.add(var)
                element = uint8 if var.dtype.target is bool_ else var.dtype.target
                space, wide = ("shared", ", alignment=16") if shared else ("local", "")  # for 128-bit reads
                array = f"cuda.{space}.array({max(count.value, 1)}, {element}{wide})"
                self.declarations.append(f"    {self.name(var)} = {array}")
            case loops.If(condition, then, otherwise):
                with self.nested(f"if {self.value(condition)}"):
                    self.block(then)
                if otherwise:
                    with self.nested("else"):
                        self.block(otherwise)
            case loops.For(var, extent, body):
                with self.nested(f"for {self.name(var)} in range({self.value(extent)})"):
                    self.block(body)
            case loops.Forever(body):
                with self.nested("while True"):
                    self.block(body)
            case loops.Break() | loops.Continue():
                self.line(type(stmt).__name__.lower())
            case _:
                assert isinstance(stmt, loops.Prefetch), f"a GPU kernel cannot hold {type(stmt).__name__}"

    # Expressions

    def value(self, root: Expr) -> str:
        self.uses.update(id(arg) for node in walk([root], lambda node: node not in self.texts) for arg in node.args)
        return self.text(root)

    def text(self, node: Expr) -> str:
        if isinstance(node, Var):
            return self.name(node)
        if isinstance(node, Const):
            return _literal(node)
        if node not in self.texts:
            text = self.spell(node)
            inherited = () if isinstance(node, Load) else (self.checks.get(arg, frozenset()) for arg in node.args)
            self.checks[node] = self.checks.get(node, frozenset()).union(*inherited)
            worth_naming = self.uses.pop(id(node), 0) > 1 or len(text) > _LONG
            self.texts[node] = self.temporary(text) if worth_naming and not text.isidentifier() else text
        return self.texts[node]

    def spell(self, node: Expr) -> str:
        if isinstance(node, Choose):
            result = self.names(object(), "chosen")
            for header, arm in zip((f"if {self.text(node.args[0])}", "else"), node.args[1:]):
                with self.nested(header):
                    self.line(f"{result} = {type_name(node.dtype)}({self.text(arm)})")
            return result
        if isinstance(node, Op) and (simpler := simplified(node)) is not None:
            return self.value(simpler)
        args = list(map(self.text, node.args))
        if isinstance(node, Guard):
            return self.guard(node, args)
        if isinstance(node, Op):
            return _operation(node, args)
        if isinstance(node, Call) and node.callee in ("shuffle", "ballot"):
            return self.temporary(_exchange(node, args))
        if isinstance(node, Call) and node.callee == "all_passed":  # every check of the earlier launches
            self.messages += [] if self.messages else [(("",), None)]  # only a kernel with messages is given `status`
            return "((status[0] == 0) | (status[0] == site))"
        access = self.element(node.args[0], *args) if isinstance(node, Load) else f"{node.callee}({', '.join(args)})"  # type: ignore[attr-defined]
        access = f"({access} != 0)" if node.dtype is bool_ else access
        if not self.checks.get(node.args[1]):
            return access
        result = self.temporary(f"{type_name(node.dtype)}(0)")
        with self.provided(node.args[1]):
            self.line(f"{result} = {access}")
        return result

    def guard(self, node: Guard, args: list[str]) -> str:
        if (message := (node.pieces, node.culprit)) not in self.messages:
            self.messages.append(message)
        flag, result = self.names(object(), "passed"), self.temporary(f"{type_name(node.dtype)}({args[1]})", "checked")
        self.declarations.append(f"    {flag} = True")
        with self.nested(f"if not {args[0]}"):
            self.line(f"{flag}, {result} = False, {type_name(node.dtype)}(0)")
            with self.nested("if atomic_swap_if(status, 0, 0, site) == 0"):
                for position, shown in enumerate([self.messages.index(message), *args[2:]], 1):
                    self.line(f"status[{position}] = {shown}")
        self.checks[node] = frozenset([flag])
        return result


def _exchange(node: Call, args: list[str]) -> str:
    if node.callee == "ballot":
        return f"int64(uint32(cuda.ballot_sync({_WHOLE_WARP}, {args[0]})))"
    carrier = node.dtype if node.dtype.is_float else int64 if node.dtype.bits == 64 else int32
    return f"{type_name(node.dtype)}(cuda.shfl_sync({_WHOLE_WARP}, {carrier}({args[0]}), int32({args[1]})))"


def _operation(node: Op, args: list[str]) -> str:
    name, dtype, operand = node.name, node.dtype, node.args[0].dtype
    listed = ", ".join(args)
    if name == "select":
        return f"select({listed})"
    if name in ("cast", "raw_cast"):
        return f"({args[0]} != {_literal(Const(0, operand))})" if dtype is bool_ else f"{dtype}({args[0]})"
    if name == "bitcast":
        return f"bits_as({args[0]}, {dtype}(0))"
    if name == "raw_div":
        return f"quotient({listed})"
    if operand.is_float and name == "mul":  # which, unlike `*`, is never contracted with a sum: it rounds as on the CPU
        return f"libdevice.{'f' if dtype is float32 else 'd'}mul_rn({listed})"
    if operand.is_float and name in _LIBDEVICE:
        return f"libdevice.{_LIBDEVICE[name]}{'f' * (dtype is float32)}({listed})"
    if name in ("popcount", "clz"):
        return f"{dtype}(libdevice.{'popc' if name == 'popcount' else 'clz'}ll(int64({args[0]})))"
    if name in _INFIX:
        text = f"({args[0]} {_INFIX[name]} {args[1]})"
    else:
        text = {"neg": "(-{})", "not": "(not {})" if dtype is bool_ else "(~{})"}[name].format(args[0])
    return text if dtype in (bool_, int64) or dtype.is_float else f"{dtype}{text}"
