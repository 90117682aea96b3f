"""How resizing maps each axis: its new size, its scale, and where each output lies in the input.

All of it is computed in float32 and in ONNX Runtime's order, so that ties round the same way.
"""

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from dynvm.errors import ShapeError
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, float32, float64, int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, constant, only_element, require, scalar
from dynvm.ops.conditions import all_at_least, between, same_shape
from dynvm.ops.creation import positions
from dynvm.ops.operands import entry, vector

# A scale with a denominator up to this, such as 1.5 or 0.25, was meant exactly, and gives its size by integer
# arithmetic. One with a larger is taken for a rounded fraction, whose product with the size must round as a float does.
_MOST_EXACT_DENOMINATOR = 256


def as_float(size: Size) -> Tensor:
    return constant(size, float32) if isinstance(size, int) else ew.cast(scalar(size), float32)


@attrs.frozen
class Stretch:
    """How `axis` goes from `size` to `count`. `scale` and the ends of `region` are float32 of rank 0."""

    axis: int
    size: Size
    count: Size
    scale: Tensor
    factor: int | None = None  # the scale, if it is known to be whole
    region: tuple[Tensor, Tensor] | None = None  # the part to resample, as fractions of the axis

    def coordinates(self, transform: str) -> Tensor:
        """Where each output lies in the input, under one of ONNX's `coordinate_transformation_mode`s."""
        at = positions([self.count], 0, float32)
        span = as_float(self.size - 1)
        steps = as_float(self.count - 1)
        single = ew.equal(scalar(self.count), 1)
        if self.region:
            start, end = self.region
            moved = ew.divide(ew.multiply(ew.multiply(at, ew.subtract(end, start)), span), steps)
            middle = ew.multiply(ew.multiply(ew.add(start, end), 0.5), span)
            return ew.where(single, middle, ew.add(ew.multiply(start, span), moved))
        centres = ew.divide(ew.add(at, 0.5), self.scale)
        match transform:
            case "asymmetric":
                found = ew.divide(at, self.scale)
            case "align_corners":
                found = ew.where(single, 0, ew.divide(ew.multiply(at, span), steps))
            case "tf_half_pixel_for_nn":
                found = centres
            case "half_pixel":
                found = ew.subtract(centres, 0.5)
            case "pytorch_half_pixel":
                found = ew.where(single, 0, ew.subtract(centres, 0.5))
            case _:
                assert transform == "half_pixel_symmetric", transform
                kept = ew.divide(as_float(self.count), ew.multiply(self.scale, as_float(self.size)))
                offset = ew.cast(ew.multiply(ew.divide(as_float(self.size), 2), ew.subtract(1, kept)), float64)
                centres = ew.divide(ew.add(ew.cast(at, float64), 0.5), ew.cast(self.scale, float64))
                found = ew.cast(ew.subtract(ew.add(offset, centres), 0.5), float32)
        return ew.where(ew.equal(self.scale, 1), at, found)

    def repeats(self, transform: str, rounding: str) -> bool:
        """Whether the nearest neighbour of output `i` is `i // factor`."""
        if self.factor is None or self.region:
            return False
        if self.factor == 1 or rounding == "by_direction":
            return True
        if transform in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
            return rounding.startswith("round")
        if transform == "asymmetric" and (rounding, self.factor) == ("round_prefer_floor", 2):
            return True
        return transform in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"


def _read_count(count: Tensor, axis: int) -> Size:
    """A size that was computed as a float."""
    read = only_element(ew.cast(count, int64))
    require(between(0, read, sizes.MAX_DIM), f"the scale for axis {axis} is not positive, or is too large")
    return sizes.minimum(sizes.maximum(read, 0), sizes.MAX_DIM)


def _by_scale(axis: int, size: Size, scale: Tensor) -> Stretch:
    if scale.data is not None:
        if not 0 < (value := scale.data.item()) < 1 << 31:
            raise ShapeError(f"the scale for axis {axis} is not positive, or is too large: {value}")
        numerator, denominator = value.as_integer_ratio()
        if denominator <= _MOST_EXACT_DENOMINATOR:
            return Stretch(axis, size, size * numerator // denominator, scale, numerator if denominator == 1 else None)
        if isinstance(size, int):
            return Stretch(axis, size, math.floor(np.float32(size) * np.float32(value)), scale)
    count = _read_count(ew.where(ew.less(0, scale), ew.multiply(as_float(size), scale), -1), axis)
    return Stretch(axis, size, count, scale)


def by_counts(x: Tensor, axes: Sequence[int], counts: Sequence[Size], policy: str = "stretch") -> list[Stretch]:
    """Bring `axes` to the sizes `counts`.

    The policies "not_larger" and "not_smaller" keep the aspect ratio, so that the result fits in them or covers them.
    """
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


def by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Stretch]:
    """Multiply the size of each of `axes` by its scale, rounding down."""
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
