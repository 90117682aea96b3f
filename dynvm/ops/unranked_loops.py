"""Builds loops in which any iteration may change a rank.

A tensor of the state is carried padded, beside its rank in a register. The body is built for the ranks that the state
starts with, and again with those that it adds, until it adds none.
"""

from collections.abc import Sequence

from dynvm.ir import sizes
from dynvm.ir.graph import TensorType
from dynvm.ir.objects import MOST_GROWN_AXES, IntType
from dynvm.ir.sizes import Size
from dynvm.ops import objects, ranks, views
from dynvm.ops.builder import Tensor, require
from dynvm.ops.looping import Body, Step, loop
from dynvm.ops.ranks import Tagged, Unranked

# Ranks that still spread after this many rounds are taken to go on to their limit, which spares a round for each.
_EXACT_ROUNDS = 2


class _NewRanksError(Exception):
    """An iteration gives the state ranks that the body was not built for."""

    def __init__(self, found: dict[int, set[int]]) -> None:
        self.found = found


def unranked_loop(limit: Size, state: Sequence[Tensor], body: Body, idle: Sequence[TensorType]) -> Step:
    """As `loop`, where the state may hold variants. The parts are stacked, and not joined along an axis of theirs."""
    state = list(map(ranks.in_memory, state))
    assumed = {at: set(Unranked.of(x).cases) for at, x in enumerate(state) if _is_tensor(x)}
    highest = max([MOST_GROWN_AXES, *map(max, assumed.values())])
    rounds = 0
    while True:
        try:
            return _Attempt(assumed, highest, body).build(limit, state, idle)
        except _NewRanksError as error:
            rounds += 1
            for at, found in error.found.items():
                old = assumed[at]
                assumed[at] = old | found
                if rounds > _EXACT_ROUNDS and min(found) < min(old):
                    assumed[at].update(range(min(old)))
                if rounds > _EXACT_ROUNDS and max(found) > max(old):
                    assumed[at].update(range(max(old), highest + 1))


def _is_tensor(x: Tensor) -> bool:
    return isinstance(x, Tagged) or isinstance(x.value.type, TensorType)


class _Attempt:
    """The loop for the ranks that are `assumed` of each tensor in the state, by its position.

    The plain loop's state is the padded state, then the rank of each of those tensors, then the rank of each part.
    """

    def __init__(self, assumed: dict[int, set[int]], highest: int, body: Body) -> None:
        self.assumed, self.highest, self.body = assumed, highest, body
        self.part_ranks: list[tuple[int, ...]] = []  # as the body was last built, or none if that failed

    def build(self, limit: Size, state: Sequence[Tensor], idle: Sequence[TensorType]) -> Step:
        count = len(state)
        idle_ranks = [objects.wrap(kind.ndim - 1, IntType()) for kind in idle]

        def iteration(counter: Size, carried: list[Tensor]) -> Step:
            self.part_ranks = []
            step = self.body(counter, self._unpacked(carried, count))
            following = self._packed(step.state)
            parts = [Unranked.of(ranks.in_memory(ranks.narrowed(x))) for x in step.parts]
            for part, so_far in zip(parts, carried[len(following) :]):
                if len(part.cases) > 1:
                    old = objects.unwrap(so_far)
                    agrees = sizes.maximum(sizes.equal(counter, 0), sizes.equal(old, part.tag))
                    require(agrees, "parts of one output differ in shape: a rank of ", old, " is now ", part.tag)
                following.append(objects.wrap(part.tag, IntType()))
            self.part_ranks = [part.cases for part in parts]
            return Step(following, [views.unsqueeze(part.padded, [0]) for part in parts], step.again)

        last = loop(limit, [*self._packed(state), *idle_ranks], iteration, idle)
        wrapped_ranks = last.state[count + len(self.assumed) :]
        stacked = list(map(_stacked, last.parts, wrapped_ranks, self.part_ranks)) or last.parts
        return Step(self._unpacked(last.state, count), stacked)

    def _packed(self, state: Sequence[Tensor]) -> list[Tensor]:
        items = [ranks.in_memory(ranks.narrowed(x)) for x in state]
        what = "the state of the loop"
        variants = {at: Unranked.of(ranks.within(items[at], highest=self.highest, what=what)) for at in self.assumed}
        if found := {at: set(x.cases) for at, x in variants.items() if not self.assumed[at].issuperset(x.cases)}:
            raise _NewRanksError(found)
        for at, x in variants.items():
            items[at] = Unranked.fitted(x.padded, max(self.assumed[at]))
        return [*map(ranks.boxed, items), *(objects.wrap(x.tag, IntType()) for x in variants.values())]

    def _unpacked(self, carried: Sequence[Tensor], count: int) -> list[Tensor]:
        items = list(carried[:count])
        for (at, cases), wrapped in zip(self.assumed.items(), carried[count:]):
            items[at] = Unranked(items[at], ranks.tag_in(wrapped, sorted(cases)), cases).narrowed()
        return items


def _stacked(joined: Tensor, wrapped_rank: Tensor, cases: tuple[int, ...]) -> Tensor:
    """The padded parts have been stacked along a new first axis. That must follow the padding, and not precede it."""
    if len(cases) == 1:
        return joined
    rank = ranks.tag_in(wrapped_rank, cases)
    padding = cases[-1] - rank
    shape = [
        sizes.select(sizes.less(axis, padding), 1, sizes.select(sizes.equal(axis, padding), joined.shape[0], size))
        for axis, size in enumerate(joined.shape)
    ]
    return Unranked(views.with_shape(joined, shape), rank + 1, range(cases[0] + 1, cases[-1] + 2))
