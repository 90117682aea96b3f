"""Converters for operators that read or write images at computed places."""

import functools
from typing import Any

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.converters.convolution import geometry
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.frontend.onnx.shape_arguments import exactly, listed
from dynvm.frontend.onnx.windows import per_axis
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, float64, int64
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import sampling, views
from dynvm.ops.builder import Tensor, apply, current, require, scalar
from dynvm.ops.conditions import all_at_least
from dynvm.ops.creation import full, positions
from dynvm.ops.indexing import Lookup, ScatterND
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import shaped, widened
from dynvm.ops.primitive import common_dtype
from dynvm.ops.sampling import counting, number
from dynvm.shape_funcs.windows import transposed_extent


def _precise(*inputs: Tensor) -> list[Tensor]:
    """In one dtype, which is fine enough for a place in an image."""
    wide = any(x.dtype.bits > (32 if x.dtype.is_float else 16) for x in inputs)
    return [ew.cast(x, float64 if wide else float32) for x in inputs]


def _spatial_rank(x: Tensor, wanted: int | None = None) -> int:
    if x.ndim < 3 or x.ndim - 2 != (wanted or x.ndim - 2):
        raise ShapeError(
            f"expected a batch, channels and {wanted or 'some'} more axes, but the shape is {list(x.shape)}"
        )
    return x.ndim - 2


def _positive(values: Any, what: str) -> None:
    require(all_at_least(1, values), f"{what} must be positive, but is ", tuple(values))


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    rank = 3 if current().decide(sizes.equal(size.size, 5)) else 2
    batch, _, *image = exactly(size, "sizes", rank + 2)
    require(sizes.less_equal(0, sizes.minimum(*image)), "the image cannot have the size ", tuple(image))
    (matrix,) = widened(shaped(theta, "theta", batch, rank, rank + 1))
    *factors, grid = (views.unsqueeze(views.pick(matrix, 2, n), range(1, rank + 1)) for n in range(rank + 1))
    for axis, (extent, factor) in enumerate(zip(image, reversed(factors))):
        doubled = ew.multiply(positions((*image, 1), axis), 2)
        span = sizes.maximum(extent - 1, 1) if align_corners else extent
        offsets = ew.cast(ew.subtract(doubled, scalar(extent - 1)), matrix.dtype)
        grid = ew.add(grid, ew.multiply(ew.divide(offsets, ew.cast(scalar(span), matrix.dtype)), factor))
    return ew.cast(grid, theta.dtype)


@converts("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, opset: int, align_corners: int = 0, mode: str = "", padding_mode: str = "zeros"
) -> Tensor:
    prefix, rank = "bi" * (opset < 20), _spatial_rank(x)
    mode = one_of(mode or f"{prefix}linear", "mode", f"{prefix}linear", "nearest", f"{prefix}cubic").removeprefix("bi")
    paddings = {"zeros": "zeros", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    outside = paddings[one_of(padding_mode, "padding_mode", *paddings)]
    if grid.ndim != x.ndim:
        raise ShapeError(f"the grid {list(grid.shape)} and the images {list(x.shape)} differ in rank")
    common_dtype("a grid", grid, kinds=ew.FLOATS)
    points = grid.shape[1:-1]
    grid = views.with_shape(
        shaped(grid, "the grid", x.shape[0], *points, rank), (x.shape[0], sizes.product(points), rank)
    )
    images, grid = (x, *_precise(grid)) if mode == "nearest" else _precise(x, grid)

    def place(axis: int) -> Tensor:
        shifted, size = ew.add(views.pick(grid, 2, x.ndim - 1 - axis), 1), x.shape[axis]
        if align_corners:
            return ew.multiply(ew.divide(shifted, 2), number(size - 1, grid))
        return ew.divide(ew.subtract(ew.multiply(shifted, number(size, grid)), 1), 2)

    y = sampling.sample(images, [place(axis) for axis in range(2, x.ndim)], mode, outside)
    return views.with_shape(ew.cast(y, x.dtype), x.shape[:2] + points)


@converts("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    one_of(coordinate_transformation_mode, "coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    shifts = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    peaks, bins = one_of(mode, "mode", "avg", "max") == "max", (output_height, output_width)
    _spatial_rank(x, 2)
    _positive(bins, "the output's height and width")
    if sampling_ratio < 0:
        raise ModelError(f"sampling_ratio is {sampling_ratio}, but cannot be negative")
    dtype = common_dtype("RoiAlign", x, rois, kinds=ew.FLOATS)
    x, boxes = _precise(x, shaped(rois, "rois", batch_indices.size, 4))
    boxes = ew.subtract(ew.multiply(boxes, spatial_scale), 0.5 * shifts)
    y = sampling.align_regions(x, batch_indices, boxes, bins, sampling_ratio, None if shifts else 1, peaks)
    return ew.cast(y, dtype)


@converts("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Tensor:
    common_dtype("MaxRoiPool", x, rois, kinds=ew.FLOATS)
    bins = per_axis(pooled_shape or [0], _spatial_rank(x, 2), "pooled_shape")
    (rois,) = _precise(shaped(rois, "rois", None, 5))
    boxes = sampling.round_away(ew.multiply(views.narrow(rois, 1, 1, 4), spatial_scale))
    return sampling.pool_regions(x, ew.cast(views.narrow(rois, 1, 0, 1), int64), boxes, bins)


def _window_counts(shape: Shape, window: Shape, strides: Any, dilations: Any, pads: Any) -> Shape:
    spans = [n + a + b - d * (k - 1) for n, k, d, a, b in zip(shape, window, dilations, pads, pads[len(shape) :])]
    require(all_at_least(1, spans), "the window ", window, " exceeds the image ", shape)
    return tuple(sizes.maximum(span - 1, 0) // stride + 1 for span, stride in zip(spans, strides))


def _share(count: Size, groups: int, what: str) -> Size:
    require(sizes.equal(count % groups, 0), count, f" {what} cannot make {groups} groups")
    return count // groups


@converts("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    """The windows are sampled into columns, which the filters then multiply."""
    strides, dilations = geometry(x, w, kernel_shape, strides, dilations, group)
    _positive([offset_group], "offset_group")
    dtype, rank = common_dtype("DeformConv", x, w, offset, kinds=ew.FLOATS), x.ndim - 2
    (batch, channels), filters, window = x.shape[:2], w.shape[0], w.shape[2:]
    w = shaped(w, "W", filters, _share(channels, group, "channels"), *window)
    pads = per_axis(pads, 2 * rank, "pads", least=0)
    counts, taps = _window_counts(x.shape[2:], window, strides, dilations, pads), sizes.product(window)
    x, w, offset = _precise(x, w, shaped(offset, "offset", batch, offset_group * taps * rank, *counts))
    images, points = batch * offset_group, sizes.product(counts)
    offset = views.with_shape(offset, (images, *window, rank, *counts))

    def place(axis: int) -> Tensor:
        tap = ew.multiply(counting(window[axis], 1 + axis, offset.ndim), dilations[axis])
        start = ew.subtract(
            ew.multiply(counting(counts[axis], 2 + rank + axis, offset.ndim), strides[axis]), pads[axis]
        )
        moved = ew.add(views.narrow(offset, 1 + rank, axis, 1), ew.cast(ew.add(start, tap), x.dtype))
        return views.with_shape(moved, (images, taps * points))

    x = views.with_shape(x, (images, _share(channels, offset_group, "channels"), *x.shape[2:]))
    columns = sampling.sample(x, [place(axis) for axis in range(rank)], "linear", "zeros")
    if mask is not None:
        mask = ew.cast(shaped(mask, "the mask", batch, offset_group * taps, *counts), x.dtype)
        columns = ew.multiply(columns, views.with_shape(mask, (images, 1, taps * points)))
    depth = w.shape[1] * taps
    w = views.with_shape(w, (group, _share(filters, group, "filters"), depth))
    y = views.with_shape(matmul(w, views.with_shape(columns, (batch, group, depth, points))), (batch, filters, *counts))
    if bias is not None:
        y = ew.add(y, views.unsqueeze(ew.cast(shaped(bias, "the bias", filters), y.dtype), range(1, rank + 1)))
    return ew.cast(y, dtype)


@converts("Col2Im")
def col2im(
    x: Tensor, image_shape: Tensor, block_shape: Tensor, *, dilations: Any = None, pads: Any = None, strides: Any = None
) -> Tensor:
    """Each pixel sums what the blocks that cover it hold there, so no two threads write one place."""
    image = listed(image_shape, "sizes of the image")
    if x.ndim != 3 or not image:
        raise ShapeError(f"Col2Im needs the axes [batch, channels * block, blocks] and an image, not {list(x.shape)}")
    rank, block = len(image), exactly(block_shape, "sizes of the block", len(image))
    _positive(block, "block_shape")
    require(all_at_least(0, image), "image_shape has a negative size: ", image)
    image, block = (tuple(sizes.maximum(n, least) for n in each) for each, least in ((image, 0), (block, 1)))
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    pads = per_axis(pads, 2 * rank, "pads", least=0)
    counts, channels = _window_counts(image, block, strides, dilations, pads), x.shape[1] // sizes.product(block)
    x = shaped(x, "the input", None, channels * sizes.product(block), sizes.product(counts))
    x = views.with_shape(x, (x.shape[0], channels, *block, *counts))
    indices, covers = [counting(size, axis, x.ndim) for axis, size in enumerate(x.shape[: 2 + rank])], []
    for axis, (size, stride, count) in enumerate(zip(image, strides, counts)):
        pixel = ew.add(counting(size, 2 + rank + axis, x.ndim), pads[axis])
        start = ew.subtract(pixel, ew.multiply(indices[2 + axis], dilations[axis]))
        indices.append(ew.clip(ew.divide(start, stride), 0, scalar(count - 1)))
        covers.append(ew.equal(ew.multiply(indices[-1], stride), start))
    terms = functools.reduce(lambda terms, covered: ew.where(covered, terms, 0), covers, apply(Lookup(), x, *indices))
    return sampling.reduce_taps("max" if x.dtype.kind == "bool" else "add", terms, range(2, 2 + rank))


@converts("MaxUnpool")
def max_unpool(
    x: Tensor, indices: Tensor, shape: Any = None, *, kernel_shape: list[int], pads: Any = None, strides: Any = None
) -> Tensor:
    rank = _spatial_rank(x)
    window, strides = per_axis(kernel_shape or [0] * rank, rank, "kernel_shape"), per_axis(strides, rank, "strides")
    pads = per_axis(pads, 2 * rank, "pads", least=0)
    axes = zip(x.shape[2:], window, strides, pads, pads[rank:])
    whole = x.shape[:2] + tuple(transposed_extent(n, k, stride) - a - b for n, k, stride, a, b in axes)
    whole = whole if shape is None else exactly(shape, "sizes of the output", x.ndim)
    require(all_at_least(0, whole), "cannot unpool to ", whole, ": a size is negative")
    whole = tuple(sizes.maximum(n, 0) for n in whole)
    places = views.with_shape(shaped(indices, "indices", *x.shape), (x.size, 1))
    zeros = views.flat(full(whole, 0, x.dtype))
    return views.with_shape(apply(ScatterND(1), zeros, places, views.flat(x)), whole)
