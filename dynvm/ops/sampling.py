"""Reading images at places that come from data. `regions` and `patches` build on this.

Which neighbours a place has, and what they weigh, are tables for each axis that all channels share. Fusion puts the
lookup and the weighing into the kernel that sums the neighbours, so nothing as large as their number is stored.
"""

import functools
from collections.abc import Sequence

from dynvm.errors import ShapeError
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, float64, int64
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.indexing import Lookup
from dynvm.ops.operands import shaped, spatial_rank, widened
from dynvm.ops.primitive import common_dtype, operator
from dynvm.ops.reductions import Reduce
from dynvm.ops.resampling import cubic_weight
from dynvm.ops.views import pick, unsqueeze, with_shape

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_CUBIC = -0.75  # the coefficient of Keys' kernel that PyTorch and ONNX sample with


@operator
class ReduceTaps(Reduce):
    """A reduction of short axes into many results, which no target need do in two steps."""


def reduce_taps(combine: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return with_shape(apply(ReduceTaps(combine, tuple(axes)), x), kept)


def precise(*inputs: Tensor) -> list[Tensor]:
    """In one float dtype, which holds them all exactly and is fine enough for a place in an image."""
    exceeds_float32 = any(x.dtype.bits > (32 if x.dtype.is_float else 16) for x in inputs)
    return [ew.cast(x, float64 if exceeds_float32 else float32) for x in inputs]


def number(size: Size, like: Tensor) -> Tensor:
    """A size in the dtype of `like`."""
    return ew.cast(scalar(size), like.dtype)


def counting(count: Size, axis: int, rank: int) -> Tensor:
    """0, 1, 2 and so on, along one axis of `rank`."""
    return positions([count] * rank, axis)


def clamped(index: Tensor, size: Size) -> Tensor:
    return ew.clip(index, 0, scalar(size - 1))


def _mirrored(index: Tensor, size: Size, repeats_ends: bool) -> Tensor:
    period = sizes.maximum(2 * size if repeats_ends else 2 * size - 2, 1)
    phase = ew.modulo(index, scalar(period))
    return ew.minimum(phase, ew.subtract(scalar(period - 1 if repeats_ends else period), phase))


def _reflected(place: Tensor, size: Size, align_corners: bool) -> Tensor:
    """A place brought into the image by mirrors at the centres of the outer pixels, or else at their edges."""
    margin = 0 if align_corners else 0.5
    period = number(sizes.maximum(2 * size - 2, 1) if align_corners else 2 * size, place)
    phase = ew.remainder(ew.absolute(ew.add(place, margin)), period)
    return ew.subtract(ew.minimum(phase, ew.subtract(period, phase)), margin)


def sample(x: Tensor, places: Sequence[Tensor], mode: str, outside: str, images: Tensor | None = None) -> Tensor:
    """`x[n, c, ...]` at `places[axis][n, ...]`, in pixels, by the "nearest", "linear" or "cubic" neighbours.

    `outside` says what lies beyond the edges: "zeros", or NumPy's "edge", "reflect" or "symmetric". With `images`,
    which must be in range, the places of `n` are in `x[images[n]]`.
    """
    # The tables have the axes [n, c, *taps, *points], with an axis of taps for each axis of the image.
    tap_axes = range(2, x.ndim)
    taps = _TAPS[mode]
    rank = x.ndim + places[0].ndim - 1
    indices, weights, insides = [], [], []
    for axis, place in zip(tap_axes, places):
        place = unsqueeze(place, range(1, x.ndim))
        size = x.shape[axis]
        if outside == "edge":  # all neighbours from there on are the edge, and infinity has no fraction to weigh by
            place = ew.clip(place, -1, number(size, place))
        if mode == "nearest":
            neighbours = ew.MATH["round"](place)
        else:
            steps = ew.cast(ew.subtract(counting(taps, axis, rank), taps // 2 - 1), place.dtype)
            neighbours = ew.add(ew.floor(place), steps)
            distance = ew.absolute(ew.subtract(ew.subtract(place, ew.floor(place)), steps))
            weights.append(ew.subtract(1, distance) if mode == "linear" else cubic_weight(distance, _CUBIC))
        index = ew.cast(neighbours, int64)
        mirrors = outside in ("reflect", "symmetric")
        indices.append(_mirrored(index, size, outside == "symmetric") if mirrors else clamped(index, size))
        insides.append(ew.bit_and(ew.less_equal(0, neighbours), ew.less(neighbours, number(size, place))))
    batch = counting(x.shape[0], 0, rank) if images is None else unsqueeze(images, range(1, rank))
    values = apply(Lookup(), x, batch, counting(x.shape[1], 1, rank), *indices)
    values = functools.reduce(ew.multiply, weights, values)
    if outside == "zeros":
        for inside in insides:
            values = ew.where(inside, values, 0)
    if weights:
        return reduce_taps("add", values, tap_axes)
    return with_shape(values, values.shape[:2] + values.shape[x.ndim :])


def affine_grid(theta: Tensor, batch: Size, image: Shape, align_corners: bool = False) -> Tensor:
    """`grid_sample`'s grid `[batch, *image, rank]`: each pixel's place, moved by `theta[batch, rank, rank + 1]`."""
    rank = len(image)
    require(sizes.less_equal(0, sizes.minimum(*image)), "the image cannot have the size ", image)
    (matrix,) = widened(shaped(theta, "theta", batch, rank, rank + 1))
    columns = [unsqueeze(pick(matrix, 2, column), range(1, rank + 1)) for column in range(rank + 1)]
    grid = columns[rank]  # the translation
    # A grid's first coordinate is that of the image's last axis.
    for axis, (extent, factor) in enumerate(zip(image, reversed(columns[:rank]))):
        doubled = ew.multiply(positions((*image, 1), axis), 2)
        span = sizes.maximum(extent - 1, 1) if align_corners else extent
        offsets = ew.cast(ew.subtract(doubled, scalar(extent - 1)), matrix.dtype)
        grid = ew.add(grid, ew.multiply(ew.divide(offsets, number(span, matrix)), factor))
    return ew.cast(grid, theta.dtype)


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
    reflects_places: bool = False,
) -> Tensor:
    """`x[batch, channels, *image]` at the places `grid[batch, *points, rank]`, which run from -1 to 1 over the image.

    Those ends are the centres of the outer pixels if `align_corners`, and else their edges. `mode` is that of `sample`,
    and `padding` is "zeros", "border" or "reflection". That reflects the neighbours of a place, or if `reflects_places`
    the place itself, which rounds a half the other way.
    """
    rank = spatial_rank(x)
    outside = {"zeros": "zeros", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}[padding]
    if grid.ndim != x.ndim:
        raise ShapeError(f"the grid {list(grid.shape)} and the images {list(x.shape)} differ in rank")
    common_dtype("a grid", grid, kinds=ew.FLOATS)
    batch = x.shape[0]
    points = grid.shape[1:-1]
    grid = with_shape(shaped(grid, "the grid", batch, *points, rank), (batch, sizes.product(points), rank))
    if mode == "nearest":  # Pixels are only copied, so they keep their dtype.
        images = x
        (grid,) = precise(grid)
    else:
        images, grid = precise(x, grid)

    def in_pixels(axis: int) -> Tensor:
        shifted = ew.add(pick(grid, 2, x.ndim - 1 - axis), 1)
        if align_corners:
            return ew.multiply(ew.divide(shifted, 2), number(x.shape[axis] - 1, grid))
        return ew.divide(ew.subtract(ew.multiply(shifted, number(x.shape[axis], grid)), 1), 2)

    places = [in_pixels(axis) for axis in range(2, x.ndim)]
    if reflects_places and padding == "reflection":
        places = [_reflected(place, size, align_corners) for place, size in zip(places, x.shape[2:])]
        outside = "edge"
    y = sample(images, places, mode, outside)
    return with_shape(ew.cast(y, x.dtype), x.shape[:2] + points)
