"""Runs the user's code for a function, branch or loop body, once for each way that its `match` statements can go.

Where the code asks for a variant that is known only at run time, it is stopped, and run again in two branches that
know the answer. What it built before that stays outside them, as `replay` arranges.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from dynvm.errors import DynvmError, ModelError, ShapeError, located
from dynvm.frontend.python.checks import FailedCheckError
from dynvm.frontend.python.replay import ForkError, Run, current_run, new_run, once, unrepeated
from dynvm.frontend.python.state import Flat, flatten, unified
from dynvm.frontend.python.tracing import setting
from dynvm.ir.sizes import Size
from dynvm.ops.branching import join
from dynvm.ops.builder import Builder, current

_DEEPEST = 64  # forks within one another; more means that the code recurs, and Python's stack would soon overflow

# While a loop's body is built for a guess at its state, a branch may fail merely because the guess is too narrow.
doubts: contextvars.ContextVar[list[ShapeError] | None] = contextvars.ContextVar("doubts", default=None)


@contextlib.contextmanager
def blamed(place: str) -> Iterator[None]:
    """Put what goes wrong inside, now or at run time, down to `place`."""
    builder = current()
    before = builder.origin
    builder.origin = place
    try:
        yield
    except DynvmError as error:
        error.args = (located(str(error), place),)
        raise
    finally:
        builder.origin = before


def explore(code: Callable[[], object], inline: bool = False) -> Any:
    """What `code` gives. If `inline`, it adds to its caller's block, and is run again whenever that is."""
    fresh = new_run()
    return _explore(code, once(lambda: fresh) if inline else fresh)


def _explore(code: Callable[[], object], run: Run) -> object:
    if run.joined is None:
        run.position = 0
        try:
            with setting(current_run, run):
                return code()
        except ForkError as fork:
            condition, origin = fork.condition, fork.origin
        if run.depth == _DEEPEST:
            problem = f"records are matched over {_DEEPEST} deep\n  hint: a function that recurs needs @dv.function"
            raise ModelError(located(problem, origin))

        def again() -> object:
            return _explore(code, Run(list(run.built), depth=run.depth + 1))

        with blamed(origin), unrepeated():
            run.joined = branch(condition, again, again, "the cases").value
    return run.joined()


def excuse(error: ShapeError) -> None:
    """Raise `error`, unless it may be left to run time, for the inputs that reach it."""
    if not isinstance(error, FailedCheckError):
        if (pending := doubts.get()) is None:
            raise error
        pending.append(error)


def branch(condition: Size, then: Callable[[], object], otherwise: Callable[[], object], what: str) -> Flat:
    outer = current()
    sides: list[tuple[Builder, Flat]] = []
    failures: list[tuple[Size, ShapeError]] = []
    for holds, code in (condition, then), (1 - condition, otherwise):
        with outer.branch(holds).active(outer.origin) as inner:
            try:
                sides.append((inner, flatten(code())))
            except ShapeError as error:
                excuse(error)
                failures.append((holds, error))
    if not sides:
        raise failures[0][1]
    if failures:
        holds, failure = failures[0]
        inner, flat = sides[0]
        outer.require(1 - holds, str(failure))
        outer.adopt(inner)
        return flat
    first, second = unified(sides[0], sides[1], what)
    return attrs.evolve(first, leaves=join(condition, sides[0][0], sides[1][0], list(zip(first.leaves, second.leaves))))
