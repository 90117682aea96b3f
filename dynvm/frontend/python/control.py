"""Conditionals and loops whose course is known only at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.python.arrays import Array, IntLike
from dynvm.frontend.python.forks import branch, doubts, excuse, explore
from dynvm.frontend.python.integers import Int, as_size, described, from_size
from dynvm.frontend.python.replay import once
from dynvm.frontend.python.state import Flat, flatten, unified
from dynvm.frontend.python.tracing import setting, traced
from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops.builder import Tensor, current
from dynvm.ops.looping import FOREVER, Step, loop

T = TypeVar("T")


@traced
def cond(condition: bool | Int | Array, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`then()` if `condition` holds, and else `otherwise()`. Only one runs. Their results may differ in size."""
    _need_functions(then=then, otherwise=otherwise)
    holds = _condition(condition)
    # A later run of this code may know more, but must find what the first one built.
    if (known := once(lambda: current().truth(holds))) is not None:
        return explore(then if known else otherwise, inline=True)
    return once(lambda: branch(holds, lambda: explore(then), lambda: explore(otherwise), "the branches")).value()


@traced
def for_loop(count: IntLike, body: Callable[[Any, T], T], state: T) -> T:
    """`for i in range(count): state = body(i, state)`, giving the last state. Its sizes may change."""
    _need_functions(body=body)
    return once(lambda: _loop(as_size(count, "the count of a loop"), flatten(state), body, lambda state: True)).value()


@traced
def while_loop(condition: Callable[[T], object], body: Callable[[T], T], state: T) -> T:
    """`while condition(state): state = body(state)`, giving the last state. Its sizes may change."""
    _need_functions(condition=condition, body=body)

    def build() -> Flat:
        first = flatten(state)
        limit = sizes.select(_condition(explore(lambda: condition(first.value()))), FOREVER, 0)
        return _loop(limit, first, lambda counter, state: body(state), condition)

    return once(build).value()


def _need_functions(**given: object) -> None:
    for name, function in given.items():
        if not callable(function):
            raise ModelError(f"`{name}` must be a function, not {described(function)}\n  hint: use a lambda")


def _condition(given: object) -> Size:
    if isinstance(given, Array) and given.dtype.is_float:
        given = given != 0
    return sizes.truth(as_size(given, "a condition"))


class _RetypedError(Exception):
    """A number in the state has met an array, or a wider number, so the loop must start from this instead."""

    def __init__(self, first: Flat) -> None:
        self.first = first


def _loop(limit: Size, first: Flat, body: Callable[[int | Int, T], T], again: Callable[[T], object]) -> Flat:
    outer = current()
    runs = sizes.less(0, limit)
    pending: list[ShapeError] = []
    if outer.truth(runs) is False:
        return first

    def step(counter: Size, leaves: list[Tensor]) -> Step:
        pending.clear()
        before = attrs.evolve(first, leaves=leaves)
        after = flatten(explore(lambda: body(from_size(counter), before.value())))
        start, after = unified((outer, first), (current(), after), "the state before and after an iteration")
        if start.numbers != first.numbers or any(
            a.value.type != b.value.type for a, b in zip(start.leaves, first.leaves)
        ):
            raise _RetypedError(start)
        return Step(after.leaves, again=_condition(explore(lambda: again(after.value()))))

    while True:
        try:
            with setting(doubts, pending):
                last = attrs.evolve(first, leaves=list(loop(limit, first.leaves, step).state))
            break
        except _RetypedError as retyped:
            first = retyped.first
        except ShapeError as error:
            if outer.truth(runs):
                raise
            excuse(error)
            outer.require(1 - runs, str(error))
            return first
    for doubt in pending:
        excuse(doubt)
    return last
