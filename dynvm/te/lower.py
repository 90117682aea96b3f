"""Lowers a tensor expression under a schedule to the loop IR.

Every load, check and inner loop is placed at the outermost level where its operands are known, but never outside a
`Choose` that guards it. No loop of the schedule runs unless there is an element to compute, so nothing that is
hoisted reads from an empty tensor.
"""

from __future__ import annotations

import functools
import operator

import attrs

from dynvm.hybrid.tensors import Tensor
from dynvm.ir import exprs, loops
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Choose, Const, Expr, Load, Op, Var, as_expr, cast, var_of
from dynvm.te.compute import Reduce, Sweep
from dynvm.te.schedule import Schedule

_SLOW = {"div", "floordiv", "mod", "rem", *exprs.FLOAT_FUNCTIONS}
_TYPICAL_LENGTH = 16


def lower(tensor: Tensor, output: Tensor, schedule: Schedule) -> loops.Body:
    """Statements that fill `output` with `tensor`."""
    if 0 in tensor.shape:
        return ()
    value = tensor[schedule.index]
    placer = _Placer()
    for axis in schedule.axes:
        placer.levels.append(_Level(var_of(axis.var)))
    store = output.store(schedule.index, placer.place(value))
    placer.levels[-1].body.append(store)
    work = _cost(value, schedule)
    for axis in reversed(schedule.axes):
        body, extent = tuple(placer.levels.pop().body), cast(axis.extent, int64)
        estimate = work // 8 + 1 if axis.kind == "parallel" else None
        placer.levels[-1].body.append(loops.For(var_of(axis.var), extent, body, axis.kind, estimate))
        varies = any(part is var_of(outer.var) for outer in schedule.axes for part in exprs.walk([extent]))
        work = work * (axis.var.hi + 1 if varies else extent)
    (top,) = placer.levels
    has_elements = functools.reduce(operator.and_, (as_expr(size) > 0 for size in tensor.shape), as_expr(True))
    return (loops.If(has_elements, tuple(top.body)),)


def own_sweeps(value: Expr, schedule: Schedule) -> list[Sweep]:
    """The loops in `value` that run anew for each element, since they depend on the schedule's innermost one."""
    placer, innermost = _Placer(), {var_of(axis.var) for axis in schedule.axes[-1:]}
    return [node for node in exprs.walk([value]) if isinstance(node, Sweep) and innermost & placer.free(node)]


def _cost(value: Expr, schedule: Schedule) -> Expr:
    """About how many scalar operations one element takes."""
    nodes = exprs.walk([value], lambda node: node.size is None)
    total = as_expr(2 + sum(8 if isinstance(node, Op) and node.name in _SLOW else bool(node.args) for node in nodes))
    counters = {var_of(axis.var) for axis in schedule.axes}
    counters |= {node.var for node in exprs.walk([value]) if isinstance(node, Sweep)}
    for sweep in own_sweeps(value, schedule):
        # The estimate is made outside the loops, where a length that varies with them is not known.
        varies = any(part in counters or isinstance(part, Load) for part in exprs.walk(sweep.args[:1]))
        total = total + (_TYPICAL_LENGTH if varies else sweep.args[0]) * 4 + 64
    return total


@attrs.define(eq=False)
class _Level:
    """The body of a loop over `var`, or of a branch, which nothing may be hoisted out of."""

    var: Var | None = None
    body: list[loops.Stmt] = attrs.Factory(list)
    placed: dict[Expr, Expr] = attrs.Factory(dict)


class _Placer:
    def __init__(self) -> None:
        self.levels = [_Level()]
        self._free: dict[Expr, frozenset[Expr]] = {}

    def free(self, expr: Expr) -> frozenset[Expr]:
        for node in exprs.walk([expr], lambda node: node not in self._free):
            below = frozenset([node] if isinstance(node, Var) else ()).union(*(self._free[arg] for arg in node.args))
            self._free[node] = below - {node.var} if isinstance(node, Sweep) else below
        return self._free[expr]

    def place(self, expr: Expr) -> Expr:
        """Emit what `expr` needs, and give a variable or constant that holds it."""
        if not expr.args:
            return expr
        for level in self.levels:
            if expr in level.placed:
                return level.placed[expr]
        needs = self.free(expr)
        depth = max(d for d, level in enumerate(self.levels) if level.var is None or level.var in needs)
        self.levels, inner = self.levels[: depth + 1], self.levels[depth + 1 :]
        level = self.levels[-1]
        if isinstance(expr, Sweep):
            result = self.sweep(expr)
        elif isinstance(expr, Choose):
            result = self.choose(expr)
        else:
            result = expr.with_args(tuple(map(self.place, expr.args)))
            if inner or not isinstance(expr, Op) or self._is_deep(result):
                level.body.append(loops.Let(Var("t", expr.dtype), result))
                result = level.body[-1].var  # type: ignore[attr-defined]
        level.placed[expr] = result
        self.levels += inner
        return result

    @staticmethod
    def _is_deep(expr: Expr) -> bool:
        return any(deeper.args for arg in expr.args for deeper in arg.args)

    def nested(self, var: Var | None, expr: Expr) -> tuple[list[loops.Stmt], Expr]:
        self.levels.append(_Level(var))
        value = self.place(expr)
        return self.levels.pop().body, value

    def sweep(self, expr: Sweep) -> Expr:
        extent = self.place(expr.args[0])
        body, value = self.nested(expr.var, expr.args[1])
        result = Var("total" if isinstance(expr, Reduce) else "row", expr.dtype, mutable=isinstance(expr, Reduce))
        emitted = self.levels[-1].body
        if isinstance(expr, Reduce):
            emitted.append(loops.Let(result, exprs.identity(expr.combine, expr.dtype)))
            body.append(loops.Assign(result, Op(expr.combine, expr.dtype, (result, value))))
        else:
            emitted.append(loops.Allocate(result, extent))
            body.append(loops.Store(result, expr.var, value))
        innermost = not any(isinstance(stmt, loops.For) for stmt in loops.statements(body))
        emitted.append(loops.For(expr.var, extent, tuple(body), "vectorize" if innermost else "serial"))
        return self.settle(result)

    def choose(self, expr: Choose) -> Expr:
        condition, result = self.place(expr.args[0]), Var("chosen", expr.dtype, mutable=True)
        paths = [self.nested(None, arg) for arg in expr.args[1:]]
        then, otherwise = ((*body, loops.Assign(result, value)) for body, value in paths)
        self.levels[-1].body += [loops.Let(result, Const(0, expr.dtype)), loops.If(condition, then, otherwise)]
        return self.settle(result)

    def settle(self, var: Var) -> Var:
        """An immutable copy, which a back end knows to be invariant in later loops."""
        if not var.mutable:
            return var
        settled = Var(var.name, var.dtype)
        self.levels[-1].body.append(loops.Let(settled, var))
        return settled
