"""Sorts the steps of 8-bit panels into *bundles*, whose products can be added in 16 bits whatever the activations.

A step holds four weights for each column: two pairs, each of which goes to a 16-bit sum. An activation is from 0 to
255. So the sum fits if its positive weights total at most 128, and so do its negative ones. Those totals are a step's
*loads*, and a bundle is a few steps whose loads together stay within that limit, in every column.

Integers add in any order, so this is bin packing. Trained weights are mostly small, and nearly every step finds a place
in a bundle of three or four. One that is too heavy even alone is split in two, and gaps are filled with zeros.

A bundled panel is a header, padded to whole steps, and then the steps. All positions count from the panel's start.

    int32                   the position of the first step, in words
    int32[segments + 1]     the first bundle of each segment, and then the number of bundles
    uint16[steps]           for each step, the element of its segment that it multiplies
"""

import functools

import attrs
import numpy as np

from dynvm.ir.sizes import ceildiv

_MOST_LOAD = 128  # 255 times this is the last multiple that fits in int16
_WORD_BYTES = 4
_LONGEST_SEGMENT = 1 << 16  # in words, which the header counts in uint16
# The sizes of a bundle. The next one up would save only 4% more.
_SMALLER_SIZES, _USUAL_SIZE, _LARGER_SIZES = (3, 2, 1), 4, (6, 8)
# A place in a bundle is offered to so many steps. More would pack a little better, and take longer to compile.
_CANDIDATES = 64
# The size of the bundles is chosen on so many segments, and so many steps of each.
_SAMPLE_SEGMENTS, _SAMPLE_STEPS = 12, 96
# So many bytes of weights are packed at a time, which bounds the memory that compiling takes.
_BATCH_BYTES = 1 << 20
# Costs are in multiplying instructions for one vector of a step. Reading it counts too, since few rows wait for that.
_READING_COST = 0.5
# Widening takes two multiplications, and was measured to be a fifth slower than that alone would make it.
_WIDENING_COST = 2.4 + _READING_COST
# Beyond so many steps for each one given, the weights would no longer be narrow.
_MOST_GROWTH = 1.5
# The stored length is rounded up to this part of the weights' own, so that layers of one shape can share a kernel.
_LENGTH_PARTS = 16


@attrs.frozen(eq=False)
class Bundles:
    """Bundled panels of this nominal `shape`, in the `Ragged` format. Each bundle has `size` steps."""

    words: np.ndarray
    shape: tuple[int, ...]
    size: int


@attrs.frozen(eq=False)
class _Segment:
    """The `steps[step, column, byte]` of one segment of one panel, in whole bundles, and the element for each."""

    steps: np.ndarray
    elements: np.ndarray


def bundle_weights(weights: np.ndarray, width: int, segments: int = 1) -> Bundles | None:
    """Panels for int8 `weights[..., depth, columns]`, unless those are too large to gain by it.

    No bundle spans two of the `segments` of a row. If there are several, each must be whole words.
    """
    steps = _as_steps(weights, width)
    *panels, depth, _, _ = steps.shape
    length = depth // segments
    if length > _LONGEST_SEGMENT:
        return None
    given = steps.reshape(-1, length, width, _WORD_BYTES)
    size = _best_size(given[:: ceildiv(len(given), _SAMPLE_SEGMENTS), :_SAMPLE_STEPS])
    if size is None:
        return None
    batches = np.array_split(given, min(ceildiv(given.size, _BATCH_BYTES), len(given)))
    bundled = [segment for batch in batches for segment in _bundle(batch, size)]
    if _growth(bundled, length) > _MOST_GROWTH:
        return None
    stored = [_panel_words(bundled[first : first + segments], size, width) for first in range(0, len(given), segments)]
    words = _padded(_end_to_end(stored, width), ceildiv(given.size // _WORD_BYTES, _LENGTH_PARTS))
    return Bundles(words, (*panels, depth, width), size)


def _as_steps(weights: np.ndarray, width: int) -> np.ndarray:
    """The weights as `[..., panel, step, column, byte]`, padded with zeros."""
    *stack, depth, columns = weights.shape
    padded = np.pad(weights, [*[(0, 0)] * len(stack), (0, -depth % _WORD_BYTES), (0, -columns % width)])
    split = padded.reshape(*stack, ceildiv(depth, _WORD_BYTES), _WORD_BYTES, ceildiv(columns, width), width)
    return np.moveaxis(split, (-2, -3), (-4, -1))


def _growth(bundled: list[_Segment], length: int) -> float:
    return sum(len(segment.elements) for segment in bundled) / (len(bundled) * length)


def _best_size(sample: np.ndarray) -> int | None:
    """Larger bundles widen their sums less often, but have more gaps. None if widening the weights is cheaper."""

    @functools.cache
    def cost(size: int) -> float:
        return _growth(_bundle(sample, size), sample.shape[1]) * ((size + 1) / size + _READING_COST)

    # Each trial takes time, so the search goes from the usual size in whichever direction helps.
    best = _USUAL_SIZE
    for sizes in _LARGER_SIZES, _SMALLER_SIZES:
        for size in sizes:
            if cost(size) >= cost(best):
                break
            best = size
        if best != _USUAL_SIZE:
            break
    return best if cost(best) < _WIDENING_COST else None


def _loads(steps: np.ndarray) -> np.ndarray:
    """For `steps[..., column, byte]`, the total of the positive weights of each pair, and then of the negative ones."""
    each_byte = steps.reshape(*steps.shape[:-2], -1)
    first = each_byte[..., 0::2].astype(np.int16)
    second = each_byte[..., 1::2].astype(np.int16)
    positive = np.maximum(first, 0) + np.maximum(second, 0)
    return np.concatenate([positive, positive - first - second], axis=-1)


def _bundle(given: np.ndarray, size: int) -> list[_Segment]:
    """Bundle each of `given[segment, step, column, byte]`."""
    count, length = given.shape[:2]
    # A weight's halves are at most 64 in magnitude, so a step that is split in two always fits.
    is_heavy = _loads(given).max(axis=-1) > _MOST_LOAD
    lengths = length + is_heavy.sum(axis=1)
    # The last step of every segment stays zero, and fills the gaps.
    steps = np.zeros((count, lengths.max() + 1, *given.shape[2:]), np.int8)
    elements = np.zeros(steps.shape[:2], np.uint16)
    steps[:, :length] = given
    elements[:, :length] = np.arange(length)
    segment, heavy = np.nonzero(is_heavy)
    added = length + is_heavy.cumsum(axis=1)[segment, heavy] - 1
    steps[segment, added] = given[segment, heavy] // 2
    steps[segment, heavy] -= steps[segment, added]
    elements[segment, added] = heavy

    orders = _first_fit(_loads(steps).astype(np.uint8), lengths, size)
    return [_Segment(steps[number, order], elements[number, order]) for number, order in enumerate(orders)]


def _first_fit(loads: np.ndarray, lengths: np.ndarray, size: int) -> list[np.ndarray]:
    """For each segment, the step for each place in its bundles. All the segments are packed side by side.

    A segment has `lengths[segment]` steps with `loads[segment, step]`, and its last step is the one that fills a gap.
    Each place takes the heaviest candidate that still fits, and the segment's next step becomes a candidate.
    """
    count, gap = len(loads), loads.shape[1] - 1
    every = np.arange(count)
    # Zero is kept for what cannot be chosen: the steps beyond a segment's length.
    priorities = (loads.max(axis=-1) + np.uint8(1)) * (np.arange(gap + 1) < lengths[:, None])
    following = np.full(count, min(_CANDIDATES, gap))
    candidates = np.tile(np.arange(following[0]), (count, 1))
    candidate_priorities = priorities[:, : following[0]].copy()
    # NumPy reduces fastest along the first axis.
    candidate_loads = loads[:, : following[0]].transpose(2, 0, 1).copy()
    places = []
    while candidate_priorities.any():
        room = np.full(candidate_loads.shape[:2], _MOST_LOAD, np.uint8)
        for _ in range(size):
            offers = candidate_priorities * (candidate_loads <= room[:, :, None]).all(axis=0)
            best = offers.argmax(axis=1)
            is_filled = offers[every, best] > 0
            chosen = np.where(is_filled, candidates[every, best], gap)
            places.append(chosen)
            room -= loads[every, chosen].T

            filled, vacant = every[is_filled], best[is_filled]
            arriving = np.minimum(following[filled], gap)
            following[filled] += 1
            candidates[filled, vacant] = arriving
            candidate_priorities[filled, vacant] = priorities[filled, arriving]
            candidate_loads[:, filled, vacant] = loads[filled, arriving].T
    # Some segments finish before others, and then get bundles that start with a gap.
    return [order[order[:, 0] != gap].ravel() for order in np.array(places).T.reshape(count, -1, size)]


def _padded(vector: np.ndarray, multiple: int) -> np.ndarray:
    return np.concatenate([vector, np.zeros(-len(vector) % multiple, vector.dtype)])


def _panel_words(segments: list[_Segment], size: int, width: int) -> np.ndarray:
    first_bundles = np.cumsum([0, *(len(segment.elements) // size for segment in segments)])
    elements = _padded(np.concatenate([segment.elements for segment in segments]), 2).view(np.int32)
    header = _padded(np.concatenate([[0], first_bundles, elements]).astype(np.int32), width)
    header[0] = len(header)
    return np.concatenate([header, *(segment.steps.ravel().view(np.int32) for segment in segments)])


def _end_to_end(panels: list[np.ndarray], width: int) -> np.ndarray:
    """The `Ragged` format. Its table is padded so that the steps stay aligned."""
    lengths = [ceildiv(len(panels), width) * width, *map(len, panels[:-1])]
    return np.concatenate([_padded(np.cumsum(lengths).astype(np.int32), width), *panels])
