"""Pooling of regions of interest, each to a fixed grid of bins.

As in `sampling`, the pixels that a bin reads and their weights are tables for each axis. They have the axes
[region, channel, row in the bin, column in the bin, bin's row, bin's column].
"""

import functools
from collections.abc import Sequence

from dynvm.errors import ModelError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Scalar
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, only_element, require, scalar
from dynvm.ops.conditions import all_at_least
from dynvm.ops.indexing import Lookup, in_range
from dynvm.ops.operands import bounded, shaped, spatial_rank
from dynvm.ops.primitive import ElementAt, FormulaOp, common_dtype, operator
from dynvm.ops.reductions import reduce
from dynvm.ops.sampling import clamped, counting, number, precise, reduce_taps, sample
from dynvm.ops.views import flat, move_axis, narrow, unsqueeze, with_shape
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te import compute as te

_RANK = 6  # of the tables
_IMAGE_AXES = (2, 3)  # which are also those of the places in a bin
# Along one side of a bin. No real image is near this, and a wild box must fail rather than run for ever.
_MOST_SAMPLES = 1 << 20


@operator
class WeighBins(FormulaOp):
    """`[region, bin's row, bin's column, channel]`: a weighted sum of pixels of `x[batch, row, column, channel]`.

    `images[region]` is the entry of the batch. Each of the image's two axes has a table of indices and one of weights,
    both `[region, tap, bin]`. What weighs nothing counts for nothing, even if it is infinite.
    """

    has_loops = True

    @script
    def shape(
        self, x: Operand, images: Operand, rows: Operand, row_weights: Operand, columns: Operand, weights: Operand
    ) -> Shape:
        assert rows.shape == row_weights.shape and columns.shape == weights.shape, "each tap needs a weight"
        assert rows.shape[0] == images.size and columns.shape[0] == images.size, "each region needs its taps"
        return images.size, rows.shape[2], columns.shape[2], x.shape[3]

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * out.size * inputs[2].shape[1] * inputs[4].shape[1]

    def compute(
        self,
        out: TensorType,
        x: KernelTensor,
        images: KernelTensor,
        rows: KernelTensor,
        row_weights: KernelTensor,
        columns: KernelTensor,
        column_weights: KernelTensor,
    ) -> ElementAt:
        def element(region: Size, bin_row: Size, bin_column: Size, channel: Size) -> Scalar:
            def term(row_tap: Size, column_tap: Size) -> Scalar:
                down = region, row_tap, bin_row
                across = region, column_tap, bin_column
                pixel = map(in_range, (images[region], rows[down], columns[across]), x.shape)
                weight = row_weights[down] * column_weights[across]
                return exprs.select(weight == 0, 0, weight * x[*pixel, channel])

            return te.reduce("add", (rows.shape[1], columns.shape[1]), term)

        return element


def _by_region(vector: Tensor) -> Tensor:
    return with_shape(vector, (vector.size, 1, 1, 1, 1, 1))


def _sides(boxes: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Where boxes of (left, top, right, bottom) start and end along axis 2 or 3 of an image."""
    first = 1 if axis == 2 else 0
    return _by_region(narrow(boxes, 1, first, 1)), _by_region(narrow(boxes, 1, first + 2, 1))


def _most(counts: Tensor) -> Size:
    """The largest of `counts`, and at least 1. Every bin takes that many steps."""
    most = only_element(reduce("max", counts, range(counts.ndim)))
    require(sizes.less_equal(most, _MOST_SAMPLES), "a region is too large: a bin of it spans ", most, " pixels")
    return sizes.maximum(sizes.minimum(most, _MOST_SAMPLES), 1)


def _in_regions(x: Tensor, images: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return apply(Lookup(), x, _by_region(images), counting(x.shape[1], 1, _RANK), *indices)


def _weighed(values: Tensor, weight: Tensor) -> Tensor:
    """What weighs nothing counts for nothing, even if it is infinite."""
    return ew.where(ew.equal(weight, 0), 0, ew.multiply(values, weight))


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    bins: tuple[int, int],
    scale: float = 1,
    samples: int = 0,
    half_pixel: bool = True,
    peaks: bool = False,
) -> Tensor:
    """The mean of `samples` by `samples` bilinear samples in each bin; if that is 0, of about one to a pixel.

    Each of `boxes[regions, 4]`, times `scale`, lies in the entry of the batch that `images` names. With `half_pixel`
    a pixel's centre is at a half; without, it is whole and no box is less than a pixel wide. With `peaks` the result is
    instead the largest weighted neighbour of any sample.
    """
    spatial_rank(x, 2)
    require(all_at_least(1, bins), "the output's height and width must be positive, but is ", bins)
    if samples < 0:
        raise ModelError(f"sampling_ratio is {samples}, but cannot be negative")
    common_dtype("indexing", images, kinds="int")
    dtype = common_dtype("aligning regions", x, boxes, kinds=ew.FLOATS)
    x, boxes = precise(x, shaped(boxes, "rois", images.size, 4))
    boxes = ew.subtract(ew.multiply(boxes, scale), 0.5 if half_pixel else 0)
    indices, weights = [], []
    for axis, count in zip(_IMAGE_AXES, bins):
        size = x.shape[axis]
        start, end = _sides(boxes, axis)
        pitch = ew.divide(ew.clip(ew.subtract(end, start), None if half_pixel else 1), count)
        own_samples = number(samples, x) if samples else ew.MATH["ceil"](pitch)
        # Each sample takes two taps: its lower neighbour, and then its upper one.
        taps = counting(2 * (samples or _most(ew.cast(own_samples, int64))), axis, _RANK)
        step = ew.cast(ew.shift_right(taps, 1), x.dtype)
        is_upper = ew.bit_and(taps, 1)
        # A region that needs fewer steps than others repeats its last, which changes no maximum.
        own_step = ew.minimum(step, ew.subtract(own_samples, 1))
        in_bin = ew.divide(ew.multiply(ew.add(own_step, 0.5), pitch), own_samples)
        bin_start = ew.add(start, ew.multiply(ew.cast(counting(count, axis + 2, _RANK), x.dtype), pitch))
        place = ew.add(bin_start, in_bin)
        is_near_image = ew.bit_and(ew.less_equal(-1, place), ew.less_equal(place, number(size, x)))
        is_counted = ew.bit_and(is_near_image, ew.less(0 if peaks else step, own_samples))
        place = ew.clip(place, 0, number(size - 1, x))
        fraction = ew.subtract(place, ew.floor(place))
        weight = ew.where(ew.equal(is_upper, 1), fraction, ew.subtract(1, fraction))
        indices.append(clamped(ew.add(ew.cast(place, int64), is_upper), size))
        weights.append(ew.where(is_counted, weight if peaks else ew.divide(weight, own_samples), 0))
    if peaks:
        terms = functools.reduce(_weighed, weights, _in_regions(x, images, indices))
        return ew.cast(reduce_taps("max", terms, _IMAGE_AXES), dtype)
    tables = (
        with_shape(table, (images.size, table.shape[axis], count))
        for axis, count, *pair in zip(_IMAGE_AXES, bins, indices, weights)
        for table in pair
    )
    means = apply(WeighBins(), move_axis(x, 1, -1), flat(images), *tables)
    return ew.cast(move_axis(means, -1, 1), dtype)


def roi_pool(x: Tensor, regions: Tensor, bins: Sequence[int], scale: float = 1) -> Tensor:
    """The largest pixel in each bin, or 0 if it has none.

    A row of `regions[count, 5]` is an index into the batch and then a box. That is multiplied by `scale` and rounded to
    whole pixels, and includes its ends.
    """
    common_dtype("pooling regions", x, regions, kinds=ew.FLOATS)
    spatial_rank(x, 2)
    (regions,) = precise(shaped(regions, "rois", None, 5))
    boxes = _round_away(ew.multiply(narrow(regions, 1, 1, 4), scale))
    images = ew.cast(narrow(regions, 1, 0, 1), int64)
    indices, filled = [], []
    for axis, count in zip(_IMAGE_AXES, bins):
        size = x.shape[axis]
        start, end = _sides(boxes, axis)
        pitch = ew.divide(ew.maximum(ew.add(ew.subtract(end, start), 1), 1), count)
        which = ew.cast(counting(count, axis + 2, _RANK), boxes.dtype)
        ends = ew.floor(ew.multiply(which, pitch)), ew.MATH["ceil"](ew.multiply(ew.add(which, 1), pitch))
        first, stop = (ew.clip(ew.cast(ew.add(start, each), int64), 0, scalar(size)) for each in ends)
        steps = counting(_most(ew.subtract(stop, first)), axis, _RANK)
        indices.append(clamped(ew.minimum(ew.add(first, steps), ew.subtract(stop, 1)), size))
        filled.append(ew.less(first, stop))
    return reduce_taps("max", ew.where(ew.bit_and(*filled), _in_regions(x, images, indices), 0), _IMAGE_AXES)


def _round_away(x: Tensor) -> Tensor:
    """To the nearest whole number, with halves going away from zero."""
    return ew.multiply(ew.sign(x), ew.floor(ew.add(ew.absolute(x), 0.5)))


def crop_and_resize(x: Tensor, boxes: Tensor, images: Tensor, size: Shape, is_linear: bool, outside: float) -> Tensor:
    """For each box, a grid of this `size` from corner to corner, sampled from its entry of `images`.

    A box is (top, left, bottom, right), where 0 and 1 are the centres of the outer pixels. Beyond those lies `outside`.
    """
    spatial_rank(x, 2)
    count = shaped(boxes, "rois", None, 4).shape[0]
    images = bounded(shaped(images, "batch_indices", count), "batch_indices", x.shape[0] - 1)
    require(all_at_least(1, size), "cannot resize a crop to ", size)
    wide, boxes = precise(x, boxes)

    def places_along(side: int) -> Tensor:
        """In pixels, with the axes [box, row, column]."""
        first, last = (with_shape(narrow(boxes, 1, column, 1), (count, 1, 1)) for column in (side, side + 2))
        span = number(x.shape[2 + side] - 1, boxes)
        steps = sizes.maximum(size[side], 1) - 1
        at = counting(steps + 1, 1 + side, 3)
        stride = ew.divide(ew.multiply(ew.subtract(last, first), span), number(sizes.maximum(steps, 1), boxes))
        places = ew.add(ew.multiply(first, span), ew.multiply(ew.cast(at, boxes.dtype), stride))
        # The last place is computed by itself, so that rounding cannot push it off the image. A lone one is central.
        end = ew.where(ew.equal(scalar(steps), 0), ew.multiply(ew.add(first, last), 0.5), last)
        return ew.where(ew.equal(at, scalar(steps)), ew.multiply(end, span), places)

    places = [places_along(0), places_along(1)]
    # Halves go up here, whereas `sample` would send them to the even neighbour.
    sampled = places if is_linear else [ew.floor(ew.add(place, 0.5)) for place in places]
    y = sample(wide, sampled, "linear" if is_linear else "nearest", "edge", images)
    for place, extent in zip(places, x.shape[2:]):
        is_inside = ew.bit_and(ew.less_equal(0, place), ew.less_equal(place, number(extent - 1, place)))
        y = ew.where(unsqueeze(is_inside, [1]), y, outside)
    return ew.cast(y, x.dtype)
