"""The statements by which threads share a loop that is already lowered, and join their results."""

from collections.abc import Callable

from dynvm.hybrid.gpu import WARP, shuffle
from dynvm.hybrid.intrinsics import cast, const_range
from dynvm.hybrid.lowering import Lowering
from dynvm.hybrid.script import script
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Expr, Var
from dynvm.ir.sizes import Size, Symbol
from dynvm.targets.gpu.collectives import block_reduce


def strided(var: Var, extent: Expr, first: Expr | Symbol, stride: Expr | int, body: loops.Body) -> loops.For:
    """`body` for `var` in `range(first, extent, stride)`."""
    size = exprs.size_of(extent)
    last = sizes.MAX_DIM
    if size is not None and isinstance(stride, int):
        last = (sizes.bounds(size)[1] - 1) // stride  # which can show that a sum is too short to need blocks
    turn = exprs.var_of(Symbol("turn", upper=last))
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
    """Statements that leave in each variable the fold of what a team has in it: a whole block, or a few lanes."""
    lowering = Lowering()
    for var, combine in partials.items():

        def settle(total: Expr, var: Var = var) -> None:
            lowering.body.append(loops.Assign(var, total))

        lowering.call(_reduce_into, settle, combine, var, thread, threads)
    return [stmt for stmt in lowering.body if not isinstance(stmt, loops.Return)]


@script
def _reduce_into(settle: Callable[[Expr], None], combine: str, partial: Expr, thread: Size, threads: int) -> None:
    reduce = block_reduce if threads > WARP else _lanes_reduce
    settle(reduce(combine, partial, thread, threads))


@script
def _lanes_reduce(combine: str, value: Expr, thread: Size, lanes: int) -> Expr:
    """Fold the values in each group of so many lanes, which is a power of two. Every lane gets its group's result."""
    lane = cast(thread, int64) & (WARP - 1)
    for bit in const_range(lanes.bit_length() - 1):
        value = exprs.op(combine, value, shuffle(value, lane ^ (1 << bit)))
    may_disagree = value.dtype.is_float and combine in ("min", "max") and lanes > 1  # on the sign of zero
    return shuffle(value, lane & -lanes) if may_disagree else value
