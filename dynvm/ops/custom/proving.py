"""Removes the checks that cannot fail from a user's kernel.

A proof rests on the limits of the loops round a check, the conditions that lead to it, and the checks before it.
"""

from __future__ import annotations

import attrs

from dynvm.ir import loops
from dynvm.ir.exprs import Guard, Var
from dynvm.ops.custom.knowledge import Knowledge

_JUMPS = (loops.Break, loops.Continue, loops.Return)


def without_proved_checks(body: loops.Body, known: Knowledge) -> loops.Body:
    """`known` holds at the start of `body`, and is brought up to its end."""
    kept: list[loops.Stmt] = []
    for stmt in body:
        match stmt:
            case loops.Let(_, Guard(args=(condition, *_))):
                truth = known.truth(condition)
                if truth.failing is None:
                    continue
                known.assume(truth.holding)
            case loops.Let(var, value) | loops.Assign(var, value):
                known.assign(var, value)
            case loops.If():
                stmt = _branch(stmt, known)
            case loops.For(counter, extent, inner):
                iteration = known.iteration(counter, extent, _assigned(inner))
                stmt = attrs.evolve(stmt, body=without_proved_checks(inner, iteration))
                known.forget(_assigned(inner))
            case loops.Forever(inner):
                iteration = known.branch()
                iteration.forget(_assigned(inner))
                stmt = loops.Forever(without_proved_checks(inner, iteration))
                known.forget(_assigned(inner))
        kept.append(stmt)
    return tuple(kept)


def _branch(stmt: loops.If, known: Knowledge) -> loops.If:
    test = known.truth(stmt.condition)
    taken, other = known.branch(test.holding), known.branch(test.failing)
    then, otherwise = without_proved_checks(stmt.then, taken), without_proved_checks(stmt.otherwise, other)
    known.join(test, taken, other, _assigned((stmt,)))
    # After `if i == 0: continue`, the condition is known to be false.
    for path, margins in (then, test.failing), (otherwise, test.holding):
        if path and isinstance(path[-1], _JUMPS):
            known.assume(margins)
    return loops.If(stmt.condition, then, otherwise)


def _assigned(body: loops.Body) -> list[Var]:
    return list(dict.fromkeys(stmt.var for stmt in loops.outer_assignments(body)))
