"""The statements of the loop IR, in which kernels and the runtime are written for every target.

A loop's kind never changes what it computes: each means the same as running its iterations in order, provided
that those of a parallel or vectorized loop do not depend on each other through memory.

The exception is a kernel for a GPU, which is one "block" loop round one "thread" loop of a fixed extent. The threads
of a block run together: they share memory, wait at barriers and exchange values, by the calls in `hybrid.gpu`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

import attrs

from dynvm.ir.dtypes import DType, int64
from dynvm.ir.exprs import ASSOCIATIVE, Expr, ExternCall, Op, Var, walk

Body: TypeAlias = "tuple[Stmt, ...]"
LoopKind: TypeAlias = Literal["serial", "parallel", "vectorize", "unroll", "block", "thread"]


@attrs.frozen(eq=False)
class Stmt:
    """Fields hold expressions, bodies or plain data; `var` is a name that the statement binds or assigns."""

    @property
    def operands(self) -> list[Expr]:
        names: tuple[str, ...] = self.__match_args__
        return [value for name in names if name != "var" and isinstance(value := getattr(self, name), Expr)]

    @property
    def bodies(self) -> list[Body]:
        return []


@attrs.frozen(eq=False)
class Let(Stmt):
    """Bind `var` until the end of the enclosing body."""

    var: Var
    value: Expr


@attrs.frozen(eq=False)
class Assign(Stmt):
    var: Var
    value: Expr


@attrs.frozen(eq=False)
class Store(Stmt):
    pointer: Expr
    index: Expr
    value: Expr


@attrs.frozen(eq=False)
class Allocate(Stmt):
    """Bind `var` to uninitialised scratch for `count` elements, until the end of the enclosing body."""

    var: Var
    count: Expr
    shared: bool = False  # among the threads of a block


@attrs.frozen(eq=False)
class Prefetch(Stmt):
    """A hint that `pointer` will be read soon. It may point anywhere."""

    pointer: Expr


@attrs.frozen(eq=False)
class For(Stmt):
    """Run `body` for `var` in `range(extent)`. `cost` estimates one iteration in cycles, to size parallel tasks."""

    var: Var
    extent: Expr
    body: Body
    kind: LoopKind = "serial"
    cost: Expr | None = None

    @property
    def bodies(self) -> list[Body]:
        return [self.body]


@attrs.frozen(eq=False)
class Forever(Stmt):
    body: Body

    @property
    def bodies(self) -> list[Body]:
        return [self.body]


@attrs.frozen(eq=False)
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()

    @property
    def bodies(self) -> list[Body]:
        return [self.then, self.otherwise]


@attrs.frozen(eq=False)
class Break(Stmt):
    pass


@attrs.frozen(eq=False)
class Continue(Stmt):
    pass


@attrs.frozen(eq=False)
class Return(Stmt):
    value: Expr | None = None


@attrs.frozen(eq=False)
class Procedure:
    """A kernel, whose parameters are buffers and then sizes, a subroutine, or a function of the runtime.

    Only the last has a `result`.
    """

    name: str
    params: tuple[Var, ...]
    body: Body
    result: DType | None = None


class Call(ExternCall):
    """A call of a *subroutine*: a procedure that CPU kernels share. It cannot fail, or allocate from the heap."""

    __slots__ = ("procedure",)

    def __init__(self, procedure: Procedure, args: tuple[Expr, ...]) -> None:
        assert [arg.dtype for arg in args] == [param.dtype for param in procedure.params]
        super().__init__(procedure.name, int64, args)
        self.procedure = procedure

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Call(self.procedure, args)


def barrier() -> Let:
    """The statement at which a block's threads wait for each other."""
    return Let(Var("waited", int64), ExternCall("barrier", int64, ()))


def statements(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement of `body`, at any depth, in order."""
    pending = list(body)[::-1]
    while pending:
        yield (stmt := pending.pop())
        for inner in reversed(stmt.bodies):
            pending += reversed(inner)


def variables_read(body: Iterable[Stmt]) -> list[Var]:
    return [node for node in walk(e for stmt in statements(body) for e in stmt.operands) if isinstance(node, Var)]


def calls(body: Iterable[Stmt]) -> list[ExternCall]:
    return [node for stmt in statements(body) for node in walk(stmt.operands) if isinstance(node, ExternCall)]


def variables_bound(body: Iterable[Stmt]) -> set[Var]:
    return {stmt.var for stmt in statements(body) if isinstance(stmt, (Let, Allocate, For))}


def outer_assignments(body: Body) -> list[Assign]:
    """The assignments in `body` to variables bound outside it."""
    inner = variables_bound(body)
    return [stmt for stmt in statements(body) if isinstance(stmt, Assign) and stmt.var not in inner]


def contribution(stmt: Assign) -> tuple[str, Expr] | None:
    """The operation and the operand, if `stmt` accumulates into its variable."""
    value = stmt.value
    if isinstance(value, Op) and value.name in ASSOCIATIVE:
        for own, other in value.args, value.args[::-1]:
            if own is stmt.var and not any(part is own for part in walk([other])):
                return value.name, other
    return None
