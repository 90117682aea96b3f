"""Linear quantisation, composed of elementwise operators. Scales divide exactly, and halves round to even."""

import attrs

from dynvm.errors import ModelError
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, float32, float64, int32, int64, uint8
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant, require
from dynvm.ops.conditions import same_shape
from dynvm.ops.primitive import axis_of
from dynvm.ops.reductions import reduce
from dynvm.ops.resampling import Magnify
from dynvm.shape_funcs.common import with_axis

_round = ew.MATH["round"]


def quantise(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`round(x / scale) + zero`, saturated in the dtype of `zero`."""
    return _nearest(ew.divide(x, scale), zero)


def _nearest(steps: Tensor, zero: Tensor) -> Tensor:
    steps = _round(steps)
    is_short = zero.dtype.bits < 32  # float32 holds such integers exactly
    if not is_short:
        steps = ew.cast(steps, float64)
    shifted = ew.clip(ew.add(steps, ew.cast(zero, steps.dtype)), zero.dtype.lowest, zero.dtype.highest)
    return ew.cast(ew.cast(shifted, int32) if is_short else shifted, zero.dtype)


def dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """`(x - zero) * scale`, in the dtype of `scale`."""
    if zero is not None:
        holds_difference = int32 if x.dtype.bits < 32 else int64
        wide = scale.dtype if x.dtype.is_float else holds_difference
        x = ew.subtract(ew.cast(x, wide), ew.cast(zero, wide))
    return ew.multiply(ew.cast(x, scale.dtype), scale)


def requantise(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    """The sums of a quantised product, times `factor` in float32, as quantised numbers with the zero point `zero`."""
    exact = ew.multiply(ew.cast(sums, float32), ew.cast(factor, float32))
    steps = exact if zero.dtype.is_float else _round(exact)
    return ew.cast(ew.add(steps, ew.cast(zero, float32)), zero.dtype, saturate=True)


def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in uint8, over a range that holds it and 0; then the scale and the zero point. An empty range has scale 1."""
    low = ew.minimum(reduce("min", x, range(x.ndim), keep=False), 0)
    high = ew.maximum(reduce("max", x, range(x.ndim), keep=False), 0)
    scale = ew.where(ew.equal(low, high), 1, ew.divide(ew.subtract(high, low), uint8.highest))
    zero = ew.cast(_round(ew.negative(ew.divide(low, scale))), uint8)
    return quantise(x, scale, zero), scale, zero


@attrs.frozen
class Granularity:
    """Which elements share a scale: all, if there is only one; else each slice along `axis`, or each `block` on it."""

    axis: int
    block: int = 0

    def spread(self, given: Tensor, what: str, x: Tensor) -> Tensor:
        """Scales or zero points, made to broadcast against `x`."""
        if self.block < 0:
            raise ModelError(f"block_size is {self.block}, but cannot be negative")
        if given.ndim <= 1 and given.size == 1:
            return views.with_shape(given, ())
        if not self.block and given.ndim == 1 and not -x.ndim <= self.axis < x.ndim:
            # The axis does not matter if the vector turns out to hold one number.
            require(sizes.equal(given.size, 1), f"axis {self.axis} is out of range for rank {x.ndim}")
            return views.with_shape(given, ())
        axis = axis_of(self.axis, x.ndim)
        length = x.shape[axis]
        problem = f"the {what} is ", given.shape, ", but an input of ", x.shape, " needs "
        if not self.block:
            fits = sizes.maximum(sizes.equal(given.size, length), sizes.equal(given.size, 1)) if given.ndim == 1 else 0
            require(fits, *problem, f"one number, or one for each entry of axis {axis}")
            return views.with_shape(given, (given.size, *[1] * (x.ndim - 1 - axis)))
        blocks = with_axis(x.shape, axis, sizes.ceildiv(length, self.block))
        require(same_shape(given.shape, blocks), *problem, blocks)
        repeated = apply(Magnify(with_axis((1,) * x.ndim, axis, self.block)), given)
        return views.narrow(repeated, axis, 0, length)


def quantise_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: DType,
    granularity: Granularity,
    precision: DType = float32,
    rounds_quotient: bool = False,
    saturate: bool = True,
) -> Tensor:
    """`x / scale + zero` in `dtype`, which is an integer or a narrow float. Only a float can decline to `saturate`.

    `x` and `scale` are first rounded to `precision`, and so is their quotient if `rounds_quotient`.
    """
    scale = granularity.spread(ew.rounded_to(scale, precision), "scale", x)
    if zero is not None:
        zero = granularity.spread(zero, "zero point", x)
    steps = ew.divide(ew.rounded_to(x, precision), scale)
    if rounds_quotient:
        steps = ew.rounded_to(steps, precision)
    if not dtype.is_float:
        return views.with_shape(_nearest(steps, zero or constant(0, dtype)), x.shape)
    if zero is not None:
        steps = ew.add(steps, ew.cast(zero, steps.dtype))
    return views.with_shape(ew.cast(steps, dtype, saturate), x.shape)


def dequantise_linear(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType, granularity: Granularity) -> Tensor:
    """`(x - zero) * scale` in the float `dtype`."""
    scale = granularity.spread(ew.cast(scale, dtype.wide), "scale", x)
    if zero is not None:
        zero = granularity.spread(zero, "zero point", x)
    return views.with_shape(ew.cast(dequantise(x, scale, zero), dtype), x.shape)
