"""Pooling of the last axes to given sizes.

Of `count` bins along an axis of `size`, bin `i` runs from `floor(i * size / count)` to `ceil((i + 1) * size / count)`.
Neighbours may therefore overlap, and differ in length.
"""

from dynvm.ir import sizes
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.conditions import all_at_least
from dynvm.ops.indexing import Lookup
from dynvm.ops.pooling import Pool
from dynvm.ops.reductions import mean
from dynvm.ops.resampling import Blend
from dynvm.ops.sampling import counting, reduce_taps
from dynvm.ops.views import unsqueeze


def _pooled_axes(x: Tensor, counts: Shape) -> range:
    axes = range(x.ndim - len(counts), x.ndim)
    require(all_at_least(0, counts), "cannot pool to the sizes ", counts)
    require(all_at_least(1, x.shape[axes.start :]), "cannot pool ", x.shape, ": the image is empty")
    return axes


def _limits(bins: Tensor, size: Size, count: Size) -> tuple[Tensor, Tensor]:
    """Where each of the `bins` starts and stops."""
    divisor = scalar(sizes.maximum(count, 1))
    scaled = ew.multiply(bins, scalar(size))
    return ew.divide(scaled, divisor), ew.divide(ew.add(scaled, scalar(size + count - 1)), divisor)


def _longest_bin(size: Size, count: Size) -> Size:
    count = sizes.maximum(count, 1)
    return sizes.ceildiv(size, count) + sizes.truth(size % count)


def _even_pool(statistic: str, x: Tensor, counts: Shape) -> Pool | None:
    """The plain pool that does the same, if the bins are known to be all of one length."""
    window = []
    for size, count in zip(x.shape, x.shape[: -len(counts)] + counts):
        length = 1 if size == count else size // sizes.maximum(count, 1)
        if not isinstance(length, int) or length * count != size:
            return None
        window.append(length)
    return Pool(statistic, tuple(window), tuple(window), (1,) * x.ndim, (0,) * x.ndim, (0,) * x.ndim)


def adaptive_average_pool(x: Tensor, counts: Shape) -> Tensor:
    axes = _pooled_axes(x, counts)
    if all(count == 1 for count in counts):
        return mean(x, axes)
    if pool := _even_pool("mean", x, counts):
        return apply(pool, x)
    for axis, count in zip(axes, counts):
        size = x.shape[axis]
        starts, stops = _limits(counting(count, 0, 1), size, count)
        lengths = ew.subtract(stops, starts)
        is_in_bin = ew.less(counting(_longest_bin(size, count), 0, 2), lengths)
        weights = ew.where(is_in_bin, ew.divide(1, ew.cast(lengths, x.dtype)), 0)
        x = apply(Blend(axis), x, starts, weights)
    return x


def adaptive_max_pool(x: Tensor, counts: Shape) -> tuple[Tensor, Tensor]:
    """The peak of each bin, and its place in the flattened image: that of the last NaN, or else of the first peak."""
    axes = _pooled_axes(x, counts)
    # The tables have the axes [*outer, *place in the bin, *bin]. A short bin repeats its last element.
    rank = x.ndim + len(counts)
    indices = [counting(size, axis, rank) for axis, size in enumerate(x.shape[: axes.start])]
    place = scalar(0)
    for axis, count in zip(axes, counts):
        size = x.shape[axis]
        starts, stops = _limits(counting(count, axis + len(counts), rank), size, count)
        steps = counting(_longest_bin(size, count), axis, rank)
        indices.append(ew.minimum(ew.add(starts, steps), ew.subtract(stops, 1)))
        place = ew.add(ew.multiply(place, scalar(size)), indices[-1])
    values = apply(Lookup(), x, *indices)
    pool = _even_pool("max", x, counts)
    peaks = apply(pool, x) if pool else reduce_taps("max", values, axes)

    # The largest key wins. That of a NaN is its place, and that of any other peak is the complement of its place.
    is_peak = ew.equal(values, unsqueeze(peaks, axes))
    keys = ew.where(ew.equal(values, values), ew.where(is_peak, ew.bit_not(place), -sizes.MAX_VALUE), place)
    best = reduce_taps("max", keys, axes)
    return peaks, ew.maximum(best, ew.bit_not(best))
