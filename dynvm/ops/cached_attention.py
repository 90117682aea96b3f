"""A decoder's attention to its cache, in which the sequences of a batch may have different lengths.

The new keys and values are written into the cache first. Attention then takes only the stretch of the cache that some
query can see, whose ends are sizes, and masks what differs among the queries.
"""

import functools

import attrs

from dynvm.errors import ModelError
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.attention import Scoring, attend
from dynvm.ops.builder import Tensor, apply, only_element, require, scalar
from dynvm.ops.caches import append
from dynvm.ops.conditions import between
from dynvm.ops.creation import full, positions
from dynvm.ops.narrow import Encode
from dynvm.ops.operands import checked_count, shaped
from dynvm.ops.padding import pad
from dynvm.ops.reductions import reduce


@attrs.frozen
class Step:
    """Where a step's `count` tokens lie. For each sequence, the first is at `starts` and the keys end at `lengths`.

    No start is below `earliest` or above `latest`, and no length is above `longest`.
    """

    count: Size
    starts: Tensor
    lengths: Tensor
    earliest: Size
    latest: Size
    longest: Size


def step_of(count: Size, starts: Tensor, lengths: Tensor, room: Size) -> Step:
    """The step, checked to lie in a cache of so much `room`. An empty batch has no extremes, and counts as at 0."""
    longest = sizes.maximum(_extreme("max", lengths), 0)
    shortest = _extreme("min", lengths)
    fits = sizes.minimum(sizes.less(0, shortest), sizes.less_equal(longest, room))
    require(fits, "the sequences' lengths run from ", shortest, " to ", longest, ", but must be from 1 to ", room)
    latest = sizes.maximum(_extreme("max", starts), 0)
    earliest = sizes.minimum(_extreme("min", starts), latest)
    require(between(0, earliest, latest), "a sequence is shorter than its new tokens, by ", -earliest)
    bounds = (checked_count(each, "a position in the cache") for each in (earliest, latest, longest))
    return Step(count, starts, lengths, *bounds)


def _extreme(combine: str, x: Tensor) -> Size:
    return only_element(reduce(combine, x, [0]))


def token_positions(step: Step) -> Tensor:
    """The position of each of the step's tokens, as `[batch, count]`."""
    return ew.add(views.unsqueeze(step.starts, [1]), positions((1, step.count), 1))


def written(past: Tensor | None, new: Tensor, step: Step, room: Size, what: str) -> Tensor:
    """A cache of so much `room`, with each sequence's past, its `new` entries, and then zeros.

    If there are no new entries, the past is taken to hold the step's tokens already.
    """
    batch, heads, count, depth = new.shape
    past = shaped(past, what, batch, heads, None, depth) if past else full((batch, heads, 0, depth), 0, new.dtype)
    if past.dtype is not new.dtype:
        raise ModelError(f"{what} is {past.dtype}, but the new entries are {new.dtype}")
    held, end = past.shape[2], step.latest + step.count
    require(sizes.less_equal(end - count, held), f"{what} holds ", held, " tokens, but a sequence has ", end - count)
    require(sizes.less_equal(end, room), "the new tokens end at ", end, ", but the cache has room for ", room)
    if new.dtype.is_narrow:  # Attention then reads the cache as it is stored, and no wide copy is made.
        new = apply(Encode(new.dtype), ew.cast(new, new.dtype.wide))
    starts = step.starts if count == step.count else ew.add(step.starts, scalar(step.count - count))
    spare = sizes.maximum(room - step.earliest - step.count, 0)
    return append(past, pad(new, [0] * 4, [0, 0, spare, 0]), 2, starts, room)


def attend_to_cache(
    q: Tensor, keys: Tensor, values: Tensor, step: Step, scoring: Scoring, is_causal: bool, window: int | None
) -> Tensor:
    """Attention by head. A query sees at most the last `window` keys up to and including its own.

    Each bias of `scoring` has a column for every position up to the longest sequence's end, or further.
    """
    first = 0 if window is None else sizes.minimum(sizes.maximum(step.earliest - window + 1, 0), step.longest)
    count = sizes.maximum(step.longest - first, 0)
    shape = (*q.shape[:3], count)

    def from_first(places: Tensor) -> Tensor:
        return ew.subtract(ew.cast(places, int64), scalar(first)) if window else places

    # A query that only pads its sequence counts as the last one that does not, so that it sees some key.
    lengths = from_first(step.lengths)
    places = ew.add(views.unsqueeze(from_first(step.starts), [1, 2, 3]), positions(shape, 2))
    last = ew.subtract(views.unsqueeze(lengths, [1, 2, 3]), 1)
    key = positions(shape, 3)
    seen = [ew.less_equal(key, ew.minimum(places, last) if is_causal else last)]
    if window is not None:
        seen.append(ew.less(ew.subtract(ew.minimum(places, last), window), key))
    biases = [views.narrow(bias, 3, first, count) for bias in scoring.biases]
    keys, values = (ew.cast(views.narrow(x, 2, first, count), q.dtype) for x in (keys, values))
    return attend(q, keys, values, attrs.evolve(scoring, biases=biases, reached=functools.reduce(ew.bit_and, seen)))
