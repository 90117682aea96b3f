"""Converters for `interpolate`.

Places are computed as PyTorch's CPU kernels compute them, by multiplying with a rounded step, since that decides which
neighbour is the nearest. A scale factor, where there is one, gives the step; otherwise the two sizes do.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import FUNCTIONS, as_size, as_tensor, fixed
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, float32, float64, int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import resampling
from dynvm.ops.builder import Tensor, apply, constant, require, scalar
from dynvm.ops.conditions import all_at_least
from dynvm.ops.creation import positions
from dynvm.ops.operands import checked_count

_MOST_EXACT_DENOMINATOR = 1 << 10  # of a factor whose product with any real size is exact in float64
_SMALL_IMAGE = 128  # Up to this height plus width of the result, PyTorch has another kernel for the nearest neighbour.

Sizes = Sequence[Size] | None
Scales = Sequence[float] | float | None  # The "vec" overloads have one list, and the others an argument for each axis.


@attrs.frozen
class _Axis:
    """How axis `number` goes from `size` to `count`."""

    number: int
    size: Size
    count: Size
    factor: float | None

    def step(self, dtype: DType, align_corners: bool = False) -> Tensor:
        """How far apart the outputs lie in the input."""
        if align_corners:
            span = sizes.select(sizes.less(1, self.count), self.size - 1, 0)
            return ew.divide(as_tensor(span, dtype), as_tensor(sizes.maximum(self.count - 1, 1), dtype))
        if self.factor:
            return constant(1 / self.factor, dtype)
        return ew.divide(as_tensor(self.size, dtype), as_tensor(self.count, dtype))

    @property
    def repeats(self) -> int | None:
        """How many outputs in a row have the same nearest neighbour, if that is known and is the same everywhere."""
        times = self.count // self.size
        if not isinstance(times, int) or times * self.size != self.count or self.factor not in (None, times):
            return None
        return times if np.float32(times) * np.float32(1 / times) == 1 else None


def _scaled(size: Size, factor: float) -> Size:
    numerator, denominator = float(factor).as_integer_ratio()
    if denominator <= _MOST_EXACT_DENOMINATOR:
        return size * numerator // denominator
    return checked_count(as_size(FUNCTIONS["int"](FUNCTIONS["mul"](size, factor))), "a scaled size")


def _axes(x: Tensor, output_size: Sizes, scales: Sequence[Scales]) -> list[_Axis]:
    image = x.shape[2:]
    listed = [each for given in scales for each in (given if isinstance(given, Sequence) else [given])]
    factors = [fixed(each, "a scale factor") for each in listed if each is not None]
    counts = output_size or [_scaled(size, factor) for size, factor in zip(image, factors, strict=True)]
    require(all_at_least(1, [*image, *counts]), "cannot resize ", x.shape, " to ", tuple(counts), ": an axis is empty")
    own_factors = listed if factors else [None] * len(image)
    return [_Axis(number, *each) for number, each in enumerate(zip(image, counts, own_factors), 2)]


def _nearest(x: Tensor, axes: Sequence[_Axis], exact: bool) -> Tensor:
    is_small = sizes.less_equal(sum(axis.count for axis in axes), _SMALL_IMAGE) if len(axes) == 2 else 0

    def rounded_down(axis: _Axis, dtype: DType) -> Tensor:
        at = positions([axis.count], 0, dtype)
        return ew.cast(ew.cast(ew.multiply(ew.add(at, 0.5) if exact else at, axis.step(dtype)), float32), int64)

    def neighbours(axis: _Axis) -> Tensor:
        """The kernel for small images computes in float32, and ignores the factor if a size stays or doubles."""
        if_small = rounded_down(axis, float32)
        for times in (1, 2) if axis.factor and not exact else ():
            is_multiple = scalar(sizes.equal(axis.count, times * axis.size), bool_)
            if_small = ew.where(is_multiple, ew.divide(positions([axis.count], 0), times), if_small)
        otherwise = rounded_down(axis, float64 if x.dtype is float64 else float32)
        return ew.where(scalar(is_small, bool_), if_small, otherwise)

    if picked := [axis for axis in axes if not axis.repeats]:
        x = apply(resampling.Pick(tuple(axis.number for axis in picked)), x, *map(neighbours, picked))
    repeats = (1, 1, *(axis.repeats or 1 for axis in axes))
    return apply(resampling.Magnify(repeats), x) if max(repeats) > 1 else x


def _smooth(x: Tensor, axes: Sequence[_Axis], align_corners: bool, cubic: float | None, antialias: bool) -> Tensor:
    if not x.dtype.is_float:
        raise UnsupportedError(f"only the nearest modes can resize {x.dtype}\n  hint: cast it to float32 first")
    dtype = x.dtype.wide
    # The last axis needs gathers, so it goes first, while a growing tensor is smallest.
    for axis in reversed(axes):
        at = positions([axis.count], 0, dtype)
        step = axis.step(dtype, align_corners)
        if align_corners and not antialias:
            places = ew.multiply(at, step)
        else:
            places = ew.subtract(ew.multiply(ew.add(at, 0.5), step), 0.5)
        if antialias or cubic is None:  # These leave an axis as it is if its size stays, whatever the factor.
            stays = scalar(sizes.equal(axis.size, axis.count), bool_)
            places = ew.where(stays, at, places)
            step = ew.where(stays, 1, step)
        sharpness = ew.divide(1, ew.maximum(step, 1)) if antialias else None
        x = resampling.interpolate(x, axis.number, places, cubic, sharpness, exclude_outside=antialias)
    return x


def _nearest_mode(name: str, exact: bool) -> None:
    @converts(name, f"{name}.vec")
    def convert(x: Tensor, output_size: Sizes, *scales: Scales) -> Tensor:
        return _nearest(x, _axes(x, output_size, scales), exact)


def _smooth_mode(name: str, cubic: float | None = None, antialias: bool = False) -> None:
    @converts(name, f"{name}.vec")
    def convert(x: Tensor, output_size: Sizes, align_corners: bool, *scales: Scales) -> Tensor:
        return _smooth(x, _axes(x, output_size, scales), align_corners, cubic, antialias)


for _rank in 1, 2, 3:
    _nearest_mode(f"upsample_nearest{_rank}d", exact=False)
    _nearest_mode(f"_upsample_nearest_exact{_rank}d", exact=True)
_smooth_mode("upsample_linear1d")
_smooth_mode("upsample_bilinear2d")
_smooth_mode("upsample_trilinear3d")
_smooth_mode("upsample_bicubic2d", cubic=-0.75)
_smooth_mode("_upsample_bilinear2d_aa", antialias=True)
_smooth_mode("_upsample_bicubic2d_aa", cubic=-0.5, antialias=True)
