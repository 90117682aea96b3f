"""Converters for arithmetic, comparisons and logic."""

import functools
import math
from collections.abc import Callable

from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ir.dtypes import float32, string
from dynvm.ops import elementwise as ew
from dynvm.ops import strings, views
from dynvm.ops.builder import Tensor
from dynvm.ops.operands import LARGEST, in_floats
from dynvm.ops.primitive import common_dtype


def _variadic(combine: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(combine, inputs)


def _logical(bitwise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(*inputs: Tensor) -> Tensor:
        common_dtype("a logical operator", *inputs, kinds="bool")
        return bitwise(*inputs)

    return convert


_DIRECT: dict[str, Callable[..., Tensor]] = {
    "Add": ew.add,
    "Sub": ew.subtract,
    "Mul": ew.multiply,
    "Div": ew.divide,
    "Pow": ew.power,
    "Neg": ew.negative,
    "Abs": ew.absolute,
    "Sign": ew.sign,
    "Reciprocal": lambda x: ew.divide(1, x),
    "Erf": in_floats(ew.erf),
    "Floor": functools.partial(ew.whole, "floor"),
    "Ceil": functools.partial(ew.whole, "ceil"),
    "Round": functools.partial(ew.whole, "round"),
    "Sum": _variadic(ew.add),
    "Min": _variadic(ew.minimum),
    "Max": _variadic(ew.maximum),
    "Mean": lambda *inputs: ew.divide(functools.reduce(ew.add, inputs), len(inputs)),
    "Less": ew.less,
    "LessOrEqual": ew.less_equal,
    "Greater": lambda a, b: ew.less(b, a),
    "GreaterOrEqual": lambda a, b: ew.less_equal(b, a),
    "IsNaN": ew.is_nan,
    "Where": ew.where,
    "And": _logical(ew.bit_and),
    "Or": _logical(ew.bit_or),
    "Xor": _logical(ew.bit_xor),
    "Not": _logical(ew.bit_not),
    "BitwiseAnd": ew.bit_and,
    "BitwiseOr": ew.bit_or,
    "BitwiseXor": ew.bit_xor,
    "BitwiseNot": ew.bit_not,
}
for _op_type in "Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh".split():
    converts(_op_type)(ew.MATH[_op_type.lower()])
for _op_type, _function in _DIRECT.items():
    converts(_op_type)(_function)


@converts("Equal")
def equal(a: Tensor, b: Tensor) -> Tensor:
    return strings.equal(a, b) if a.dtype is string else ew.equal(a, b)


@converts("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return ew.remainder(a, b) if fmod else ew.modulo(a, b)


@converts("BitShift")
def bit_shift(a: Tensor, b: Tensor, *, direction: str) -> Tensor:
    return ew.shift_left(a, b) if one_of(direction, "direction", "LEFT", "RIGHT") == "LEFT" else ew.shift_right(a, b)


@converts("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ew.is_infinite(x, bool(detect_negative), bool(detect_positive))


@converts("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None, *, opset: int) -> Tensor:
    if opset < 11:  # the limits were attributes, which default to the range of float32
        return ew.clip(x, -LARGEST[float32] if min is None else min, LARGEST[float32] if max is None else max)
    for limit, sign, bound in (min, -1, ew.maximum), (max, 1, ew.minimum):
        if isinstance(limit, Tensor):
            x = bound(x, views.reshape(limit, ()))
        elif x.dtype in LARGEST:
            # A missing limit is the end of the dtype's range. Only an infinity is moved there, since a narrow float
            # may lie beyond its range until it is rounded.
            x = ew.where(ew.equal(x, sign * math.inf), sign * LARGEST[x.dtype], x)
    return x
