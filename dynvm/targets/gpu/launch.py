"""Puts lowered loops on a GPU, as the one loop over blocks and the one over threads that its kernels have.

Each loop that is bound to blocks is a digit of the block's number, and likewise for threads. A loop that is bound to
threads but is no such digit is dealt out to them in turns. What lies outside those loops every thread computes alike,
except that they share its vectorized reductions, and only one of them stores.
"""

import attrs

from dynvm.hybrid.gpu import WARP
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Const, Expr, Var, as_expr, size_of, var_of
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Size, Symbol
from dynvm.targets.gpu.sharing import accumulators, joined, strided
from dynvm.te.nest import Nest

# Blocks of one warp would start too slowly to keep the device busy, so this many go together. It is an estimate.
_PACKED_WARPS = 4


def launch(body: loops.Body, nest: Nest, threads: int | None = None) -> loops.Body:
    """The kernel for `body`, whose outermost job has `nest`. Without `threads`, a block has as many as that binds."""
    block_axes = nest.of_kind("block")
    thread_axes = nest.of_kind("thread") if threads is None else []
    blocks = sizes.product(axis.extent for axis in block_axes) if body else 0
    _, most_threads = sizes.bounds(sizes.product(axis.extent for axis in thread_axes))
    count = threads or max(most_threads, 1)
    block = Symbol("block", upper=blocks - 1)
    thread = Symbol("thread", upper=count - 1)

    digits: dict[Expr, tuple[Size, Size]] = {}
    for number, axes in (block, block_axes), (thread, thread_axes):
        extents = [axis.extent for axis in axes]
        places = [number] if len(axes) == 1 else unravel(number, extents)
        for axis, place in zip(axes, places):
            digits[var_of(axis.var)] = place, axis.extent
    private = {stmt.var for stmt in loops.statements(body) if isinstance(stmt, loops.Allocate) and not stmt.shared}
    work = _Team(thread, count, digits, private).share(body, alike=True)

    has_shared_memory = any(isinstance(stmt, loops.Allocate) and stmt.shared for stmt in loops.statements(work))
    if threads == WARP and not has_shared_memory:
        return _packed_grid(block, blocks, thread, work)
    return _grid(block, blocks, thread, count, work)


def _grid(block: Symbol, blocks: Size, thread: Symbol, threads: int, work: loops.Body) -> loops.Body:
    each_thread = loops.For(var_of(thread), as_expr(threads), work, "thread")
    return (loops.For(var_of(block), as_expr(blocks), (each_thread,), "block"),)


def _packed_grid(warp: Symbol, warps: Size, lane: Symbol, work: loops.Body) -> loops.Body:
    """A grid in which each warp does the `work` that was meant for a block."""
    threads = _PACKED_WARPS * WARP
    block = Symbol("block")
    thread = Symbol("thread", upper=threads - 1)
    own_warp = as_expr(block * _PACKED_WARPS + thread // WARP)
    definitions = loops.Let(var_of(warp), own_warp), loops.Let(var_of(lane), as_expr(thread % WARP))
    guarded = loops.If(own_warp < as_expr(warps), (*definitions, *work))
    return _grid(block, sizes.ceildiv(warps, _PACKED_WARPS), thread, threads, (guarded,))


@attrs.frozen
class _Team:
    thread: Symbol
    count: int
    digits: dict[Expr, tuple[Size, Size]]  # the value of each bound loop, and the most iterations that it has
    private: set[Var]  # the scratch of which each thread has its own

    def share(self, body: loops.Body, alike: bool) -> loops.Body:
        """`body` for one thread. `alike` is whether all the threads run it, with the same values."""
        shared: list[loops.Stmt] = []
        for stmt in body:
            match stmt:
                case loops.For(var, extent, inner, kind) if var in self.digits:
                    digit, most = self.digits[var]
                    own = (loops.Let(var, as_expr(digit)), *self.share(inner, alike and kind == "block"))
                    is_full = size_of(extent) == most
                    # Only the last statement can bind the variable here: a reduction goes over its tile thrice.
                    inline = is_full and stmt is body[-1]
                    shared += own if inline else [loops.If(as_expr(True) if is_full else as_expr(digit) < extent, own)]
                    shared += self.combined(inner) if kind == "thread" else []
                case loops.For(var, extent, inner, kind) if kind == "thread" or (alike and self.is_reduction(stmt)):
                    turns = strided(var, extent, self.thread, self.count, self.share(inner, alike=False))
                    shared += [turns, *self.combined(inner)]
                case loops.For():
                    shared.append(attrs.evolve(stmt, body=self.share(stmt.body, alike)))
                case loops.If(condition, then, otherwise):
                    shared.append(loops.If(condition, self.share(then, alike), self.share(otherwise, alike)))
                case loops.Store() if alike and self.count > 1 and stmt.pointer not in self.private:
                    shared.append(loops.If(as_expr(self.thread) == Const(0, int64), (stmt,)))
                case _:
                    shared.append(stmt)
        return tuple(shared)

    def is_reduction(self, loop: loops.For) -> bool:
        return loop.kind == "vectorize" and self.count % WARP == 0 and bool(loops.outer_assignments(loop.body))

    def combined(self, body: loops.Body) -> list[loops.Stmt]:
        """Statements that fold the threads' partial results from `body`, which all began as the identity."""
        return joined(accumulators(body), self.thread, self.count)
