"""Unroll and jam: the iterations of a short loop run side by side, in one copy of the loops inside it.

What they have in common, such as an index that is loaded and checked, is then done once. Their sums are separate chains
of additions, and their loads wait for memory together.
"""

from collections.abc import Collection

import attrs

from dynvm.ir import loops
from dynvm.ir.exprs import Const, Expr, Var, as_expr, walk
from dynvm.ir.loop_rewriting import rewritten


def unroll_and_jam(body: loops.Body, counters: Collection[Var]) -> loops.Body:
    """The loops with these `counters` must have fixed extents, and iterations that are independent and never leave."""

    def rewrite(stmt: loops.Stmt) -> loops.Body:
        if not isinstance(stmt, loops.For) or not any(stmt.var is counter for counter in counters):
            return (stmt,)
        assert isinstance(stmt.extent, Const)
        return _jammed(stmt.body, [{stmt.var: as_expr(at)} for at in range(stmt.extent.value)])

    return rewritten(body, statement=rewrite)


def _jammed(body: loops.Body, copies: list[dict[Expr, Expr]]) -> loops.Body:
    """Each of `copies` has what one iteration uses in place of the variables on which the iterations differ."""
    result: list[loops.Stmt] = []
    for stmt in body:
        differs = any(node in copies[0] for node in walk(stmt.operands))
        if isinstance(stmt, loops.For) and not differs:
            result.append(attrs.evolve(stmt, body=_jammed(stmt.body, copies)))
        elif isinstance(stmt, loops.If) and not differs:
            result.append(loops.If(stmt.condition, _jammed(stmt.then, copies), _jammed(stmt.otherwise, copies)))
        elif isinstance(stmt, loops.Let) and not differs and not stmt.var.mutable:
            result.append(stmt)
        else:
            for own in copies:
                result += _copy(stmt, own)
    return tuple(result)


def _copy(stmt: loops.Stmt, own: dict[Expr, Expr]) -> loops.Body:
    own.update({var: Var(var.name, var.dtype, var.mutable) for var in loops.variables_bound([stmt])})
    return rewritten((stmt,), expression=lambda node: own.get(node, node))
