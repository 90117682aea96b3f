"""Induction variables: a loop's sizes as linear functions of its counter, and the number of trips that follows."""

from __future__ import annotations

from typing import NamedTuple

from dynvm.ir import sizes
from dynvm.ir.graph import Iterate, Loop, Node, all_nodes
from dynvm.ir.sizes import Size, Symbol


class Linear(NamedTuple):
    """`start + step * counter`, where no iteration changes `start`."""

    start: Size
    step: int


class Induction:
    def __init__(self, loop: Node[Loop]) -> None:
        (body,) = loop.blocks
        iterate = body.nodes[-1].op
        assert isinstance(iterate, Iterate)
        self.counter, *carried = body.defines
        self._limit, self._goes_on = loop.op.limit, iterate.condition
        self._local = frozenset(body.defines).union(*(node.defines for node in all_nodes(body)))
        self._closed_forms: dict[Symbol, Size] = {}
        for symbol, first, following in zip(carried, loop.op.sizes, iterate.sizes):
            step = following - symbol
            if self.is_invariant(step):
                self._closed_forms[symbol] = first + step * self.counter

    def is_invariant(self, *these: Size) -> bool:
        """Whether these sizes are known before the loop."""
        return self._local.isdisjoint(sizes.symbols_of(these))

    def linear(self, size: Size) -> Linear | None:
        """A size of the loop's body, if it changes by a constant in each iteration."""
        size = sizes.substitute(size, self._closed_forms)
        step = sizes.terms_of(size).get((self.counter,), 0)
        start = size - step * self.counter
        return Linear(start, step) if self.is_invariant(start) else None

    def most_trips(self) -> Size | None:
        """How many iterations there are at most, or None if what an iteration computes may end the loop early."""
        most = self._limit
        for condition in sizes.operands("min", self._goes_on):
            condition = sizes.substitute(condition, self._closed_forms)
            if self.is_invariant(condition):
                continue
            trips = self._trips_while(condition)
            if trips is None:
                return None
            most = sizes.minimum(most, trips)
        return most

    def _trips_while(self, condition: Size) -> Size | None:
        """For a comparison that the counter is bound to falsify. It is tested after each iteration."""
        if sides := _compared(condition):
            margin = self.linear(sides[1] - sides[0])
        elif sides := _compared(1 - condition):
            margin = self.linear(sides[0] - sides[1] - 1)
        else:
            return None
        if margin is None or margin.step >= 0:
            return None
        # The loop goes on after each iteration whose margin is not negative.
        continued = sizes.maximum(margin.start // -margin.step + 1, 0)
        return continued + 1


def _compared(condition: Size) -> tuple[Size, ...] | None:
    """`a` and `b`, if the condition is `a <= b`."""
    return condition.args if isinstance(condition, sizes.Apply) and condition.function == "le" else None
