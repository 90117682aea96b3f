"""Decides how a vectorized loop can run in lanes and still mean what the serial loop means."""

import attrs

from dynvm.ir import loops
from dynvm.ir.dtypes import bool_, int64
from dynvm.ir.exprs import ASSOCIATIVE, Call, Expr, Op, Var, walk


@attrs.frozen
class VectorPlan:
    """`body` runs in lanes, with one vector accumulator for each of `reductions`. `serial` then runs lane by lane."""

    body: loops.Body
    reductions: dict[Var, str]
    serial: loops.If | None


def plan_vector_loop(loop: loops.For) -> VectorPlan | None:
    """None if the loop has to stay serial."""
    if (reductions := _reductions(loop, loop.body)) is not None:
        return VectorPlan(loop.body, reductions, None)
    *head, last = loop.body
    if not isinstance(last, loops.If) or last.otherwise:
        return None
    lanes = (*head, loops.If(last.condition, ()))
    changed = {stmt.var for stmt in loops.outer_assignments(last.then)}
    if (reductions := _reductions(loop, lanes)) is None or not changed.isdisjoint(loops.variables_bound(head)):
        return None
    if changed.isdisjoint(loops.variables_read(lanes)) and reductions.keys().isdisjoint(
        loops.variables_read(last.then)
    ):
        return VectorPlan(tuple(head), reductions, last)
    return None


def contribution(stmt: loops.Assign) -> tuple[str, Expr] | None:
    """The operation and the operand, if `stmt` accumulates into its variable."""
    value = stmt.value
    if isinstance(value, Op) and value.name in ASSOCIATIVE:
        for own, other in value.args, value.args[::-1]:
            if own is stmt.var and not any(part is own for part in walk([other])):
                return value.name, other
    return None


def ballot(operation: str, operand: Expr, index: Var) -> Expr | None:
    """The condition, if this is `bits |= int(condition) << index`, which a mask gives at once."""
    if operation == "or" and isinstance(operand, Op) and operand.name == "shl" and operand.args[1] is index:
        flag = operand.args[0]
        if isinstance(flag, Op) and flag.name == "cast" and flag.dtype is int64 and flag.args[0].dtype is bool_:
            return flag.args[0]
    return None


def _reductions(loop: loops.For, body: loops.Body) -> dict[Var, str] | None:
    inner, varying = loops.variables_bound(body), {loop.var}
    reductions: dict[Var, str] = {}
    read: set[Expr] = set()
    for stmt in loops.statements(body):
        operands = stmt.operands
        if not isinstance(stmt, (loops.Let, loops.Assign, loops.Store, loops.If, loops.For, loops.Prefetch)):
            return None
        if isinstance(stmt, loops.Assign) and stmt.var not in inner:
            found = contribution(stmt)
            if found is None or reductions.setdefault(stmt.var, found[0]) != found[0]:
                return None
            operands = [found[1]]
        parts = set(walk(operands))
        read |= parts
        if not varying.isdisjoint(parts) and isinstance(stmt, loops.For):
            return None
        if isinstance(stmt, loops.Let) and (stmt.var.mutable or not varying.isdisjoint(parts)):
            varying.add(stmt.var)
    return reductions if read.isdisjoint(reductions) and not any(isinstance(part, Call) for part in read) else None
