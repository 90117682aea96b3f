"""Converters that change a dtype."""

import math

from dynvm.frontend.onnx.registry import converts, dtype_for, one_of
from dynvm.ir import dtypes
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, current
from dynvm.ops.narrow import Reinterpret


@converts("Cast")
def cast(x: Tensor, *, opset: int, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` applies only to the 8-bit floats, and `round_mode` only to float8e8m0.

    A cast to the dtype that `x` has already changes nothing, as in ONNX Runtime, and so does not round.
    """
    dtype, rounding = dtype_for(to), one_of(round_mode, "round_mode", "up", "down", "nearest")
    if dtype.is_half and x.dtype is not dtype:
        return current().settle(ew.cast(x, dtype))
    if not dtype.is_float or dtype.bits != 8:
        return ew.cast(x, dtype)
    if opset < 24 and x.dtype.is_float and dtype in (dtypes.float8_e4m3fnuz, dtypes.float8_e5m2fnuz):
        x = ew.cast(x, x.dtype.wide)
        x = ew.where(ew.equal(ew.absolute(x), math.inf), math.nan, x)  # an infinity did not saturate yet
    return ew.cast(x, dtype, bool(saturate), rounding)


@converts("CastLike")
def cast_like(x: Tensor, like: Tensor, *, opset: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, opset=opset, to=like.dtype.code, saturate=saturate, round_mode=round_mode)


@converts("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return apply(Reinterpret(dtype_for(to)), x)
