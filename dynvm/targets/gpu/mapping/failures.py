"""A thread cannot stop when a check fails. It goes on as *dead* instead, touching no memory and leaving its loops."""

from __future__ import annotations

import attrs

from dynvm.ir import loops
from dynvm.ir.dtypes import bool_
from dynvm.ir.exprs import Choose, Const, Expr, Guard, Load, Var, as_expr, is_atomic
from dynvm.ir.loop_rewriting import rewritten
from dynvm.ops.lowered.kernels import is_check


def stopping_at_failure(body: loops.Body) -> loops.Body:
    """`body`, doing nothing more once a check has failed."""
    if not any(map(is_check, loops.statements(body))):
        return body
    alive = Var("alive", bool_, mutable=True)
    leave = loops.If(~alive, (loops.Break(),))

    def expression(node: Expr) -> Expr:
        return Choose(alive, node, Const(0, node.dtype)) if isinstance(node, Load) or is_atomic(node) else node

    def statement(stmt: loops.Stmt) -> list[loops.Stmt]:
        match stmt:
            case loops.Let(var, Guard(args=(condition, *rest)) as guard):
                holds = Var("holds", bool_)
                reported = loops.Let(var, guard.with_args((holds | ~alive, *rest)))
                return [loops.Let(holds, condition), reported, loops.Assign(alive, alive & holds)]
            case loops.Store():
                return [loops.If(alive, (stmt,))]
            case loops.For(kind="vectorize" | "serial") if all(map(is_atomic, loops.calls(stmt.body))):
                return [attrs.evolve(stmt, body=(leave, *stmt.body))]
            case loops.Forever(inner):
                return [loops.Forever((leave, *inner))]
        return [stmt]

    return (loops.Let(alive, as_expr(True)), *rewritten(body, expression=expression, statement=statement))
