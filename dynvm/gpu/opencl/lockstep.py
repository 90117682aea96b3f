"""Rewrites a block's work so that it needs no warps, and so that a work-group of any size can do it.

The result is a body that the whole group runs in step. Its barriers stand only under conditions and in loops on which
all threads agree, and between them are "thread" loops, which hold no barrier, so one work-item can run several threads.

- A shuffle or ballot goes through shared memory, across a barrier.
- Where threads may disagree on a branch or loop that holds one, all go through it, and a flag for each tells whether
  it takes part. Such a loop goes on until a vote finds that none does.

Names keep their values from one thread loop to the next. Outside those loops, a name has its value in any one thread.
"""

from dynvm.hybrid.gpu import WARP
from dynvm.ir import loops
from dynvm.ir.dtypes import DType, bool_, int32, int64, pointer_to
from dynvm.ir.exprs import Expr, ExternCall, Guard, Load, Var, as_expr, cast, walk

_MEETINGS = ("barrier", "shuffle", "ballot")


def in_lockstep(body: loops.Body, thread: Var, threads: int) -> loops.Body:
    group = _Group(thread, threads)
    group.run(body, None, None)
    group.together()
    start: list[loops.Stmt] = [loops.Let(group.meetings, as_expr(0))] if group.cells or group.votes else []
    start += [loops.Allocate(cells, as_expr(2 * threads), True) for cells in group.cells.values()]
    if group.votes:
        cleared = (loops.Store(group.votes[0], as_expr(side), cast(0, int32)) for side in (0, 1))
        start += [loops.Allocate(group.votes[0], as_expr(2), True), *cleared, loops.barrier()]
    return (*start, *group.done)


def _meets(stmt: loops.Stmt) -> bool:
    operands = (operand for each in loops.statements([stmt]) for operand in each.operands)
    return any(isinstance(node, ExternCall) and node.callee in _MEETINGS for node in walk(operands))


def _escapes(stmt: loops.Stmt) -> bool:
    """Whether it may leave an iteration of the loop round it."""
    inner = (each for body in stmt.bodies for each in body) if isinstance(stmt, loops.If) else ()
    return isinstance(stmt, loops.Break | loops.Continue) or any(map(_escapes, inner))


class _Group:
    def __init__(self, thread: Var, threads: int) -> None:
        self.thread, self.threads = thread, threads
        self.varying: set[Expr] = {thread}
        # Meetings use the two halves of their memory in turn, so that one barrier is enough for each.
        self.meetings = Var("meetings", int64, mutable=True)
        self.cells: dict[DType, Var] = {}
        self.votes: list[Var] = []
        self.done: list[loops.Stmt] = []
        self.pending: list[loops.Stmt] = []  # for the next thread loop

    def body(self, body: loops.Body, active: Expr | None, exits: tuple[Var, Var] | None) -> loops.Body:
        """`active` tells the threads that take part, if not all do. `exits` are the flags of the loop round this."""
        self.settle()
        outer, self.done = self.done, []
        self.run(body, active, exits)
        self.settle()
        done, self.done = self.done, outer
        return tuple(done)

    def settle(self) -> None:
        """End the threads' own work with a barrier. PoCL mistakes their branches for the group's if the two meet."""
        self.together(*[loops.barrier()] * bool(self.pending))

    def each(self, active: Expr | None, *body: loops.Stmt) -> None:
        self.pending += body if active is None or not body else [loops.If(active, body)]

    def together(self, *body: loops.Stmt) -> None:
        if self.pending:
            self.done.append(loops.For(self.thread, as_expr(self.threads), tuple(self.pending), "thread"))
        self.pending = []
        self.done += body

    def is_uniform(self, value: Expr) -> bool:
        return not any(
            node in self.varying
            or isinstance(node, Load | Guard)
            or (isinstance(node, Var) and node.mutable)
            or (isinstance(node, ExternCall) and node.callee != "all_passed")
            for node in walk([value])
        )

    def noted(self, name: str, value: Expr, active: Expr | None) -> Var:
        """`value` as it is now, or 0 in a thread that takes no part."""
        var = Var(name, value.dtype, mutable=True)
        self.each(None, loops.Let(var, value if active is None else cast(0, value.dtype)))
        if active is not None:
            self.each(active, loops.Assign(var, value))
        return var

    def run(self, body: loops.Body, active: Expr | None, exits: tuple[Var, Var] | None) -> None:
        plain: list[loops.Stmt] = []
        for stmt in body:
            if isinstance(stmt, loops.Let) and (active is not None or not self.is_uniform(stmt.value)):
                self.varying.add(stmt.var)
            if _meets(stmt) or _escapes(stmt):
                self.each(active, *plain)
                self.statement(stmt, active, exits)
                plain = []
            else:
                plain.append(stmt)
        self.each(active, *plain)

    def statement(self, stmt: loops.Stmt, active: Expr | None, exits: tuple[Var, Var] | None) -> None:
        match stmt:
            case loops.Let(_, ExternCall(callee="barrier")):
                self.together(stmt)
            case loops.Let(var, ExternCall(callee="shuffle", args=(value, lane))):
                cells, first = self.posted(value, active)
                self.varying.add(var)
                self.each(active, loops.Let(var, Load(cells, first + (lane & WARP - 1))))
            case loops.Let(var, ExternCall(callee="ballot", args=(condition,))):
                (cells, first), lane = self.posted(condition, active), Var("lane", int64)
                vote = loops.Assign(var, var | cast(Load(cells, first + lane), int64) << lane)
                self.each(active, loops.Let(var, as_expr(0)), loops.For(lane, as_expr(WARP), (vote,)))
            case loops.If(condition, then, otherwise) if self.is_uniform(condition):
                taken = self.noted("taken", condition, None)
                self.together(loops.If(taken, self.body(then, active, exits), self.body(otherwise, active, exits)))
            case loops.If(condition, then, otherwise):
                taken = self.noted("taken", condition, active)
                for arm, flag in (then, taken), (otherwise, ~taken):
                    self.run(arm, flag if active is None else active & flag, exits)
            case loops.For(var, extent, body) if self.is_uniform(extent) and not any(map(_escapes, body)):
                count = self.noted("count", extent, None)
                self.together(loops.For(var, count, self.body(body, active, None)))
            case loops.For(var, extent, body):
                self.voted_loop(var, extent, body, active)
            case loops.Forever(body):
                self.voted_loop(Var("turn", int64), as_expr(int64.highest), body, active)
            case _:
                assert exits and isinstance(stmt, loops.Break | loops.Continue), "a meeting must be a statement"
                self.each(active, loops.Assign(exits[isinstance(stmt, loops.Continue)], as_expr(False)))

    def posted(self, value: Expr, active: Expr | None) -> tuple[Var, Expr]:
        """Share each thread's `value`. Gives the memory, and where the values of a thread's own warp begin."""
        cells = self.cells.setdefault(value.dtype, Var("lanes", pointer_to(value.dtype)))
        side = (self.meetings & 1) * self.threads
        self.together(loops.Assign(self.meetings, self.meetings + 1))
        self.each(active, loops.Store(cells, side + self.thread, value))
        self.together(loops.barrier())
        return cells, side + (self.thread & -WARP)

    def voted_loop(self, var: Var, extent: Expr, body: loops.Body, active: Expr | None) -> None:
        self.votes = self.votes or [Var("votes", pointer_to(int32))]
        count, looping = self.noted("count", extent, active), self.noted("looping", as_expr(True), None)
        going, side, stamp = Var("going", bool_, mutable=True), self.meetings & 1, cast(self.meetings, int32)
        ballot = (
            loops.Assign(looping, looping & (var < count)),
            loops.Let(going, looping),
            loops.If(looping, (loops.Store(self.votes[0], side, stamp),)),
        )
        vote = (
            loops.Assign(self.meetings, self.meetings + 1),
            loops.For(self.thread, as_expr(self.threads), ballot, "thread"),
            loops.barrier(),
            loops.If(Load(self.votes[0], side) != stamp, (loops.Break(),)),
        )
        inner = self.body(body, looping & going, (looping, going))
        self.together(loops.Let(var, as_expr(0)), loops.Forever((*vote, *inner, loops.Assign(var, var + 1))))
