"""Converters for operators that work by position: padding, pooling, resizing, blocks and masks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.onnx import shape_arguments
from dynvm.frontend.onnx.registry import converts, one_of, sizes_from
from dynvm.frontend.onnx.shape_arguments import checked_axes, exactly, listed
from dynvm.frontend.onnx.windows import padding_for, per_axis
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, int64
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import padding, reductions, resampling, views
from dynvm.ops.builder import Tensor, apply, constant, only_element, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.pooling import LocatePeaks, Pool
from dynvm.ops.primitive import axes_of, axis_of, common_dtype
from dynvm.ops.resampling import Stretch, as_float
from dynvm.shape_funcs.common import with_axis

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_SIMPLE = 256  # a scale whose denominator is at most this gives its size by integer arithmetic


def _vector(x: Tensor, length: int, what: str) -> Tensor:
    require(sizes.equal(x.size, length), f"{what} must have {length} entries, but its shape is ", x.shape)
    return views.with_shape(x, (length,))


def _entry(vector: Tensor, position: int) -> Tensor:
    """One element, as a constant if it is one: exporters often join constants to computed numbers."""
    if vector.data is not None:
        return constant(vector.data[position], vector.dtype)
    if isinstance(vector.op, views.Concat):
        rest = position
        for part in vector.inputs:
            if not isinstance(length := part.size, int):
                break
            if rest < length:
                return _entry(part, rest)
            rest -= length
    return views.with_shape(views.narrow(vector, 0, position, 1), ())


# Padding


@converts("Pad")
def pad(
    x: Tensor, pads: Any, filler: Any = None, axes: Any = None, *, mode: str = "constant", value: float = 0
) -> Tensor:
    one_of(mode, "mode", "constant", "reflect", "edge", "wrap")
    if axes is None:
        chosen: Shape = tuple(range(x.ndim))
    elif isinstance(pads.size, int):
        chosen = checked_axes(exactly(axes, "axes", pads.size // 2), x.ndim)
    else:
        chosen = checked_axes(listed(axes, "axes", x.ndim), x.ndim)
    counts, count = exactly(pads, "pads", 2 * len(chosen)), len(chosen)
    before, after = (shape_arguments.per_axis(chosen, side, [0] * x.ndim) for side in (counts[:count], counts[count:]))
    if filler is None or filler.size == 0 or mode != "constant":
        filler = ew.cast(constant(value, float32), x.dtype) if value else None
    return padding.pad(x, before, after, mode, filler and views.reshape(filler, ()))


# Pooling


def _spatial_axes(x: Tensor) -> range:
    if x.ndim < 3:
        raise ShapeError(
            f"pooling needs a batch, channels and at least one more axis, but the shape is {list(x.shape)}"
        )
    return range(2, x.ndim)


def _pool(
    statistic: str, x: Tensor, kernel_shape: Any, strides: Any, dilations: Any, auto_pad: str, pads: Any, ceil_mode: int
) -> Pool:
    rank = len(_spatial_axes(x))
    if not kernel_shape:
        raise ModelError("kernel_shape is empty")
    window, strides = per_axis(kernel_shape, rank, "kernel_shape"), per_axis(strides, rank, "strides")
    dilations = per_axis(dilations, rank, "dilations")
    before, after = padding_for(x.shape[2:], window, strides, dilations, auto_pad, pads)
    steps = ((1, 1, *window), (1, 1, *strides), (1, 1, *dilations))
    return Pool(statistic, *steps, (0, 0, *before), (0, 0, *after), bool(ceil_mode))


@converts("MaxPool")
def max_pool(
    x: Tensor,
    *,
    outputs: int,
    kernel_shape: list[int],
    strides: Any = None,
    dilations: Any = None,
    auto_pad: str = "NOTSET",
    pads: Any = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Tensor]:
    pool = _pool("max", x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    locate, peaks = LocatePeaks(pool, bool(one_of(storage_order, "storage_order", 0, 1))), apply(pool, x)
    return [peaks, apply(locate, x, peaks)] if outputs > 1 else [peaks]


@converts("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: Any = None,
    dilations: Any = None,
    auto_pad: str = "NOTSET",
    pads: Any = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    if count_include_pad and ceil_mode and max(dilations or [1]) > 1:
        raise UnsupportedError(
            "count_include_pad together with ceil_mode and dilations is not supported"
            "\n  hint: ONNX's tests and ONNX Runtime differ on what the last window divides by; pad explicitly"
        )
    statistic = "padded_mean" if count_include_pad else "mean"
    return apply(_pool(statistic, x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode), x)


def _lp_norm(x: Tensor, p: int, total: Any) -> Tensor:
    if p < 1:
        raise ModelError(f"p is {p}, but must be at least 1")
    summed = total(ew.power(ew.absolute(x), constant(p, common_dtype("an Lp pool", x, kinds=ew.FLOATS))))
    return ew.sqrt(summed) if p == 2 else ew.power(summed, constant(1 / p, x.dtype.wide))


@converts("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: Any = None,
    dilations: Any = None,
    auto_pad: str = "NOTSET",
    pads: Any = None,
    ceil_mode: int = 0,
    p: int = 2,
) -> Tensor:
    pool = _pool("sum", x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    return _lp_norm(x, p, functools.partial(apply, pool))


converts("GlobalAveragePool")(lambda x: reductions.mean(x, _spatial_axes(x)))
converts("GlobalMaxPool")(lambda x: reductions.reduce("max", x, _spatial_axes(x)))


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _lp_norm(x, p, lambda powers: reductions.reduce("add", powers, _spatial_axes(x)))


@converts("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if x.ndim < 2 or size < 1:
        raise ShapeError(f"LRN needs channels and a positive size, but the shape is {list(x.shape)} and size is {size}")
    dtype = common_dtype("LRN", x, kinds=ew.FLOATS)
    wide = x if dtype.bits >= 32 else ew.cast(x, float32)
    ones, zeros = (1,) * x.ndim, (0,) * x.ndim
    # One window too many, so that there is one even without channels.
    before, after = with_axis(zeros, 1, (size - 1) // 2), with_axis(zeros, 1, size // 2 + 1)
    sums = apply(Pool("sum", with_axis(ones, 1, size), ones, ones, before, after), ew.multiply(wide, wide))
    energy = ew.add(ew.multiply(views.narrow(sums, 1, 0, x.shape[1]), alpha / size), bias)
    if bias > 0 and alpha >= 0 and beta:  # the energy has a logarithm, which is quicker than a power
        return ew.cast(ew.multiply(wide, ew.exp(ew.multiply(ew.log(energy), -beta))), dtype)
    return ew.cast(ew.divide(wide, ew.power(energy, constant(beta, wide.dtype))), dtype)


# Resizing


def _read_count(count: Tensor, axis: int) -> Size:
    """A size that was computed as a float."""
    read = only_element(ew.cast(count, int64))
    valid = sizes.minimum(sizes.less_equal(0, read), sizes.less_equal(read, sizes.MAX_DIM))
    require(valid, f"the scale for axis {axis} is not positive, or is too large")
    return sizes.minimum(sizes.maximum(read, 0), sizes.MAX_DIM)


def _by_scale(axis: int, size: Size, scale: Tensor) -> Stretch:
    if scale.data is not None:
        if not 0 < (value := scale.data.item()) < 1 << 31:
            raise ShapeError(f"the scale for axis {axis} is not positive, or is too large: {value}")
        above, below = value.as_integer_ratio()
        if below <= _SIMPLE:
            return Stretch(axis, size, size * above // below, scale, above if below == 1 else None)
        if isinstance(size, int):
            return Stretch(axis, size, math.floor(np.float32(size) * np.float32(value)), scale)
    count = _read_count(ew.where(ew.less(0, scale), ew.multiply(as_float(size), scale), -1), axis)
    return Stretch(axis, size, count, scale)


def _by_counts(x: Tensor, axes: Sequence[int], counts: Sequence[Size], policy: str) -> list[Stretch]:
    require(
        sizes.minimum(1, *(sizes.less_equal(0, n) for n in counts)), "cannot resize to ", counts, ": a size is negative"
    )
    stretches = []
    for axis, count in zip(axes, counts):
        size = x.shape[axis]
        scale = ew.where(ew.equal(scalar(size), 0), 1, ew.divide(as_float(count), as_float(size)))
        factor = sizes.floordiv(count, size)
        whole = factor if isinstance(factor, int) and factor > 0 and factor * size == count else None
        stretches.append(Stretch(axis, size, count, scale, whole))
    if policy == "stretch":
        return stretches
    scale = functools.reduce(ew.minimum if policy == "not_larger" else ew.maximum, (each.scale for each in stretches))
    return [
        Stretch(
            each.axis, each.size, _read_count(ew.add(ew.multiply(scale, as_float(each.size)), 0.5), each.axis), scale
        )
        for each in stretches
    ]


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Stretch]:
    scales = _vector(scales, len(axes), "scales")
    return [_by_scale(axis, x.shape[axis], ew.cast(_entry(scales, i), float32)) for i, axis in enumerate(axes)]


@converts("Upsample")
def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    stretches = _by_scales(x, range(x.ndim), scales if isinstance(scales, Tensor) else constant(scales, float32))
    if one_of(mode, "mode", "nearest", "linear") == "nearest":
        return resampling.resize_nearest(x, stretches, "asymmetric", "by_direction")
    return resampling.resize_smoothly(x, stretches, "asymmetric")


@converts("Resize")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    counts: Any = None,
    *,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    if opset < 11:
        return upsample(x, roi, mode=mode)  # the second input is then the scales
    transform = one_of(coordinate_transformation_mode, "coordinate_transformation_mode", *_TRANSFORMS)
    policy = one_of(keep_aspect_ratio_policy, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    chosen = axes_of(axes or range(x.ndim), x.ndim)
    if counts is not None and counts.size != 0:
        if scales is not None:
            require(sizes.equal(scales.size, 0), "Resize takes either scales or sizes, but has both")
        stretches = _by_counts(x, chosen, sizes_from(_vector(counts, len(chosen), "sizes")), policy)
    elif scales is not None and scales.size != 0:
        stretches = _by_scales(x, chosen, scales)
    else:
        raise ModelError("Resize needs either scales or sizes, but has neither")
    if crops := transform == "tf_crop_and_resize":
        if roi is None:
            raise ModelError("tf_crop_and_resize needs the input roi")
        roi = _vector(roi, 2 * len(chosen), "roi")
        ends = [ew.cast(_entry(roi, i), float32) for i in range(2 * len(chosen))]
        stretches = [attrs.evolve(each, region=ends) for each, ends in zip(stretches, zip(ends, ends[len(chosen) :]))]
    if one_of(mode, "mode", "nearest", "linear", "cubic") == "nearest":
        one_of(antialias, "in nearest mode, antialias", 0)
        rounding = one_of(nearest_mode, "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        y = resampling.resize_nearest(x, stretches, transform, rounding)
    else:
        cubic = cubic_coeff_a if mode == "cubic" else None
        y = resampling.resize_smoothly(x, stretches, transform, cubic, bool(exclude_outside), bool(antialias))
    return resampling.extrapolate(y, stretches, extrapolation_value) if crops else y


# Blocks


def _block_order(x: Tensor, blocksize: int, mode: str) -> list[int]:
    """The transposition from the axes of a tensor whose blocks lie in its channels to [n, c, h, row, w, column]."""
    if x.ndim != 4:
        raise ShapeError(f"moving blocks needs the axes [n, c, h, w], but the shape is {list(x.shape)}")
    if blocksize < 1:
        raise ModelError(f"blocksize is {blocksize}, but must be at least 1")
    return [0, 3, 4, 1, 5, 2] if one_of(mode, "mode", "DCR", "CRD") == "DCR" else [0, 1, 4, 2, 5, 3]


def _divided(x: Tensor, axis: int, divisor: int) -> Size:
    require(sizes.equal(x.shape[axis] % divisor, 0), f"axis {axis} of ", x.shape, f" is no multiple of {divisor}")
    return x.shape[axis] // divisor


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    order, channels = _block_order(x, blocksize, mode), _divided(x, 1, blocksize**2)
    n, _, h, w = x.shape
    spread = (n, channels, h, blocksize, w, blocksize)
    blocks = views.transpose(views.with_shape(x, [spread[order.index(axis)] for axis in range(6)]), order)
    return views.with_shape(blocks, (n, channels, h * blocksize, w * blocksize))


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    order, h, w = _block_order(x, blocksize, mode), _divided(x, 2, blocksize), _divided(x, 3, blocksize)
    n, channels, *_ = x.shape
    spread = views.with_shape(x, (n, channels, h, blocksize, w, blocksize))
    blocks = views.transpose(spread, [order.index(axis) for axis in range(6)])
    return views.with_shape(blocks, (n, channels * blocksize**2, h, w))


# Masks


@converts("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"Trilu needs a matrix, but the shape is {list(x.shape)}")
    diagonals = ew.subtract(positions(x.shape[-2:], 1), positions(x.shape[-2:], 0))
    limit = constant(0, int64) if k is None else views.reshape(k, ())
    return ew.where(ew.less_equal(limit, diagonals) if upper else ew.less_equal(diagonals, limit), x, 0)


@converts("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    axis = axis_of(axis, indices.ndim + 1)
    if depth.data is not None and depth.dtype.is_float and (abs(depth.data) <= sizes.MAX_DIM).all():
        depth = constant(depth.data, int64)  # a cast would hide the size until run time
    count = only_element(ew.cast(depth, int64))
    valid = sizes.minimum(sizes.less_equal(0, count), sizes.less_equal(count, sizes.MAX_DIM))
    require(valid, "the depth of OneHot cannot be ", count)
    count = sizes.maximum(count, 0)
    hot = ew.cast(views.unsqueeze(indices, [axis]), int64)
    if opset >= 11:
        hot = ew.where(ew.less(hot, 0), ew.add(hot, scalar(count)), hot)
    values, classes = _vector(values, 2, "values"), positions([count] * hot.ndim, axis)
    return ew.where(ew.equal(hot, classes), _entry(values, 1), _entry(values, 0))
