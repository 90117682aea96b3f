"""Turns expressions into statements.

Every load, check and inner loop is placed at the outermost level where its operands are known, but never outside a
branch that guards it. A checked read that a loop repeats is made only if that loop runs.
"""

from __future__ import annotations

import attrs

from dynvm.ir import exprs, loops, sizes
from dynvm.ir.exprs import Choose, Const, Expr, Guard, Load, Op, Var, size_of
from dynvm.te.compute import Reduce, RowTable, Sweep


@attrs.define(eq=False)
class Level:
    """The statements that follow the binding of `var`, or those of a branch, which nothing may be hoisted out of."""

    var: Var | None = None
    body: list[loops.Stmt] = attrs.Factory(list)
    placed: dict[Expr, Expr] = attrs.Factory(dict)


class Placer:
    def __init__(self, whole: bool = False) -> None:
        self.levels = [Level()]
        self.whole = whole  # If so, whatever holds no loop is left in one piece, for people to read.
        self._free: dict[Expr, frozenset[Expr]] = {}

    def free(self, expr: Expr) -> frozenset[Expr]:
        """The free variables of `expr`."""
        for node in exprs.walk([expr], lambda node: node not in self._free):
            below = frozenset([node] if isinstance(node, Var) else ()).union(*(self._free[arg] for arg in node.args))
            self._free[node] = below - {node.var} if isinstance(node, Sweep) else below
        return self._free[expr]

    def place(self, expr: Expr) -> Expr:
        """Emit what `expr` needs, and give a variable or constant that holds it."""
        if not expr.args or (self.whole and not any(isinstance(node, Sweep) for node in exprs.walk([expr]))):
            return expr
        for level in self.levels:
            if expr in level.placed:
                return level.placed[expr]
        needs = self.free(expr)
        depth = max(d for d, level in enumerate(self.levels) if level.var is None or level.var in needs)
        inner = self.levels[depth + 1 :]  # The levels that it is hoisted out of are set aside meanwhile.
        self.levels = self.levels[: depth + 1]
        level = self.levels[-1]
        if isinstance(expr, Sweep):
            result = self.sweep(expr)
        elif isinstance(expr, Choose):
            result = self.choose(expr)
        else:
            result = expr.with_args(tuple(map(self.place, expr.args)))
            if inner or not isinstance(expr, Op) or (self._is_deep(result) and not self.whole):
                temporary = Var("t", expr.dtype)
                level.body.append(loops.Let(temporary, result))
                result = temporary
        level.placed[expr] = result
        self.levels += inner
        return result

    @staticmethod
    def _is_deep(expr: Expr) -> bool:
        return any(deeper.args for arg in expr.args for deeper in arg.args)

    def nested(self, var: Var | None, expr: Expr) -> tuple[list[loops.Stmt], Expr]:
        self.levels.append(Level(var))
        value = self.place(expr)
        return self.levels.pop().body, value

    def sweep(self, expr: Sweep) -> Expr:
        extent = self.place(expr.args[0])
        needs_test = self._repeats_checked_read(expr)
        if needs_test:
            self.levels.append(Level())
        row = expr.args[1]
        if isinstance(row, RowTable):
            self.levels.append(Level(expr.var))
            along_row, value = self.nested(row.var, row.args[1])
            body = self.levels.pop().body
        else:
            body, value = self.nested(expr.var, expr.args[1])
        hoisted = self.levels.pop().body if needs_test else []
        result = Var("total" if isinstance(expr, Reduce) else "row", expr.dtype, mutable=isinstance(expr, Reduce))
        emitted = self.levels[-1].body
        if isinstance(expr, Reduce):
            emitted.append(loops.Let(result, exprs.identity(expr.combine, expr.dtype)))
            body.append(loops.Assign(result, Op(expr.combine, expr.dtype, (result, value))))
        elif isinstance(row, RowTable):
            width = row.args[0]
            emitted.append(loops.Allocate(result, extent * width))
            along_row.append(loops.Store(result, expr.var * width + row.var, value))
            body.append(loops.For(row.var, width, tuple(along_row), "vectorize"))
        else:
            emitted.append(loops.Allocate(result, extent))
            body.append(loops.Store(result, expr.var, value))
        innermost = not any(isinstance(stmt, loops.For) for stmt in loops.statements(body))
        in_vectors = innermost or isinstance(expr, RowTable)
        loop = loops.For(expr.var, extent, tuple(body), "vectorize" if in_vectors else "serial")
        emitted.append(loops.If(extent > 0, (*hoisted, loop)) if needs_test else loop)
        return self.settle(result)

    def _repeats_checked_read(self, sweep: Sweep) -> bool:
        """Whether a loop that may be empty reads one place in every iteration, at an index that is checked.

        A gather does so if all its indices are equal. Hoisted, the check could fail although nothing is gathered.
        """
        extent, term = sweep.args
        length = size_of(extent)
        if length is not None and sizes.provably_le(1, length):
            return False

        def is_other_work(node: Expr) -> bool:
            """An inner loop of the same length, such as the mean inside a variance, is empty when this one is."""
            return not (isinstance(node, Sweep) and node.args[0] is extent)

        for node in exprs.walk([term], is_other_work):
            if isinstance(node, Load) and sweep.var not in self.free(node):
                if any(isinstance(part, Guard) for part in exprs.walk(node.args[1:], is_other_work)):
                    return True
        return False

    def choose(self, expr: Choose) -> Expr:
        condition = self.place(expr.args[0])
        result = Var("chosen", expr.dtype, mutable=True)
        paths = [self.nested(None, arg) for arg in expr.args[1:]]
        then, otherwise = ((*body, loops.Assign(result, value)) for body, value in paths)
        self.levels[-1].body += [loops.Let(result, Const(0, expr.dtype)), loops.If(condition, then, otherwise)]
        return self.settle(result)

    def settle(self, var: Var) -> Var:
        """An immutable copy, which a back end knows to be invariant in later loops."""
        if not var.mutable:
            return var
        settled = Var(var.name, var.dtype)
        self.levels[-1].body.append(loops.Let(settled, var))
        return settled
