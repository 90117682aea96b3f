"""Converters for resizing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.registry import converts, one_of, sizes_from
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, float32, int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import resampling
from dynvm.ops.builder import Tensor, constant, only_element, require, scalar
from dynvm.ops.conditions import (
    all_at_least,
    between,
    same_shape,
)
from dynvm.ops.operands import entry, vector
from dynvm.ops.primitive import axes_of
from dynvm.ops.resampling import Stretch, as_float

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_SIMPLE = 256  # a scale whose denominator is at most this gives its size by integer arithmetic


def _read_count(count: Tensor, axis: int) -> Size:
    """A size that was computed as a float."""
    read = only_element(ew.cast(count, int64))
    require(between(0, read, sizes.MAX_DIM), f"the scale for axis {axis} is not positive, or is too large")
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
    require(all_at_least(0, counts), "cannot resize to ", counts, ": a size is negative")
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
    rounded = (_read_count(ew.add(ew.multiply(scale, as_float(each.size)), 0.5), each.axis) for each in stretches)
    return _unless_same_shape([Stretch(each.axis, each.size, n, scale) for each, n in zip(stretches, rounded)])


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Stretch]:
    scales = vector(scales, len(axes), "scales")
    stretches = [_by_scale(axis, x.shape[axis], ew.cast(entry(scales, i), float32)) for i, axis in enumerate(axes)]
    return _unless_same_shape(stretches)


def _unless_same_shape(stretches: list[Stretch]) -> list[Stretch]:
    """As in ONNX Runtime and PyTorch, scales that change no size leave the values as they are too."""
    same = same_shape([each.size for each in stretches], [each.count for each in stretches])
    if same == 0:
        return stretches
    return [
        each if each.factor else attrs.evolve(each, scale=ew.where(scalar(same, bool_), 1, each.scale))
        for each in stretches
    ]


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
        stretches = _by_counts(x, chosen, sizes_from(vector(counts, len(chosen), "sizes")), policy)
    elif scales is not None and scales.size != 0:
        stretches = _by_scales(x, chosen, scales)
    else:
        raise ModelError("Resize needs either scales or sizes, but has neither")
    if crops := transform == "tf_crop_and_resize":
        if roi is None:
            raise ModelError("tf_crop_and_resize needs the input roi")
        roi = vector(roi, 2 * len(chosen), "roi")
        ends = [ew.cast(entry(roi, i), float32) for i in range(2 * len(chosen))]
        stretches = [attrs.evolve(each, region=ends) for each, ends in zip(stretches, zip(ends, ends[len(chosen) :]))]
    if one_of(mode, "mode", "nearest", "linear", "cubic") == "nearest":
        one_of(antialias, "in nearest mode, antialias", 0)
        rounding = one_of(nearest_mode, "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        y = resampling.resize_nearest(x, stretches, transform, rounding)
    else:
        cubic = cubic_coeff_a if mode == "cubic" else None
        y = resampling.resize_smoothly(x, stretches, transform, cubic, bool(exclude_outside), bool(antialias))
    return resampling.extrapolate(y, stretches, extrapolation_value) if crops else y
