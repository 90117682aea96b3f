"""Converters for arithmetic on each element. Operands are first converted to the dtype of the result."""

import functools
import math
from collections.abc import Callable

import numpy as np

from dynvm.frontend.torch.arguments import common_type, ordered, promoted
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Operand, Scalar, as_tensor
from dynvm.ir.dtypes import DType, bool_, float64, int32, int64
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.narrow import Reinterpret


def _elementwise(function: Callable[..., Tensor], *overloads: str) -> None:
    @converts(*overloads)
    def convert(*operands: Operand, result: DType) -> Tensor:
        return function(*promoted(*operands, to=result))


def _times(a: Tensor, b: Tensor) -> Tensor:
    return ew.bit_and(a, b) if a.dtype is bool_ else ew.multiply(a, b)


def _scaled(x: Tensor, alpha: Scalar) -> Tensor:
    return x if alpha == 1 else _times(x, as_tensor(alpha, x.dtype))


@converts("add.Tensor", "add.Scalar")
def add(x: Operand, other: Operand, alpha: Scalar = 1, *, result: DType) -> Tensor:
    a, b = promoted(x, other, to=result)
    return (ew.bit_or if result is bool_ else ew.add)(a, _scaled(b, alpha))


@converts("sub.Tensor", "sub.Scalar")
def sub(x: Operand, other: Operand, alpha: Scalar = 1, *, result: DType) -> Tensor:
    a, b = promoted(x, other, to=result)
    return ew.subtract(a, _scaled(b, alpha))


@converts("rsub.Tensor", "rsub.Scalar")
def rsub(x: Operand, other: Operand, alpha: Scalar = 1, *, result: DType) -> Tensor:
    return sub(other, x, alpha, result=result)


@converts("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", "true_divide.Tensor", "true_divide.Scalar")
def div(x: Operand, other: Operand, *, rounding_mode: str | None = None, result: DType) -> Tensor:
    a, b = promoted(x, other, to=result)
    if rounding_mode == "floor":
        return ew.floor_divide(a, b)
    return ew.truncate(ew.divide(a, b)) if rounding_mode == "trunc" else ew.divide(a, b)


def _rsqrt(x: Tensor) -> Tensor:
    return ew.divide(1, ew.sqrt(x))


@converts("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def pow_(x: Operand, exponent: Operand, *, result: DType) -> Tensor:
    """PyTorch too computes the common powers without `pow`, which shows at infinities and at negative zero."""
    base = as_tensor(x, result)
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3):
            return functools.reduce(_times, [base] * int(exponent))
        if exponent in (-1, -2) and result.is_float:
            return ew.divide(1, pow_(base, -exponent, result=result))
        if exponent in (0.5, -0.5):
            return ew.sqrt(base) if exponent > 0 else _rsqrt(base)
    power = as_tensor(exponent, result)
    if result.is_float:
        return ew.power(base, power)
    # An integer wraps if it overflows, and a negative power of it is rounded toward zero.
    wrapped = ew.wrapping_power(base, ew.maximum(power, 0))
    return ew.where(ew.less(power, 0), ew.power(base, ew.minimum(power, 0)), wrapped)


@converts("clamp", "clamp.Tensor", "clip", "clip.Tensor", "hardtanh")
def clamp(x: Tensor, low: Operand | None, high: Operand | None, *, result: DType) -> Tensor:
    def limit(given: Operand | None) -> Tensor | None:
        if isinstance(given, int) and result.is_integer:  # A limit that is out of range must not wrap.
            given = max(result.lowest, min(given, result.highest))
        return None if given is None else as_tensor(given, result)

    return ew.clip(as_tensor(x, result), limit(low), limit(high))


@converts("sign", "sgn")
def sign(x: Tensor) -> Tensor:
    """That of NaN is 0."""
    if x.dtype is bool_:
        return x
    return ew.subtract(ew.cast(ew.less(0, x), x.dtype), ew.cast(ew.less(x, 0), x.dtype))


@converts("lerp.Scalar", "lerp.Tensor")
def lerp(x: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """It goes from the nearer end, so that both ends are exact."""
    start, end, share = promoted(x, end, weight, to=common_type(x, end))
    gap = ew.subtract(end, start)
    from_start = ew.add(start, ew.multiply(share, gap))
    from_end = ew.subtract(end, ew.multiply(gap, ew.subtract(1, share)))
    return ew.where(ew.less(ew.absolute(share), 0.5), from_start, from_end)


@converts("round.decimals")
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    there, back = (ew.multiply, ew.divide) if decimals >= 0 else (ew.divide, ew.multiply)
    return back(ew.whole("round", there(x, scale)), scale) if decimals else ew.whole("round", x)


def _bits(x: Tensor) -> Tensor:
    """Those of a float of at least 32 bits, as a signed integer."""
    return apply(Reinterpret(int64 if x.dtype is float64 else int32), ew.cast(x, x.dtype.wide))


@converts("signbit")
def signbit(x: Tensor) -> Tensor:
    return ew.less(_bits(x) if x.dtype.is_float else ordered(x), 0)


def _copysign(magnitude: Tensor, signed: Tensor) -> Tensor:
    size = ew.absolute(magnitude)
    return ew.where(signbit(signed), ew.negative(size), size)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = ew.absolute(y), ew.absolute(x)
    # Two zeros have the slope 0, and two infinities the slope 1.
    slope = ew.where(ew.equal(rise, run), ew.sign(rise), ew.divide(rise, run))
    angle = ew.MATH["atan"](slope)
    return _copysign(ew.where(signbit(x), ew.subtract(math.pi, angle), angle), y)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """The longer side is factored out, so that no square overflows."""
    sides = ew.absolute(a), ew.absolute(b)
    longer, shorter = ew.maximum(*sides), ew.minimum(*sides)
    ratio = ew.where(ew.equal(longer, 0), 0, ew.divide(shorter, longer))
    length = ew.multiply(longer, ew.sqrt(ew.add(ew.multiply(ratio, ratio), 1)))
    return ew.where(ew.bit_or(*map(ew.is_infinite, sides)), math.inf, length)


def _log2(x: Tensor) -> Tensor:
    """It is exact for a power of two, since programs round it down to find a level or a width."""
    estimate = ew.divide(ew.log(x), math.log(2))
    fraction = ew.bit_and(_bits(x), (1 << np.finfo(x.dtype.wide.numpy).nmant) - 1)
    return ew.where(ew.equal(fraction, 0), ew.whole("round", estimate), estimate)


def _log10(x: Tensor) -> Tensor:
    """It is exact for a power of ten."""
    estimate = ew.divide(ew.log(x), math.log(10))
    nearest = ew.whole("round", estimate)
    return ew.where(ew.equal(ew.power(as_tensor(10, x.dtype), nearest), x), nearest, estimate)


_elementwise(_atan2, "atan2", "arctan2")
_elementwise(_copysign, "copysign.Tensor", "copysign.Scalar")
_elementwise(_hypot, "hypot")
_elementwise(_times, "mul.Tensor", "mul.Scalar")
_elementwise(ew.floor_divide, "floor_divide", "floor_divide.Scalar")
_elementwise(ew.modulo, "remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
_elementwise(ew.remainder, "fmod.Tensor", "fmod.Scalar")
_elementwise(ew.maximum, "maximum", "max.other", "clamp_min", "clamp_min.Tensor")
_elementwise(ew.minimum, "minimum", "min.other", "clamp_max", "clamp_max.Tensor")
_elementwise(ew.negative, "neg")
_elementwise(ew.absolute, "abs")
_elementwise(ew.truncate, "trunc")
_elementwise(_rsqrt, "rsqrt")
_elementwise(lambda x: ew.multiply(x, x), "square")
_elementwise(lambda x: ew.divide(1, x), "reciprocal")
_elementwise(_log2, "log2")
_elementwise(_log10, "log10")
_elementwise(lambda x: ew.power(as_tensor(2, x.dtype), x), "exp2")
_elementwise(ew.sigmoid, "sigmoid")
for _name, _function in ew.MATH.items():
    _elementwise(functools.partial(ew.whole, _name) if _name in ("floor", "ceil", "round") else _function, _name)
