"""Operators that work on each element alone, with NumPy's broadcasting."""

import functools
import math
from collections.abc import Callable
from typing import Protocol

import attrs

from dynvm.errors import ModelError, UnsupportedError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, HasDType, bool_, float32, float64, int32, int64, string
from dynvm.ir.exprs import Expr, select
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import MAX_VALUE, Shape, Size, bounds
from dynvm.ops.builder import ONLY_LABELS, Tensor, apply, constant, current
from dynvm.ops.folding import Unwrapped
from dynvm.ops.narrow import Conversion, Encode
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, common_dtype, operator
from dynvm.shape_funcs.common import broadcast_shapes
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import broadcast_to, checked

# The kinds of dtype that an operator takes, as `common_dtype` wants them.
NUMBERS = "int uint float"
FLOATS = "float"
BITS = "bool int uint"
ANY = "bool int uint float"


class Elementwise(Protocol):
    """A function that builds a `Map`. A Python number among its operands takes the dtype of the last tensor."""

    def __call__(self, *operands: Tensor | float) -> Tensor: ...


@attrs.frozen
class _Formula:
    element: Callable[..., Expr]
    kinds: str  # of the dtypes that it takes
    result: DType | None  # if not the operands' own


_FORMULAS: dict[str, _Formula] = {}
# For integers, these check their last operand.
_CHECKED = ("div", "rem", "mod", "floordiv", "pow", "wrapping_pow", "non_negative")


@operator
class Map(FormulaOp):
    """Apply the formula of this name to inputs of one dtype."""

    function: str

    @property
    def title(self) -> str:
        return self.function

    @property
    def takes_narrow(self) -> bool:
        return self.function == "where"

    def may_fail(self, dtype: DType) -> bool:
        """Whether it checks the values of operands of this dtype."""
        return self.function in _CHECKED and not dtype.is_float

    def dtype(self, *inputs: HasDType) -> DType:
        formula = _FORMULAS[self.function]
        values = inputs
        if self.function == "where":
            if inputs[0].dtype is not bool_:
                raise ModelError(f"a condition must be bool, not {inputs[0].dtype}")
            values = inputs[1:]
        dtype = common_dtype(self.function, *values, kinds=formula.kinds)
        return formula.result or dtype

    @script
    def shape(self, *inputs: Operand) -> Shape:
        return broadcast_shapes(*(x.shape for x in inputs))

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return self

    def compute(self, out: TensorType, *inputs: KernelTensor) -> ElementAt:
        stretched = [broadcast_to(x, out.shape) for x in inputs]
        checks_last = self.may_fail(out.dtype) and inputs[-1].shape != out.shape

        def element(*index: Size) -> Expr:
            *others, last = (x[index] for x in stretched)
            is_safe = isinstance(last, exprs.Const) and last.value != 0
            if checks_last and not is_safe:
                # The check of a broadcast operand is hoisted out of reductions, even those that turn out empty.
                last = select(exprs.as_expr(out.size) > 0, last, exprs.cast(1, last.dtype))
            return _FORMULAS[self.function].element(*others, last)

        return element


@operator
class Cast(Conversion):
    """Floats round toward zero and saturate, NaN gives 0, and integers wrap."""

    to: DType

    def dtype(self, *inputs: HasDType) -> DType:
        return self.to

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: exprs.cast(x[index], self.to)


def formula(function: str) -> Callable[..., Expr]:
    """What a `Map` does with one element of each operand."""
    return _FORMULAS[function].element


def cast(x: Tensor, dtype: DType, saturate: bool = False, rounding: str = "nearest") -> Tensor:
    """`saturate` and `rounding` are those of `encodings.encode`, for a narrow float."""
    if x.dtype is dtype:
        return x
    if string in (x.dtype, dtype):
        raise UnsupportedError(f"a cast from {x.dtype} to {dtype} is not supported{ONLY_LABELS}")
    x = current().widen(x)
    if not dtype.is_narrow:
        return x if x.dtype is dtype else apply(Cast(dtype), x)
    if dtype.is_float and not x.dtype.is_float:
        x = cast(x, float32 if x.dtype.bits < 32 else float64)
    elif x.dtype.is_float and not dtype.is_float:  # out of range it gives 0, as in ml_dtypes
        x = cast(x, int32)
        x = where(equal(x, clip(x, dtype.lowest, dtype.highest)), x, 0)
    if dtype.bits == 16:  # a composed operator casts counts and factors too, which must not overflow on the way
        return current().narrow(cast(x, float32), dtype, x)
    return apply(Encode(dtype, saturate, rounding), x)


def rounded_to(x: Tensor, dtype: DType) -> Tensor:
    """The floats of `dtype` that are nearest to `x`, in `dtype.wide`, even in the middle of a node."""
    x = cast(x, dtype.wide)
    return cast(apply(Encode(dtype), x), dtype.wide) if dtype.is_narrow else x


def _define(
    name: str, kinds: str, element: Callable[..., Expr] | None = None, result: DType | None = None
) -> Elementwise:
    """Register a formula, which by default is the loop IR's operation of the same name."""
    _FORMULAS[name] = _Formula(element or functools.partial(exprs.op, name), kinds, result)

    def build(*operands: Tensor | float) -> Tensor:
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Tensor))
        given = [x if isinstance(x, Tensor) else _number(x, dtype) for x in operands]
        if name in exprs.COMPARISONS:
            left, right = given
            given = [_beside_size(left, right), _beside_size(right, left)]
        return apply(Map(name), *given)

    return build


def _beside_size(x: Tensor, other: Tensor) -> Tensor:
    """An integer input that is compared with a size is read into a register, so that the condition needs no kernel.

    Reading saturates, which changes no comparison with a size that lies inside the limits.
    """
    if x.op is not None or x.dtype.kind != "int" or (folded := other.folded) is None or x.size != 1:
        return x
    if x.dtype is int64 and any(isinstance(n, Unwrapped) or max(map(abs, bounds(n))) >= MAX_VALUE for n in folded):
        return x
    return current().from_sizes(current().elements(x), (1,) * x.ndim, x.dtype)


def _number(value: float, dtype: DType) -> Tensor:
    if not dtype.is_float and not (dtype.lowest <= value <= dtype.highest and value == int(value)):
        raise ModelError(f"the operator needs the number {value:g}, which {dtype} cannot hold")
    return current().narrow(constant(dtype.wide.convert(value), dtype.wide), dtype)


def _dividing(name: str) -> Callable[[Expr, Expr], Expr]:
    def divided(a: Expr, b: Expr) -> Expr:
        divisor = b if b.dtype.is_float else checked(b != 0, b, "integer division by zero")
        return exprs.op(name, a, divisor)

    return divided


def _shifting(name: str) -> Callable[[Expr, Expr], Expr]:
    def shift(a: Expr, b: Expr) -> Expr:
        # Processors disagree on a count beyond the width. Here it shifts every bit out, which leaves only the sign.
        gone = exprs.op("shr", a, a.dtype.bits - 1) if name == "shr" and a.dtype.kind == "int" else 0
        return select((b >= 0) & (b < a.dtype.bits), exprs.op(name, a, b), gone)

    return shift


def _power(base: Expr, exponent: Expr) -> Expr:
    """Integers are raised by repeated squaring. A negative exponent gives the reciprocal, rounded toward zero."""
    if base.dtype.is_float:
        return exprs.op("pow", base, exponent)
    result = exprs.cast(1, base.dtype)
    fits = (exponent < 64) | (abs(base) == 1) | (base == 0)
    magnitude = abs(checked(fits, exponent, "an integer to the power ", exponent, " overflows"))
    square = base
    for bit in range(6):  # Six bits hold an exponent below 64, and the powers of ±1 depend only on the lowest.
        result = select(magnitude >> bit & 1, result * square, result)
        square = square * square
    is_fraction = (exponent < 0) & (abs(base) != 1)
    return select(is_fraction, 0, select((base == 0) & (exponent != 0), 0, result))


def _wrapping_power(base: Expr, exponent: Expr) -> Expr:
    """As NumPy's: it wraps, and refuses a negative exponent."""
    exponent = checked(exponent >= 0, exponent, "an integer cannot be raised to the negative power ", exponent)
    bits = int(exponent.value).bit_length() if isinstance(exponent, exprs.Const) else base.dtype.bits
    result = exprs.cast(1, base.dtype)
    square = base
    for bit in range(bits):
        result = select(exponent >> bit & 1, result * square, result)
        square = square * square
    return result


def _softplus(x: Expr) -> Expr:
    """`log(1 + u)` is corrected for the rounding of `1 + u`, which keeps a tiny result accurate."""
    u = exprs.op("exp", -abs(x))
    rounded = 1.0 + u
    return exprs.op("max", x, 0.0) + (exprs.op("log", rounded) + (u - (rounded - 1.0)) / rounded)


add = _define("add", NUMBERS)
subtract = _define("sub", NUMBERS)
multiply = _define("mul", NUMBERS)
divide = _define("div", NUMBERS, _dividing("div"))  # of integers, toward zero
remainder = _define("rem", NUMBERS, _dividing("rem"))  # with the sign of the dividend
modulo = _define("mod", NUMBERS, _dividing("mod"))  # with the sign of the divisor
floor_divide = _define("floordiv", NUMBERS, _dividing("floordiv"))
wrapping_power = _define("wrapping_pow", "int uint", _wrapping_power)
non_negative = _define("non_negative", "int", lambda x: checked(x >= 0, x, "index ", x, " cannot be negative"))
minimum = _define("min", ANY)
maximum = _define("max", ANY)
negative = _define("neg", NUMBERS)
absolute = _define("abs", NUMBERS)
sign = _define("sign", NUMBERS, lambda x: select(x > 0, 1, select(x < 0, -1, x)))
equal = _define("eq", ANY, result=bool_)
less = _define("lt", NUMBERS, result=bool_)
less_equal = _define("le", NUMBERS, result=bool_)
is_nan = _define("is_nan", FLOATS, lambda x: x != x, bool_)
bit_and, bit_or, bit_xor, bit_not = (_define(name, BITS) for name in ("and", "or", "xor", "not"))
shift_left = _define("shl", "int uint", _shifting("shl"))
shift_right = _define("shr", "int uint", _shifting("shr"))
where = _define("where", f"{ANY} string", select)
sigmoid = _define("sigmoid", FLOATS, lambda x: 1.0 / (1.0 + exprs.op("exp", -x)))
softplus = _define("softplus", FLOATS, _softplus)
_raise = _define("pow", NUMBERS, _power)
MATH = {name: _define(name, FLOATS) for name in sorted(exprs.FLOAT_FUNCTIONS - {"pow"})}
sqrt, exp, log, tanh, erf, floor = (MATH[name] for name in ("sqrt", "exp", "log", "tanh", "erf", "floor"))


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """The result has the dtype of `base`, whatever that of `exponent`."""
    if exponent.data is not None and exponent.size == 1 and exponent.ndim <= base.ndim:
        # Squares and cubes are common, and multiplying is cheaper than calling `pow`.
        if (times := exponent.data.item()) in (1, 2, 3):
            return functools.reduce(multiply, [base] * int(times))
    if exponent.dtype is base.dtype:
        return _raise(base, exponent)
    wide = float64 if base.dtype.is_float or exponent.dtype.is_float else int64
    return cast(_raise(cast(base, wide), cast(exponent, wide)), base.dtype)


def clip(x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def whole(rounding: str, x: Tensor) -> Tensor:
    """`x` after "floor", "ceil" or "round", which sends halves to the even neighbour. Integers stay as they are."""
    return MATH[rounding](x) if x.dtype.is_float else x


def truncate(x: Tensor) -> Tensor:
    """Round toward zero."""
    return where(less(x, 0), MATH["ceil"](x), floor(x)) if x.dtype.is_float else x


def is_infinite(x: Tensor, negative: bool = True, positive: bool = True) -> Tensor:
    """Whether a float is one of the infinities that are asked for."""
    is_lowest = equal(x, -math.inf)
    is_highest = equal(x, math.inf)
    return bit_or(bit_and(is_lowest, negative), bit_and(is_highest, positive))
