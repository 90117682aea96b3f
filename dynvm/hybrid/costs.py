"""Estimates the time that a loop takes, from which the VM decides whether it is worth several threads."""

from dynvm.ir import exprs, loops
from dynvm.ir.exprs import Expr, Load, Var, as_expr

_TYPICAL_TRIPS = 64  # of a loop whose length is not known beforehand


def cycles(body: loops.Body, inner: set[Var]) -> Expr:
    """About how long `body` takes, in terms of what is known before the variables `inner` are."""
    total = as_expr(1 + sum(bool(node.args) for stmt in body for node in exprs.walk(stmt.operands)) // 2)
    for stmt in body:
        trips: Expr | int = 1 if isinstance(stmt, loops.If) else _TYPICAL_TRIPS
        if isinstance(stmt, loops.For):
            if not any(node in inner or isinstance(node, Load) for node in exprs.walk([stmt.extent])):
                trips = exprs.op("max", stmt.extent, 0)
            trips = trips // 4 if stmt.kind == "vectorize" else trips
        total = sum((trips * cycles(each, inner) for each in stmt.bodies), total)
    return total
