"""Maps the loops of a kernel to blocks and threads.

An iteration of an outermost parallel loop gets a thread, or a whole block if it holds loops that threads can share.
"""

from __future__ import annotations

from typing import TypeGuard

import attrs

from dynvm.cpu.vector_plan import plan_vector_loop
from dynvm.errors import UnsupportedError, located
from dynvm.hybrid.gpu import WARP
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import DType, bool_, int64, pointer_to
from dynvm.ir.exprs import Const, Expr, ExternCall, Guard, Load, Var, as_expr, is_atomic, size_of, var_of, walk
from dynvm.ir.loop_rewriting import rewritten
from dynvm.ir.sizes import MAX_DIM, Size, Symbol
from dynvm.ops.lowered.kernels import KernelCode
from dynvm.targets.gpu.mapping.failures import stopping_at_failure
from dynvm.targets.gpu.mapping.teams import Team
from dynvm.targets.gpu.sharing import strided

# These are estimates, and have not been tuned. A block of four warps suits both short and long inner loops.
_THREADS = 128
# Where each worker needs scratch of its own, or the number of iterations comes from data, the workers take turns. This
# many threads keep a device busy without a large workspace.
_MOST_WORKERS = 16384
# A team's threads share most of their scratch, so there can be four times as many of them.
_MOST_TEAMS = 4 * _MOST_WORKERS // _THREADS
# The bytes of scratch that a thread keeps in its local memory. More would spill, and goes to a workspace instead.
_MOST_LOCAL = 1024


def is_independent(stmt: loops.Stmt) -> TypeGuard[loops.For]:
    """Whether `stmt` is a loop whose iterations can go to different blocks."""
    return isinstance(stmt, loops.For) and _can_share(stmt) and not loops.outer_assignments(stmt.body)


def _can_share(loop: loops.For) -> bool:
    if loop.kind != "vectorize":
        return loop.kind != "serial"
    if (plan := plan_vector_loop(loop)) is None or plan.serial:
        return False
    # A final `if` runs in order, which shows unless each iteration stores to places of its own.
    last = next((stmt for stmt in reversed(loop.body) if not isinstance(stmt, loops.Let)), None)
    stores = [s for s in loops.statements([last] if isinstance(last, loops.If) else []) if isinstance(s, loops.Store)]
    inner = loops.variables_bound(loop.body)
    counter = loop.var.size

    def is_own(index: Expr) -> bool:
        if index.size is None or any(isinstance(node, Load) or node in inner for node in walk([index])):
            return False
        uses = [atom for monomial in sizes.terms_of(index.size) for atom in monomial if counter in atom.symbols]
        return uses == [counter]

    return all(is_own(store.index) for store in stores)


def _marked(body: loops.Body, share: bool) -> loops.Body:
    """`body` with only the outermost loops that a team can `share` left other than serial."""

    def mark(stmt: loops.Stmt) -> loops.Stmt:
        if isinstance(stmt, loops.For):
            shared = share and _can_share(stmt)
            kind: loops.LoopKind = "serial"
            if shared:
                kind = "thread" if stmt.kind == "thread" else "vectorize"
            return loops.For(stmt.var, stmt.extent, _marked(stmt.body, share and not shared), kind)
        if isinstance(stmt, loops.If):
            return loops.If(stmt.condition, _marked(stmt.then, share), _marked(stmt.otherwise, share))
        return loops.Forever(_marked(stmt.body, share)) if isinstance(stmt, loops.Forever) else stmt

    return tuple(map(mark, body))


def _shared_loops(body: loops.Body) -> list[loops.For]:
    return [stmt for stmt in loops.statements(body) if isinstance(stmt, loops.For) and stmt.kind != "serial"]


class Mapper:
    """Makes the launches of one kernel, and collects the memory that they need beside its buffers."""

    def __init__(self, code: KernelCode) -> None:
        self.code = code
        self.workspaces: dict[Var, Size] = {}
        self.locals: set[Var] = set()  # scratch that stays with its thread
        self.prepared: Var | None = None  # holds whether the latest serial launch has run

    def workspace(self, dtype: DType, count: Size) -> Var:
        self.workspaces[var := Var("kept", pointer_to(dtype))] = count
        return var

    def takes_over(self, stmt: loops.Stmt) -> bool:
        """Whether `stmt`, which runs once, allocates. Its scratch then lasts through all the launches."""
        if isinstance(stmt, loops.Allocate):
            self.workspaces[stmt.var] = self.room(stmt)
        return isinstance(stmt, loops.Allocate)

    def size(self, value: Expr) -> Size | None:
        """`value`, if the host knows it before the launch."""
        size = size_of(value)
        if size is None or not sizes.symbols_of([size]) <= set(self.code.symbols):
            return None
        return sizes.maximum(size, 0)

    def room(self, stmt: loops.Allocate) -> Size:
        """A bound on the count of `stmt` that the host knows."""
        count = size_of(stmt.count)
        while count is not None and (inner := sizes.symbols_of([count]) - set(self.code.symbols)):
            counter = max(inner, key=sizes.order)
            ends = (sizes.substitute(count, {counter: end}) for end in (counter.upper, counter.lo))
            bounded = counter.upper != MAX_DIM
            count = next((end for end in ends if bounded and _never_more(count, end, counter)), None)
        if count is None:
            problem = "on a GPU, the size of scratch cannot depend on data"
            hint = "allocate the most that can be needed, in terms of the sizes of the tensors"
            raise UnsupportedError(located(f"{problem}\n  hint: {hint}", self.code.places.get(stmt.var, "")))
        return sizes.maximum(count, 0)

    # Launches

    def one_block(self, body: loops.Body, is_last: bool) -> loops.For:
        """The launch for serial code: a team if it holds loops that threads can share, or else one thread."""
        body = _marked(body, share=True)
        block = Symbol("block", upper=0)
        if _shared_loops(body):
            thread, work = self.team(body, block, 1)
        else:
            thread = Symbol("thread", upper=WARP - 1)
            work = (loops.If(as_expr(thread) == 0, stopping_at_failure(self.placed(body, 0, 1, local=True))),)
        gated = self.gated(work)
        if is_last:
            return _launch(block, 1, thread, (gated,))
        self.prepared = self.workspace(bool_, 1)
        note = loops.If(as_expr(thread) == 0, (loops.Store(self.prepared, as_expr(0), gated.condition),))
        return _launch(block, 1, thread, (note, gated))

    def gated(self, body: loops.Body) -> loops.If:
        """`body`, unless an earlier launch has failed, after which its inputs may be anything.

        A launch cannot tell its own failure in an earlier turn of a model's loop from one in this turn. So it also asks
        whether the serial code before it has run, on whose checks and variables it relies.
        """
        passed = ExternCall("all_passed", bool_, ())
        return loops.If(passed if self.prepared is None else passed & Load(self.prepared, 0), body)

    def grid(self, prelude: loops.Body, when: Expr | None, loop: loops.For) -> loops.For:
        """The launch for a loop of independent iterations, each of which goes to a *worker*: a thread or a team."""
        loop = self.collapsed(loop)
        body = _marked(loop.body, share=loop.kind != "vectorize")
        block = Symbol("block")
        count = self.size(loop.extent)
        in_teams = loop.kind == "block" or bool(_shared_loops(body))
        most = _MOST_TEAMS if in_teams else _MOST_WORKERS
        needs_room = any(isinstance(stmt, loops.Allocate) and not stmt.shared for stmt in loops.statements(body))
        workers: Size = most
        if count is not None:
            workers = sizes.minimum(count, most) if needs_room else count
        worker: Size
        if in_teams:
            blocks = workers
            worker = block
            thread, body = self.team(body, block, workers)
        else:
            blocks = sizes.ceildiv(workers, _THREADS)
            thread = Symbol("thread", upper=_THREADS - 1)
            worker = block * _THREADS + thread
            body = stopping_at_failure(self.placed(body, worker, workers, local=True))
        if workers == count:
            body = (loops.Let(loop.var, as_expr(worker)), *body)
        else:
            body = (strided(loop.var, loop.extent, as_expr(worker), as_expr(workers), body),)
        runs = as_expr(worker) < workers
        work = (*prelude, loops.If(runs if when is None else runs & when, body))
        return _launch(block, blocks, thread, (self.gated(work),))

    def collapsed(self, loop: loops.For) -> loops.For:
        """One loop for a nest of independent ones, so that neighbouring threads get neighbouring elements."""
        written = {stmt.pointer for stmt in loops.statements(loop.body) if isinstance(stmt, loops.Store)}
        written |= {call.args[0] for call in loops.calls(loop.body) if is_atomic(call)}

        def can_repeat(stmt: loops.Stmt) -> bool:
            if not isinstance(stmt, loops.Let) or stmt.var.mutable:
                return False
            return not any(isinstance(node, (ExternCall, Guard)) or node in written for node in walk([stmt.value]))

        while loop.kind == "parallel" and loop.body:
            *lets, inner = loop.body
            if not (is_independent(inner) and all(map(can_repeat, lets))):
                break
            rows, width = self.size(loop.extent), self.size(inner.extent)
            if rows is None or width is None:
                break
            flat = Symbol("flat", upper=sizes.MAX_VALUE)
            counters = loops.Let(loop.var, as_expr(flat // width)), loops.Let(inner.var, as_expr(flat % width))
            loop = loops.For(var_of(flat), as_expr(rows * width), (*counters, *lets, *inner.body), inner.kind)
        return loop

    def placed(self, body: loops.Body, worker: Size, workers: Size, local: bool) -> loops.Body:
        """`body` with its scratch moved to a part of a workspace for this worker, unless it is small and `local`."""
        starts: dict[Expr, Expr] = {}
        zeroed: set[Var] = set()
        atomic = {call.args[0] for call in loops.calls(body) if is_atomic(call)}  # no GPU does those in local memory
        for stmt in loops.statements(body):
            if isinstance(stmt, loops.Allocate) and not stmt.shared and stmt.var not in self.locals:
                count = _fixed_or_most(stmt.count)
                if local and stmt.var not in atomic and count * stmt.var.dtype.target.itemsize <= _MOST_LOCAL:
                    self.locals.add(stmt.var)
                    if not stmt.var.dtype.target.is_float:
                        zeroed.add(stmt.var)
                else:
                    self.workspaces[stmt.var] = workers * (room := self.room(stmt))
                    starts[stmt.var] = as_expr(worker * room)

        def expression(node: Expr) -> Expr:
            if (isinstance(node, Load) or is_atomic(node)) and node.args[0] in starts:
                return node.with_args((node.args[0], starts[node.args[0]] + node.args[1], *node.args[2:]))
            return node

        def statement(stmt: loops.Stmt) -> list[loops.Stmt]:
            if isinstance(stmt, loops.Store) and stmt.pointer in starts:
                return [attrs.evolve(stmt, index=starts[stmt.pointer] + stmt.index)]
            if isinstance(stmt, loops.Allocate) and stmt.var in zeroed:
                # An optimiser may give an unwritten element one value in an index's check, and another in its use.
                at = Var("at", int64)
                return [stmt, loops.For(at, stmt.count, (loops.Store(stmt.var, at, Const(0, stmt.var.dtype.target)),))]
            return [] if isinstance(stmt, loops.Allocate) and stmt.var in starts else [stmt]

        return rewritten(body, expression=expression, statement=statement)

    def team(self, body: loops.Body, block: Symbol, blocks: Size) -> tuple[Symbol, loops.Body]:
        """The index of the thread, and what each thread of a team runs."""
        lengths = [(_fixed_or_most(loop.extent), loop.kind) for loop in _shared_loops(body)]
        # One warp serves for loops that it covers in two turns. A loop that is bound to threads decides for itself.
        usual = WARP if all(length <= 2 * WARP for length, _ in lengths) else _THREADS
        threads = next((sizes.ceildiv(length, WARP) * WARP for length, kind in lengths if kind == "thread"), usual)
        thread = Symbol("thread", upper=threads - 1)

        def own_scratch(stmt: loops.Stmt) -> list[loops.Stmt]:
            if isinstance(stmt, loops.For) and stmt.kind != "serial":
                inner = self.placed(stmt.body, block * threads + thread, blocks * threads, local=True)
                return [attrs.evolve(stmt, body=inner)]
            return [stmt]

        body = self.placed(rewritten(body, statement=own_scratch), block, blocks, local=False)
        return thread, Team(thread, threads, body).run(stopping_at_failure(body))


def _fixed_or_most(count: Expr) -> int:
    return int(count.value) if isinstance(count, Const) else MAX_DIM


def _never_more(count: Size, end: Size, counter: Symbol) -> bool:
    """Whether `count`, which depends on a loop's counter, is largest at the `end` of that loop."""
    if sizes.provably_le(count, end):
        return True
    rising = [(m, c) for m, c in sizes.terms_of(count).items() if counter in sizes.symbols_of(m)]
    plain = all(c > 0 and all(isinstance(atom, Symbol) and atom.lo >= 0 for atom in m) for m, c in rising)
    return plain and end == sizes.substitute(count, {counter: counter.upper})


def _launch(block: Symbol, blocks: Size, thread: Symbol, body: loops.Body) -> loops.For:
    team = loops.For(var_of(thread), as_expr(thread.hi + 1), body, "thread")
    return loops.For(var_of(block), as_expr(blocks), (team,), "block")
