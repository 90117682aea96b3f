"""What writing a GPU kernel as source takes in any language: naming values, and getting past a failed check.

After a kernel's own parameters come `status`, where the first check to fail is recorded, and `site`, which names the
launch. A thread whose check fails carries on, but skips the accesses whose addresses depend on it.
"""

from __future__ import annotations

import abc
import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs

from dynvm.gpu.simple_ops import simplified
from dynvm.ir import loops
from dynvm.ir.dtypes import DType, bool_, stored_as, uint8
from dynvm.ir.exprs import (
    FLOAT_FUNCTIONS,
    Choose,
    Const,
    Expr,
    ExternCall,
    Guard,
    GuardMessage,
    Load,
    Op,
    Var,
    cast,
    is_atomic,
    walk,
)
from dynvm.ir.names import Names

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"raw_shl": "<<", "raw_shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<="},
}
C_FUNCTIONS = {
    **{name: name for name in FLOAT_FUNCTIONS},
    **{"round": "rint", "abs": "fabs", "rem": "fmod", "fma": "fma", "larger": "fmax"},
}
_LONG = 70  # characters, beyond which an expression gets a line of its own


@attrs.frozen
class Source:
    text: str
    messages: list[GuardMessage]


class Launch(NamedTuple):
    """A kernel's loops over blocks and threads, and what comes before each."""

    ahead: loops.Body
    grid: loops.For
    between: loops.Body
    team: loops.For
    threads: int


def launch_of(kernel: loops.Procedure) -> Launch:
    *ahead, grid = (stmt for stmt in kernel.body if not isinstance(stmt, loops.Return))
    assert isinstance(grid, loops.For) and grid.kind == "block", "a GPU kernel must end in a loop over blocks"
    *between, team = grid.body
    assert isinstance(team, loops.For) and team.kind == "thread" and isinstance(team.extent, Const)
    return Launch(tuple(ahead), grid, tuple(between), team, team.extent.value)


class Syntax(NamedTuple):
    """The lines that open and close a body, and the statements that are the same everywhere."""

    when: str
    unless: str
    otherwise: str
    forever: str
    close: str | None
    nothing: str
    end: str
    barrier: str
    claims_status: str  # a condition that holds for the first failure only, and records its site


class Writer(abc.ABC):
    syntax: Syntax

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.names = Names(reserved)
        self.lines: list[str] = []
        self.declarations: list[str] = []
        self.messages: list[GuardMessage] = []
        self.indent = "    "
        self.checks: dict[Expr, frozenset[str]] = {}  # the flags of the guards that each value depends on
        self.texts: dict[Expr, str] = {}  # within one statement, but for those that last
        self.uses: Counter[int] = Counter()

    # What a language spells in its own way

    @abc.abstractmethod
    def name(self, var: Var) -> str: ...
    @abc.abstractmethod
    def literal(self, value: Const) -> str: ...
    @abc.abstractmethod
    def converted(self, text: str, dtype: DType) -> str: ...
    @abc.abstractmethod
    def operation(self, node: Op, args: list[str]) -> str: ...
    @abc.abstractmethod
    def call(self, node: ExternCall, args: list[str]) -> str: ...
    @abc.abstractmethod
    def counting(self, var: Var, extent: Expr) -> str: ...
    @abc.abstractmethod
    def allocate(self, var: Var, count: int, element: DType, shared: bool) -> None: ...

    @abc.abstractmethod
    def variable(self, dtype: DType, hint: str) -> str:
        """A fresh name, to be assigned within this statement."""

    @abc.abstractmethod
    def flag(self) -> str:
        """A fresh boolean for each thread, which is true until it is assigned."""

    def element(self, pointer: Expr, at: str) -> str:
        return f"{self.text(pointer)}[{at}]"

    def assigned(self, value: Expr) -> str:
        return self.value(value)

    def recurs(self, node: Expr) -> bool:
        """Whether later statements can use its value too, so that it is worth a name."""
        return False

    # Lines

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text + self.syntax.end)

    @contextlib.contextmanager
    def nested(self, header: str) -> Iterator[None]:
        self.lines.append(self.indent + header)
        outer, texts, start = self.indent, dict(self.texts), len(self.lines)
        self.indent += "    "
        yield
        if len(self.lines) == start:
            self.line(self.syntax.nothing)
        self.indent, self.texts = outer, texts
        self.lines += [outer + self.syntax.close] if self.syntax.close else []

    def when(self, condition: str) -> contextlib.AbstractContextManager[None]:
        return self.nested(self.syntax.when.format(condition))

    def provided(self, index: Expr) -> contextlib.AbstractContextManager[None]:
        """Skip what follows if an address depends on a check that has failed."""
        flags = sorted(self.checks.get(index, ()))
        return self.when(" & ".join(flags)) if flags else contextlib.nullcontext()

    def temporary(self, text: str, dtype: DType, hint: str = "t") -> str:
        name = self.variable(dtype, hint)
        self.line(f"{name} = {text}")
        return name

    def zero(self, dtype: DType) -> str:
        return self.converted("0", dtype)

    # Statements

    def block(self, body: loops.Body) -> None:
        for stmt in body:
            self.texts = {}
            self.statement(stmt)

    def statement(self, stmt: loops.Stmt) -> None:
        match stmt:
            case loops.Let(_, ExternCall(callee="barrier")):
                self.line(self.syntax.barrier)
            case loops.Let(
                _, ExternCall(callee="blame", args=(member,))
            ):  # The site's high half names a group's member.
                self.line(f"site = site + {self.value(member << 32)}")
            case loops.Let(var, value) | loops.Assign(var, value):
                text = self.assigned(value)
                self.line(f"{self.name(var)} = {text}")
                self.checks[var] = self.checks.get(var, frozenset()) | self.checks.get(value, frozenset())
            case loops.Store(pointer, index, value):
                at, stored = self.value(index), self.value(cast(value, uint8) if value.dtype is bool_ else value)
                with self.provided(index):
                    self.line(f"{self.element(pointer, at)} = {stored}")
            case loops.Allocate(var, count, shared):
                assert isinstance(count, Const), "scratch on a GPU needs a constant size"
                self.allocate(var, max(count.value, 1), stored_as(var.dtype.target), shared)
            case loops.If(condition, then, otherwise):
                with self.when(self.value(condition)):
                    self.block(then)
                if otherwise:
                    with self.nested(self.syntax.otherwise):
                        self.block(otherwise)
            case loops.For(var, extent, body):
                with self.nested(self.counting(var, extent)):
                    self.block(body)
            case loops.Forever(body):
                with self.nested(self.syntax.forever):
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
            return self.literal(node)
        if node not in self.texts:
            text = self.spell(node)
            inherited = () if isinstance(node, Load) else (self.checks.get(arg, frozenset()) for arg in node.args)
            self.checks[node] = self.checks.get(node, frozenset()).union(*inherited)
            worth_naming = self.uses.pop(id(node), 0) > 1 or len(text) > _LONG or self.recurs(node)
            self.texts[node] = self.temporary(text, node.dtype) if worth_naming and not text.isidentifier() else text
        return self.texts[node]

    def spell(self, node: Expr) -> str:
        if isinstance(node, Choose):
            result = self.variable(node.dtype, "chosen")
            headers = self.syntax.when.format(self.text(node.args[0])), self.syntax.otherwise
            for header, arm in zip(headers, node.args[1:]):
                with self.nested(header):
                    self.line(f"{result} = {self.converted(self.text(arm), node.dtype)}")
            return result
        if isinstance(node, Op) and (simpler := simplified(node)) is not None:
            return self.value(simpler)
        args = list(map(self.text, node.args))
        if isinstance(node, Guard):
            return self.guard(node, args)
        if isinstance(node, Op):
            return self.operation(node, args)
        if isinstance(node, ExternCall) and node.callee == "all_passed":  # every check of the earlier launches
            self.messages += [] if self.messages else [(("",), None)]  # only a kernel with messages is given `status`
            return "((status[0] == 0) | (status[0] == site))"
        assert isinstance(node, Load | ExternCall)
        if not (isinstance(node, Load) or is_atomic(node)) or not self.checks.get(node.args[1]):
            return self.access(node, args)
        result = self.temporary(self.zero(node.dtype), node.dtype)
        with self.provided(node.args[1]):
            self.line(f"{result} = {self.access(node, args)}")
        return result

    def access(self, node: Load | ExternCall, args: list[str]) -> str:
        if isinstance(node, ExternCall):
            return self.call(node, args)
        element = self.element(node.args[0], args[1])
        return f"({element} != 0)" if node.dtype is bool_ else element

    def guard(self, node: Guard, args: list[str]) -> str:
        if node.message not in self.messages:
            self.messages.append(node.message)
        flag, result = self.flag(), self.temporary(self.converted(args[1], node.dtype), node.dtype, "checked")
        with self.nested(self.syntax.unless.format(args[0])):
            self.line(f"{flag} = {self.literal(Const(False, bool_))}")
            self.line(f"{result} = {self.zero(node.dtype)}")
            with self.when(self.syntax.claims_status):
                for position, shown in enumerate([self.messages.index(node.message), *args[2:]], 1):
                    self.line(f"status[{position}] = {shown}")
        self.checks[node] = frozenset([flag])
        return result
