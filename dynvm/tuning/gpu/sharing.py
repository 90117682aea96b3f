"""The statements by which threads share a loop that is already lowered, and join their results."""

from typing import Any

from dynvm.hybrid.lowering import Lowering
from dynvm.hybrid.script import script
from dynvm.ir import loops
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Expr, Var
from dynvm.ir.sizes import Symbol
from dynvm.tuning.gpu.collectives import block_reduce


def strided(var: Var, extent: Expr, first: Any, stride: Any, body: loops.Body) -> loops.For:
    """`body` for `var` in `range(first, extent, stride)`."""
    turn = Var("turn", int64)
    turns = (extent - first + (stride - 1)) // stride
    return loops.For(turn, turns, (loops.Let(var, turn * stride + first), *body))


def accumulators(body: loops.Body) -> dict[Var, str]:
    """The outer variables that a loop's body accumulates into, each with its operation."""
    found = {}
    for stmt in loops.outer_assignments(body):
        contribution = loops.contribution(stmt)
        assert contribution
        found[stmt.var] = contribution[0]
    return found


def joined(partials: dict[Var, str], thread: Symbol, threads: int) -> list[loops.Stmt]:
    """Statements that leave in each variable the fold of what all the block's threads have in it."""
    lowering = Lowering()
    for var, combine in partials.items():

        def settle(total: Expr, var: Var = var) -> None:
            lowering.body.append(loops.Assign(var, total))

        lowering.call(_reduce_into, settle, combine, var, thread, threads)
    return [stmt for stmt in lowering.body if not isinstance(stmt, loops.Return)]


@script
def _reduce_into(settle: Any, combine: str, partial: Any, thread: Any, threads: int) -> None:
    settle(block_reduce(combine, partial, thread, threads))
