"""Lets the user's code be run again without building its control flow twice.

Where the code asks for a variant that is known only at run time, it is stopped by a `ForkError`, and `forks` runs it
again. The builder remembers the nodes of operators, and the `Run` remembers those of control flow, so that the second
run finds the very same record.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from dynvm.errors import ModelError
from dynvm.frontend.python.tracing import setting, user_line
from dynvm.ir.sizes import Size

T = TypeVar("T")


class ForkError(BaseException):
    """Not a failure: the code must be run again for each answer to `condition`. No `except Exception` may stop it."""

    def __init__(self, condition: Size) -> None:
        self.condition = condition
        self.origin = user_line()


@attrs.define
class Run:
    """One run of the code of a function, branch or loop body."""

    built: list[Any] = attrs.Factory(list)  # what each call of `once` gave, in order
    position: int = 0  # in `built`
    depth: int = 0  # of forks within one another
    joined: Callable[[], object] | None = None  # gives the result, if it forked


current_run: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)


def new_run() -> Run:
    """A run that has built nothing yet, inside the present one."""
    outer = current_run.get()
    return Run(depth=outer.depth if outer else 0)


def unrepeated() -> contextlib.AbstractContextManager[object]:
    """For code that later runs skip: what it builds must not count among the things that they look for."""
    return setting(current_run, new_run())


def once(build: Callable[[], T]) -> T:
    """What `build` gives, or gave at this point of an earlier run of the same code."""
    run = current_run.get()
    if run is None:
        raise ModelError("control flow works only inside a model\n  hint: decorate the function with @dv.function")
    if run.position == len(run.built):
        with unrepeated():
            run.built.append(build())
    run.position += 1
    return run.built[run.position - 1]
