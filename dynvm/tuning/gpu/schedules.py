"""The default GPU schedule for a fused tensor expression, which suits every size.

The parallel loop becomes the blocks, and each vectorized loop is shared out among a block's threads, so neighbouring
threads touch neighbouring elements. What lies outside those loops, every thread computes alike.
"""

from typing import Any

import attrs

from dynvm.cpu.vector_plan import contribution
from dynvm.hybrid.gpu import WARP
from dynvm.hybrid.lowering import Lowering
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import Tensor
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Const, Expr, Var, as_expr, var_of, walk
from dynvm.ir.sizes import Symbol
from dynvm.te.compute import Sweep
from dynvm.te.lower import lower, own_sweeps
from dynvm.te.schedule import Schedule
from dynvm.tuning.gpu.collectives import block_reduce
from dynvm.tuning.schedules import is_contiguous

_SHORT_ROW = 16  # up to this, each element's thread goes over the row by itself
_THREADS = 256
_EACH = 4  # elements for one thread, where they are cheap


def lower_for_gpu(tensor: Tensor, output: Tensor) -> loops.Body:
    schedule, threads = _schedule(tensor)
    body, block, thread = lower(tensor, output, schedule), Var("block", int64), Symbol("thread", upper=threads - 1)
    grid = next((s for s in loops.statements(body) if isinstance(s, loops.For) and s.kind == "parallel"), None)
    team = loops.For(var_of(thread), as_expr(threads), _share(body, block, thread, threads), "thread")
    return (loops.For(block, grid.extent if grid else as_expr(int(bool(body))), (team,), "block"),)


def _schedule(tensor: Tensor) -> tuple[Schedule, int]:
    """The schedule, and how many threads a block has."""
    schedule = Schedule.row_major(tensor.shape)
    value, last = tensor[schedule.index], len(schedule.axes) - 1
    sweeps, own = [node for node in walk([value]) if isinstance(node, Sweep)], own_sweeps(value, schedule)
    longest = max((getattr(sweep.args[0], "value", 512) for sweep in sweeps), default=0)
    threads = WARP if longest <= 2 * WARP else 128 if longest <= 1024 else _THREADS
    if last < 0:
        return schedule, threads
    if longest > _SHORT_ROW and any(map(is_contiguous, own)):  # a block for each element
        return schedule.fuse(0, last).parallel(0), threads
    if longest > _SHORT_ROW and len(own) < len(sweeps):  # a block for each row
        rows = schedule.fuse(0, last - 1).parallel(0) if last else schedule
        return rows.vectorize(len(rows.axes) - 1), threads
    threads = WARP if sizes.provably_le(tensor.size, WARP) else _THREADS
    return schedule.fuse(0, last).split(0, threads * (1 if sweeps else _EACH)).parallel(0).vectorize(1), threads


def _share(body: loops.Body, block: Var, thread: Symbol, threads: int) -> loops.Body:
    shared: list[loops.Stmt] = []
    for stmt in body:
        match stmt:
            case loops.For(var, _, inner, "parallel"):
                shared += [loops.Let(var, block), *_share(inner, block, thread, threads)]
            case loops.For(var, extent, inner, "vectorize"):
                turn = Var("turn", int64)
                turns = (extent - thread + (threads - 1)) // threads
                shared.append(loops.For(turn, turns, (loops.Let(var, turn * threads + thread), *inner)))
                for assignment in loops.outer_assignments(inner):
                    shared += _combined(assignment, thread, threads)
            case loops.For():
                shared.append(attrs.evolve(stmt, body=_share(stmt.body, block, thread, threads)))
            case loops.If(condition, then, otherwise):
                shared.append(
                    loops.If(condition, *(_share(path, block, thread, threads) for path in (then, otherwise)))
                )
            case loops.Store():
                shared.append(loops.If(as_expr(thread) == Const(0, int64), (stmt,)))
            case _:
                shared.append(stmt)
    return tuple(shared)


def _combined(assignment: loops.Assign, thread: Symbol, threads: int) -> list[loops.Stmt]:
    """Statements that fold the threads' partial results, which all began as the identity."""
    found, lowering = contribution(assignment), Lowering()
    assert found

    def settle(total: Expr) -> None:
        lowering.body.append(loops.Assign(assignment.var, total))

    lowering.call(_reduce_into, settle, found[0], assignment.var, thread, threads)
    return [stmt for stmt in lowering.body if not isinstance(stmt, loops.Return)]


@script
def _reduce_into(settle: Any, combine: str, partial: Any, thread: Any, threads: int) -> None:
    settle(block_reduce(combine, partial, thread, threads))
