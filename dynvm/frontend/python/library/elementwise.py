"""Functions of each element alone. NumPy's own tables say which dtype each works in."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from dynvm.errors import ModelError
from dynvm.frontend.python.arrays import Array, ArrayLike, DTypeLike, as_tensor, is_weak, promoted, weak_type
from dynvm.frontend.python.dtypes import as_dtype, by_numpy
from dynvm.frontend.python.integers import Int, as_size, fixed, from_size
from dynvm.frontend.python.tracing import library
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, float16, float64, int64, uint8, uint64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import matmul as products
from dynvm.ops.builder import Tensor

Function = TypeVar("Function", bound=Callable[..., Array])


class Unary(Protocol):
    def __call__(self, x: ArrayLike, /) -> Array: ...


class Binary(Protocol):
    def __call__(self, a: ArrayLike, b: ArrayLike, /) -> Array: ...


def _operands(name: str, *operands: ArrayLike) -> list[Tensor]:
    """The operands, in the dtypes that NumPy's function of this name computes in."""
    given = [x if is_weak(x) else Array(as_tensor(x)) for x in operands]
    kinds = [x.dtype.dtype if isinstance(x, Array) and not x.weak else weak_type(x) for x in given]
    spelled = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
    alone = all(map(is_weak, given))
    try:
        *dtypes, _ = by_numpy(
            lambda *each: getattr(np, name).resolve_dtypes((*each, None)),
            *(np.dtype(k) if alone or k is bool else k for k in kinds),
        )
    except TypeError:
        raise ModelError(f"{name} cannot take {spelled}\n  hint: convert with astype first") from None
    return [as_tensor(x, dtype) for x, dtype in zip(given, dtypes)]


def _named(function: Function, name: str, doc: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return library(function)


def _unary(name: str, build: Callable[[Tensor], Tensor], doc: str) -> Unary:
    def function(x: ArrayLike, /) -> Array:
        return Array(build(*_operands(name, x)))

    return _named(function, name, doc)


def _binary(name: str, build: Callable[..., Tensor], doc: str, on_bools: Callable[..., Tensor] | None = None) -> Binary:
    def function(a: ArrayLike, b: ArrayLike, /) -> Array:
        x, y = _operands(name, a, b)
        return Array((on_bools if on_bools and x.dtype is bool_ else build)(x, y))

    return _named(function, name, doc)


def _comparison(name: str, build: Callable[[Tensor, Tensor], Tensor], sign: str) -> Binary:
    def function(a: ArrayLike, b: ArrayLike, /) -> Array:
        x, y = _operands(name, _comparand(a, b), _comparand(b, a))
        if x.dtype is y.dtype:
            return Array(build(*(ew.cast(each, uint8) if each.dtype is bool_ else each for each in (x, y))))
        # No dtype holds both int64 and uint64. Floats order a negative number rightly, and uint64 the others.
        rough, exact = (build(ew.cast(x, dtype), ew.cast(y, dtype)) for dtype in (float64, uint64))
        return Array(ew.where(ew.less(x if x.dtype is int64 else y, 0), rough, exact))

    return _named(function, name, f"`a {sign} b`.")


def _comparand(x: ArrayLike, other: ArrayLike) -> ArrayLike:
    """A Python integer is compared by value, even with integers of a dtype that cannot hold it."""
    if not is_weak(x) or weak_type(x) is not int or is_weak(other) or (dtype := as_tensor(other).dtype).is_float:
        return x
    if not isinstance(x, int):
        return Array(as_tensor(x))
    if dtype.lowest <= x <= dtype.highest:
        return x
    return np.float64(math.inf if x > 0 else -math.inf)


def _logical(name: str, build: Callable[..., Tensor], word: str) -> Binary:
    def function(a: ArrayLike, b: ArrayLike, /) -> Array:
        return Array(build(as_tensor(a, bool_), as_tensor(b, bool_)))

    return _named(function, name, f"Whether {word} true, which is to say not zero.")


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    known = exponent.data.item() if exponent.data is not None and exponent.ndim == 0 else None
    if base.dtype.is_float:
        return ew.sqrt(base) if known == 0.5 else ew.power(base, exponent)
    if known is not None and known < 0:
        raise ModelError(f"an integer cannot be raised to the negative power {known}\n  hint: write {known}.0")
    return ew.power(base, exponent) if known in (1, 2, 3) else ew.wrapping_power(base, exponent)


def _boolean_product(a: Tensor, b: Tensor) -> Tensor:
    return ew.cast(products.matmul(ew.cast(a, int64), ew.cast(b, int64)), bool_)


def _is_infinite(x: Tensor) -> Tensor:
    return ew.equal(ew.absolute(x if x.dtype.is_float else ew.cast(x, float64)), math.inf)


def _is_nan(x: Tensor) -> Tensor:
    return ew.bit_not(ew.equal(x, x))


add = _binary("add", ew.add, "`a + b`.", ew.bit_or)
subtract = _binary("subtract", ew.subtract, "`a - b`.")
multiply = _binary("multiply", ew.multiply, "`a * b`.", ew.bit_and)
divide = _binary("divide", ew.divide, "`a / b`. Integers give floats.")
floor_divide = _binary("floor_divide", ew.floor_divide, "`a // b`. Dividing an integer by zero is an error.")
remainder = _binary("remainder", ew.modulo, "`a % b`, with the sign of `b`. Dividing an integer by zero is an error.")
power = _binary("power", _power, "`a ** b`. A negative power of an integer is an error.")
matmul = _binary("matmul", products.matmul, "`a @ b`, of vectors, matrices or stacks of them.", _boolean_product)
bitwise_and = _binary("bitwise_and", ew.bit_and, "`a & b`.")
bitwise_or = _binary("bitwise_or", ew.bit_or, "`a | b`.")
bitwise_xor = _binary("bitwise_xor", ew.bit_xor, "`a ^ b`.")
left_shift = _binary("left_shift", ew.shift_left, "`a << b`.")
right_shift = _binary("right_shift", ew.shift_right, "`a >> b`.")

equal = _comparison("equal", ew.equal, "==")
not_equal = _comparison("not_equal", lambda a, b: ew.bit_not(ew.equal(a, b)), "!=")
less = _comparison("less", ew.less, "<")
less_equal = _comparison("less_equal", ew.less_equal, "<=")
greater = _comparison("greater", lambda a, b: ew.less(b, a), ">")
greater_equal = _comparison("greater_equal", lambda a, b: ew.less_equal(b, a), ">=")
logical_and = _logical("logical_and", ew.bit_and, "both are")
logical_or = _logical("logical_or", ew.bit_or, "either is")
logical_xor = _logical("logical_xor", ew.bit_xor, "exactly one is")

negative = _unary("negative", ew.negative, "`-x`.")
positive = _unary("positive", lambda x: x, "`+x`.")
invert = _unary("invert", ew.bit_not, "`~x`.")
logical_not = _unary("logical_not", lambda x: ew.bit_not(ew.cast(x, bool_)), "Whether an element is zero.")
abs = _unary("abs", lambda x: x if x.dtype is bool_ else ew.absolute(x), "The absolute value.")
sign = _unary("sign", ew.sign, "-1, 0 or 1, or NaN for NaN.")
square = _unary("square", lambda x: ew.multiply(x, x), "`x * x`.")
floor = _unary("floor", lambda x: ew.whole("floor", x), "Round down.")
ceil = _unary("ceil", lambda x: ew.whole("ceil", x), "Round up.")
trunc = _unary("trunc", ew.truncate, "Round toward zero.")
isnan = _unary("isnan", _is_nan, "Whether an element is NaN.")
isinf = _unary("isinf", _is_infinite, "Whether an element is infinite.")
isfinite = _unary(
    "isfinite", lambda x: ew.bit_not(ew.bit_or(_is_nan(x), _is_infinite(x))), "Whether it is neither infinite nor NaN."
)
sqrt = _unary("sqrt", ew.sqrt, "The square root.")
exp = _unary("exp", ew.exp, "The exponential.")
expm1 = _unary("expm1", ew.MATH["expm1"], "`exp(x) - 1`, accurate near zero.")
log = _unary("log", ew.log, "The natural logarithm.")
log1p = _unary("log1p", ew.MATH["log1p"], "`log(1 + x)`, accurate near zero.")
log2 = _unary("log2", lambda x: ew.divide(ew.log(x), math.log(2)), "`log(x) / log(2)`.")
log10 = _unary("log10", lambda x: ew.divide(ew.log(x), math.log(10)), "`log(x) / log(10)`.")
sin = _unary("sin", ew.MATH["sin"], "The sine.")
cos = _unary("cos", ew.MATH["cos"], "The cosine.")
tan = _unary("tan", ew.MATH["tan"], "The tangent.")
arcsin = _unary("arcsin", ew.MATH["asin"], "The inverse sine.")
arccos = _unary("arccos", ew.MATH["acos"], "The inverse cosine.")
arctan = _unary("arctan", ew.MATH["atan"], "The inverse tangent.")
sinh = _unary("sinh", ew.MATH["sinh"], "The hyperbolic sine.")
cosh = _unary("cosh", ew.MATH["cosh"], "The hyperbolic cosine.")
tanh = _unary("tanh", ew.tanh, "The hyperbolic tangent.")
arcsinh = _unary("arcsinh", ew.MATH["asinh"], "The inverse hyperbolic sine.")
arccosh = _unary("arccosh", ew.MATH["acosh"], "The inverse hyperbolic cosine.")
arctanh = _unary("arctanh", ew.MATH["atanh"], "The inverse hyperbolic tangent.")


def _extreme(
    on_sizes: Callable[[Size, Size], Size], on_tensors: ew.Elementwise, a: ArrayLike, b: ArrayLike
) -> Array | Int | int:
    if isinstance(a, (int, Int)) and isinstance(b, (int, Int)):
        return from_size(on_sizes(as_size(a), as_size(b)), is_bool=weak_type(a) is weak_type(b) is bool)
    return Array(on_tensors(*promoted(a, b)))


@library
def minimum(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The smaller, or NaN if either is. Two integers that are not arrays give an `int` or an `Int`."""
    return _extreme(sizes.minimum, ew.minimum, a, b)


@library
def maximum(a: ArrayLike, b: ArrayLike, /) -> Any:
    """The larger, or NaN if either is. Two integers that are not arrays give an `int` or an `Int`."""
    return _extreme(sizes.maximum, ew.maximum, a, b)


@library
def clip(x: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Any:
    """`minimum(maximum(x, min), max)`. Either limit may be left out."""
    if not is_weak(x) and (dtype := as_tensor(x).dtype).is_integer:  # a limit beyond the dtype's range is no limit
        min = None if type(min) is int and min <= dtype.lowest else min
        max = None if type(max) is int and max >= dtype.highest else max
    x = x if min is None else maximum(x, min)
    x = x if max is None else minimum(x, max)
    return x if isinstance(x, (int, Int)) else Array(as_tensor(x))


@library
def where(condition: ArrayLike, a: ArrayLike, b: ArrayLike, /) -> Array:
    """`a` where `condition` holds, and `b` elsewhere. Both are computed."""
    return Array(ew.where(as_tensor(condition, bool_), *promoted(a, b)))


@library
def round(x: ArrayLike, decimals: int = 0) -> Array:
    """Round to the nearest, and halves to the even neighbour."""
    tensor = as_tensor(x)
    places = fixed(decimals, "decimals")
    if tensor.dtype is bool_ and places:
        raise ModelError("round cannot take bool")
    tensor = ew.cast(tensor, float16) if tensor.dtype is bool_ else tensor  # as in NumPy
    if places == 0 or (places > 0 and not tensor.dtype.is_float):
        return Array(ew.whole("round", tensor))
    if not -308 <= places <= 308:  # A higher power of ten overflows float64.
        raise ModelError(f"decimals must lie within ±308, not {places}")
    scale, back = (ew.multiply, ew.divide) if places > 0 else (ew.divide, ew.multiply)
    wide = tensor if tensor.dtype.is_float else ew.cast(tensor, float64)
    factor = 10.0 ** math.fabs(places)
    rounded = back(ew.whole("round", scale(wide, factor)), factor)
    narrow = tensor.dtype.is_integer and tensor.dtype.bits < 64  # then it wraps, where a cast would saturate
    return Array(ew.cast(ew.cast(rounded, int64) if narrow else rounded, tensor.dtype))


@library
def astype(x: ArrayLike, dtype: DTypeLike) -> Array:
    """Convert the elements. Integers wrap; floats round toward zero and saturate, and NaN gives 0."""
    return Array(ew.cast(as_tensor(x), as_dtype(dtype)))
