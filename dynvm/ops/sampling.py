"""Reading images at places that come from data: on a grid, or in regions of interest.

Which neighbours a place has, and what they weigh, are tables for each axis that all channels share. Fusion puts the
lookup and the weighing into the kernel that sums the neighbours, so nothing as large as their number is stored.
"""

import functools
from collections.abc import Sequence

from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, only_element, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.indexing import Lookup
from dynvm.ops.primitive import operator
from dynvm.ops.reductions import Reduce, reduce
from dynvm.ops.resampling import cubic_weight
from dynvm.ops.views import narrow, unsqueeze, with_shape

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_MOST_SAMPLES = 1 << 20  # along one side of a region's bin


@operator
class ReduceTaps(Reduce):
    """A reduction of short axes into many results, which no target need do in two steps."""


def reduce_taps(combine: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return with_shape(apply(ReduceTaps(combine, tuple(axes)), x), kept)


def number(size: Size, like: Tensor) -> Tensor:
    """A size in the dtype of `like`."""
    return ew.cast(scalar(size), like.dtype)


def counting(count: Size, axis: int, rank: int) -> Tensor:
    """0, 1, 2 and so on, along one axis of `rank`."""
    return positions([count] * rank, axis)


def _clamped(index: Tensor, size: Size) -> Tensor:
    return ew.clip(index, 0, scalar(size - 1))


def _mirrored(index: Tensor, size: Size, repeats_ends: bool) -> Tensor:
    period = sizes.maximum(2 * size - 2 * (not repeats_ends), 1)
    phase = ew.modulo(index, scalar(period))
    return ew.minimum(phase, ew.subtract(scalar(period - repeats_ends), phase))


def _weighed(values: Tensor, weight: Tensor) -> Tensor:
    """What weighs nothing counts for nothing, even if it is infinite."""
    return ew.where(ew.equal(weight, 0), 0, ew.multiply(values, weight))


def sample(x: Tensor, places: Sequence[Tensor], mode: str, outside: str) -> Tensor:
    """`x[n, c, ...]` at `places[axis][n, ...]`, in pixels, by the "nearest", "linear" or "cubic" neighbours.

    `outside` says what lies beyond the edges: "zeros", or NumPy's "edge", "reflect" or "symmetric".
    """
    tap_axes, taps = range(2, x.ndim), _TAPS[mode]
    rank = x.ndim + places[0].ndim - 1
    indices, weights, insides = [], [], []
    for axis, place in zip(tap_axes, places):
        place, size = unsqueeze(place, range(1, x.ndim)), x.shape[axis]
        if outside == "edge":  # all neighbours from there on are the edge, and infinity has no fraction to weigh by
            place = ew.clip(place, -1, number(size, place))
        if mode == "nearest":
            neighbours = ew.MATH["round"](place)
        else:
            steps = ew.cast(ew.subtract(counting(taps, axis, rank), taps // 2 - 1), place.dtype)
            neighbours = ew.add(ew.floor(place), steps)
            distance = ew.absolute(ew.subtract(ew.subtract(place, ew.floor(place)), steps))
            weights.append(ew.subtract(1, distance) if mode == "linear" else cubic_weight(distance, -0.75))
        index = ew.cast(neighbours, int64)
        mirrors = outside in ("reflect", "symmetric")
        indices.append(_mirrored(index, size, outside == "symmetric") if mirrors else _clamped(index, size))
        insides.append(ew.bit_and(ew.less_equal(0, neighbours), ew.less(neighbours, number(size, place))))
    values = apply(Lookup(), x, counting(x.shape[0], 0, rank), counting(x.shape[1], 1, rank), *indices)
    values = functools.reduce(ew.multiply, weights, values)
    for inside in insides if outside == "zeros" else ():
        values = ew.where(inside, values, 0)
    if weights:
        return reduce_taps("add", values, tap_axes)
    return with_shape(values, x.shape[:2] + values.shape[x.ndim :])


# Regions have the axes [region, channel, row in the bin, column in the bin, bin's row, bin's column].


def _by_region(vector: Tensor) -> Tensor:
    return with_shape(vector, (vector.size, 1, 1, 1, 1, 1))


def _sides(boxes: Tensor, axis: int) -> list[Tensor]:
    """Where boxes of (left, top, right, bottom) start and end along axis 2 or 3 of an image."""
    return [_by_region(narrow(boxes, 1, first + 3 - axis, 1)) for first in (0, 2)]


def _most(counts: Tensor) -> Size:
    """The largest of `counts`, and at least 1. Every bin takes that many steps."""
    most = only_element(reduce("max", counts, range(counts.ndim)))
    require(sizes.less_equal(most, _MOST_SAMPLES), "a region is too large: a bin of it spans ", most, " pixels")
    return sizes.maximum(sizes.minimum(most, _MOST_SAMPLES), 1)


def _in_regions(x: Tensor, images: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return apply(Lookup(), x, _by_region(images), counting(x.shape[1], 1, 6), *indices)


def align_regions(
    x: Tensor, images: Tensor, boxes: Tensor, bins: Sequence[int], samples: int, least: float | None, peaks: bool
) -> Tensor:
    """The mean of `samples` by `samples` bilinear samples in each bin; if that is 0, of about one to a pixel.

    No side is shorter than `least`. With `peaks` the result is instead the largest weighted neighbour of any sample.
    """
    indices, weights = [], []
    for axis, count in zip((2, 3), bins):
        (start, end), size = _sides(boxes, axis), x.shape[axis]
        pitch = ew.divide(ew.clip(ew.subtract(end, start), least), count)
        own = number(samples, x) if samples else ew.MATH["ceil"](pitch)
        taps = counting(2 * (samples or _most(ew.cast(own, int64))), axis, 6)
        step, is_upper = ew.cast(ew.shift_right(taps, 1), x.dtype), ew.bit_and(taps, 1)
        # A region that needs fewer steps than others repeats its last, which changes no maximum.
        within = ew.divide(ew.multiply(ew.add(ew.minimum(step, ew.subtract(own, 1)), 0.5), pitch), own)
        place = ew.add(ew.add(start, ew.multiply(ew.cast(counting(count, axis + 2, 6), x.dtype), pitch)), within)
        counts = ew.bit_and(ew.less_equal(-1, place), ew.less_equal(place, number(size, x)))
        counts = ew.bit_and(counts, ew.less(0 if peaks else step, own))
        place = ew.clip(place, 0, number(size - 1, x))
        past = ew.subtract(place, ew.floor(place))
        weight = ew.where(ew.equal(is_upper, 1), past, ew.subtract(1, past))
        indices.append(_clamped(ew.add(ew.cast(place, int64), is_upper), size))
        weights.append(ew.where(counts, weight if peaks else ew.divide(weight, own), 0))
    terms = functools.reduce(_weighed, weights, _in_regions(x, images, indices))
    return reduce_taps("max" if peaks else "add", terms, (2, 3))


def pool_regions(x: Tensor, images: Tensor, boxes: Tensor, bins: Sequence[int]) -> Tensor:
    """The largest pixel in each bin, or 0 if it has none. `boxes` are whole numbers, and include their ends."""
    indices, filled = [], []
    for axis, count in zip((2, 3), bins):
        (start, end), size = _sides(boxes, axis), x.shape[axis]
        pitch = ew.divide(ew.maximum(ew.add(ew.subtract(end, start), 1), 1), count)
        which = ew.cast(counting(count, axis + 2, 6), boxes.dtype)
        ends = ew.floor(ew.multiply(which, pitch)), ew.MATH["ceil"](ew.multiply(ew.add(which, 1), pitch))
        first, stop = (ew.clip(ew.cast(ew.add(start, each), int64), 0, scalar(size)) for each in ends)
        steps = counting(_most(ew.subtract(stop, first)), axis, 6)
        indices.append(_clamped(ew.minimum(ew.add(first, steps), ew.subtract(stop, 1)), size))
        filled.append(ew.less(first, stop))
    return reduce_taps("max", ew.where(ew.bit_and(*filled), _in_regions(x, images, indices), 0), (2, 3))


def round_away(x: Tensor) -> Tensor:
    """To the nearest whole number, with halves going away from zero."""
    return ew.multiply(ew.sign(x), ew.floor(ew.add(ew.absolute(x), 0.5)))
