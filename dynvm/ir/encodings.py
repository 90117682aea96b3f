"""Conversions between the narrow dtypes and those that kernels compute in, as arithmetic on their bits.

They need no instruction or library that some target lacks, and they vectorize.
"""

import math

import attrs

from dynvm.ir import dtypes
from dynvm.ir.dtypes import DType, float32, float64, int32, int64
from dynvm.ir.exprs import Expr, bitcast, cast, op, select


@attrs.frozen
class _Format:
    """A sign, an exponent and a fraction. Codes are given without the sign."""

    fraction: int  # how many bits it has
    bias: int
    largest: int  # the code of the largest finite number
    nan: int  # where there is none, what NaN becomes: the sign bit, as in ml_dtypes
    has_infinity: bool = False  # whose code then follows `largest`
    has_nan: bool = True


_FORMATS = {
    dtypes.float16: _Format(10, 15, 0x7BFF, 0x7E00, has_infinity=True),
    dtypes.bfloat16: _Format(7, 127, 0x7F7F, 0x7FC0, has_infinity=True),
    dtypes.float8_e4m3fn: _Format(3, 7, 0x7E, 0x7F),
    dtypes.float8_e4m3fnuz: _Format(3, 8, 0x7F, 0x80),
    dtypes.float8_e5m2: _Format(2, 15, 0x7B, 0x7E, has_infinity=True),
    dtypes.float8_e5m2fnuz: _Format(2, 16, 0x7F, 0x80),
    dtypes.float6_e2m3fn: _Format(3, 1, 0x1F, 0x20, has_nan=False),
    dtypes.float6_e3m2fn: _Format(2, 3, 0x1F, 0x20, has_nan=False),
    dtypes.float4_e2m1fn: _Format(1, 1, 0x7, 0x8, has_nan=False),
}
_SOURCES = {float32: (int32, 23, 127), float64: (int64, 52, 1023)}  # the type of the bits, the fraction's, the bias
_INFINITY, _NAN = 0x7F800000, 0x7FC00000  # in float32


def decode(stored: Expr, dtype: DType) -> Expr:
    """The value, exactly and in `dtype.wide`, of an element of `dtype`."""
    code, spare = cast(stored, int32), 32 - dtype.bits
    if dtype.is_integer:
        return cast(code << spare >> spare if dtype.kind == "int" else code & dtype.highest, dtype.wide)
    if dtype is dtypes.bfloat16:
        return bitcast(code << spare, float32)
    if dtype is dtypes.float8_e8m0fnu:
        return bitcast(select(code == 0xFF, _NAN, op("max", code << 23, 1 << 22)), float32)
    form, sign = _FORMATS[dtype], 1 << dtype.bits - 1
    magnitude = code & sign - 1
    moved = magnitude << 23 - form.fraction
    subnormal = bitcast(cast(magnitude, float32) * 2.0 ** (1 - form.bias - form.fraction), int32)
    bits = select(magnitude < 1 << form.fraction, subnormal, moved + (127 - form.bias << 23))
    if form.has_infinity:
        bits = select(magnitude > form.largest, moved | _INFINITY, bits)
    elif form.has_nan:
        bits = select((code if form.nan == sign else magnitude) == form.nan, _NAN, bits)
    return bitcast(bits | (code & sign) << spare, float32)


def encode(value: Expr, dtype: DType, saturate: bool = False, rounding: str = "nearest") -> Expr:
    """The bits of `value` in `dtype`. An integer wraps, and a float rounds once, with ties to even.

    A float out of range becomes the largest if `saturate`, or else infinity, or else NaN, if the dtype has that.
    Only float8_e8m0fnu heeds `rounding`.
    """
    if dtype.is_integer:
        return cast(value, dtype.storage) & (1 << dtype.bits) - 1
    if dtype is dtypes.float8_e8m0fnu:
        return cast(_exponent(abs(cast(value, float64)), saturate, rounding), dtype.storage)
    form, (word, fraction, bias) = _FORMATS[dtype], _SOURCES[value.dtype]
    bits, dropped, sign = bitcast(value, word), fraction - form.fraction, 1 << dtype.bits - 1
    magnitude = bits & word.highest
    rebiased = magnitude - (bias - form.bias << fraction)
    code = rebiased + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1) >> dropped
    if form.bias != bias:
        # Adding a number whose last place is worth the least subnormal leaves the rounding to the processor.
        unit = 1 - form.bias + dropped
        subnormal = bitcast(bitcast(magnitude, value.dtype) + 2.0**unit, word) - (unit + bias << fraction)
        code = select(rebiased < 1 << fraction, subnormal, code)
    code = op("min", code, form.largest + (form.has_nan and not saturate))
    code = select(value != value, form.nan, code)
    negative = bits >> word.bits - dtype.bits & sign
    if form.has_nan and form.nan == sign:  # NaN has the place of -0
        return cast(select(code == 0, 0, code | negative), dtype.storage)
    return cast(code ^ negative, dtype.storage)


def _exponent(x: Expr, saturate: bool, rounding: str) -> Expr:
    """The biased exponent of a power of two near `x`. Ties round up."""
    nudge = {"up": (1 << 52) - 1, "nearest": 1 << 51, "down": 0}[rounding]
    code = (bitcast(x, int64) + nudge >> 52) - (1023 - 127)
    if saturate:
        return select(x <= math.inf, op("min", op("max", code, 0), 0xFE), 0xFF)
    return select((x >= 2.0**-127) & (x <= 2.0**127), code, 0xFF)
