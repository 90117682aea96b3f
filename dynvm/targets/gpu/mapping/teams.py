"""What each thread runs of an iteration that has a whole block, its *team*.

The team shares the loops that are not serial. All its threads run the rest alike, and one of them stores.
"""

from __future__ import annotations

from collections import Counter

import attrs

from dynvm.ir import exprs, loops
from dynvm.ir.dtypes import pointer_to
from dynvm.ir.exprs import Load, Var, as_expr, walk
from dynvm.ir.sizes import Symbol
from dynvm.targets.gpu.sharing import accumulators, joined, strided


class Team:
    def __init__(self, thread: Symbol, threads: int, body: loops.Body) -> None:
        self.thread = thread
        self.threads = threads
        self.is_first = as_expr(thread) == 0
        # A store needs barriers round it only if its pointer is used elsewhere too, or is read by the store itself.
        self.uses = Counter(node for stmt in loops.statements(body) for node in walk(stmt.operands))
        stores = (stmt for stmt in loops.statements(body) if isinstance(stmt, loops.Store))
        self.uses.update(stmt.pointer for stmt in stores if stmt.pointer in set(walk([stmt.index, stmt.value])))

    def run(self, body: loops.Body) -> loops.Body:
        return tuple(new for stmt in body for new in self.statement(stmt))

    def statement(self, stmt: loops.Stmt) -> list[loops.Stmt]:
        match stmt:
            case loops.For(kind="serial") | loops.Forever():
                return [attrs.evolve(stmt, body=self.run(stmt.bodies[0]))]
            case loops.For():
                return self.share(stmt)
            case loops.If(condition, then, otherwise):
                return [loops.If(condition, self.run(then), self.run(otherwise))]
            case loops.Store(pointer):
                once = loops.If(self.is_first, (stmt,))
                return [loops.barrier(), once, loops.barrier()] if self.uses[pointer] > 1 else [once]
            case loops.Let(var, value) if loops.calls([stmt]):
                # One thread does an atomic operation, and all need its result.
                cell = Var("cell", pointer_to(var.dtype))
                once = loops.If(self.is_first, (loops.Store(cell, as_expr(0), value),))
                return [
                    loops.Allocate(cell, as_expr(1), True),
                    loops.barrier(),
                    once,
                    loops.barrier(),
                    loops.Let(var, Load(cell, 0)),
                ]
        return [stmt]

    def share(self, loop: loops.For) -> list[loops.Stmt]:
        thread = as_expr(self.thread)
        partials = accumulators(loop.body)
        before = [
            loops.Assign(var, exprs.select(self.is_first, var, exprs.identity(combine, var.dtype)))
            for var, combine in partials.items()
            if combine in ("add", "mul", "xor")  # the other operations can take the first value many times
        ]
        after = joined(partials, self.thread, self.threads)
        shared: loops.Stmt = strided(loop.var, loop.extent, thread, self.threads, loop.body)
        if loop.kind == "thread":
            shared = loops.If(thread < loop.extent, (loops.Let(loop.var, thread), *loop.body))
        writes = loops.calls(loop.body) or any(isinstance(stmt, loops.Store) for stmt in loops.statements(loop.body))
        return [*before, loops.barrier(), shared, loops.barrier(), *after] if writes else [*before, shared, *after]
