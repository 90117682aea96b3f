"""Linear quantisation, composed of elementwise operators. Scales divide exactly, and halves round to even."""

from dynvm.ir.dtypes import float64, int32, int64, uint8
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor
from dynvm.ops.reductions import reduce

_round = ew.MATH["round"]


def quantise(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`round(x / scale) + zero`, saturated in the dtype of `zero`."""
    return nearest(ew.divide(x, scale), zero)


def nearest(steps: Tensor, zero: Tensor) -> Tensor:
    steps = _round(steps)
    narrow = zero.dtype.bits < 32  # float32 holds such integers exactly
    steps = steps if narrow else ew.cast(steps, float64)
    shifted = ew.clip(ew.add(steps, ew.cast(zero, steps.dtype)), zero.dtype.lowest, zero.dtype.highest)
    return ew.cast(ew.cast(shifted, int32) if narrow else shifted, zero.dtype)


def dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """`(x - zero) * scale`, in the dtype of `scale`."""
    if zero is not None:
        wide = scale.dtype if x.dtype.is_float else int32 if x.dtype.bits < 32 else int64
        x = ew.subtract(ew.cast(x, wide), ew.cast(zero, wide))
    return ew.multiply(ew.cast(x, scale.dtype), scale)


def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` in uint8, over a range that holds it and 0; then the scale and the zero point. An empty range has scale 1."""
    low = ew.minimum(reduce("min", x, range(x.ndim), keep=False), 0)
    high = ew.maximum(reduce("max", x, range(x.ndim), keep=False), 0)
    scale = ew.where(ew.equal(low, high), 1, ew.divide(ew.subtract(high, low), uint8.highest))
    zero = ew.cast(_round(ew.negative(ew.divide(low, scale))), uint8)
    return quantise(x, scale, zero), scale, zero
