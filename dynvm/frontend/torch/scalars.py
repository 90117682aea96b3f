"""Python's numbers in a program, and their arithmetic.

A `SymInt` is a size. A `SymBool` is a condition on sizes, and a `SymFloat` is a float64 tensor of rank 0. Whatever is
known when compiling is a plain Python number.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import TypeAlias

import attrs

from dynvm.errors import UnsupportedError
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, float64, int64, uint8
from dynvm.ir.sizes import MAX_VALUE, Size, SizeExpr
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant, current, only_element, require, scalar
from dynvm.ops.conditions import between


@attrs.frozen
class SymBool:
    condition: SizeExpr


@attrs.frozen(eq=False)
class SymFloat:
    tensor: Tensor


Scalar: TypeAlias = bool | int | float | SizeExpr | SymBool | SymFloat
Operand: TypeAlias = Tensor | Scalar  # A graph may have a number wherever a schema says Tensor.


def own_dtype(x: Operand) -> DType:
    """For a number, the dtype that holds any other of its kind."""
    if isinstance(x, Tensor):
        return x.dtype
    if isinstance(x, bool | SymBool):
        return bool_
    return float64 if isinstance(x, float | SymFloat) else int64


def as_tensor(x: Operand, dtype: DType | None = None) -> Tensor:
    """`x` converted to `dtype`, as PyTorch converts. A number gets rank 0."""
    dtype = dtype or own_dtype(x)
    if isinstance(x, int | float):
        if not dtype.is_float and dtype is not bool_ and not math.isfinite(x):
            raise UnsupportedError(f"{dtype} cannot hold {x}")
        return current().narrow(constant(dtype.wide.convert(x), dtype.wide), dtype)
    if isinstance(x, SymFloat):
        x = x.tensor
    elif not isinstance(x, Tensor):
        x = scalar(as_size(x), own_dtype(x))
    if x.dtype.is_float and dtype is uint8:  # A negative float wraps, where ours would saturate.
        x = ew.cast(x, int64)
    return ew.cast(x, dtype)


def as_size(x: Operand) -> Size:
    """An integer or a bool, or a tensor of one."""
    number = item(x) if isinstance(x, Tensor) else x
    if isinstance(number, float | SymFloat):
        raise UnsupportedError("expected an integer, but found a float")
    if isinstance(number, SymBool):
        return number.condition
    return int(number) if isinstance(number, int) else number


def as_condition(x: Operand) -> Size:
    """Whether a number, or a tensor of one element, is not zero."""
    if isinstance(x, Tensor | float | SymFloat):
        return only_element(as_tensor(x, bool_))
    return sizes.truth(as_size(x))


def fixed(x: Operand, what: str) -> float:
    """A number that a converter needs when compiling."""
    if not isinstance(x, int | float):
        raise UnsupportedError(f"{what} must be a constant")
    return x


def item(x: Tensor) -> Scalar:
    """The only element."""
    if x.dtype.is_float:
        return SymFloat(ew.cast(views.reshape(x, ()), float64))
    value = only_element(x)
    if x.dtype is bool_:
        return _as_bool(value)
    # Reading saturates, so a value at the limit may have been any larger one.
    require(between(1 - MAX_VALUE, value, MAX_VALUE - 1), "an integer that leaves a tensor must lie within ±2**61")
    return value


def _as_bool(condition: Size) -> bool | SymBool:
    return bool(condition) if isinstance(condition, int) else SymBool(condition)


# Arithmetic

FUNCTIONS: dict[str, Callable[..., Scalar]] = {}  # by the name that Python or PyTorch gives each


def _define(
    name: str,
    on_numbers: Callable[..., Scalar],
    on_sizes: Callable[..., Scalar] | None,
    on_floats: Callable[..., Scalar] | None,
) -> None:
    """`on_floats` takes float64 tensors, and serves for integers too if there is no `on_sizes`."""

    def function(*operands: Scalar) -> Scalar:
        if all(isinstance(x, int | float) for x in operands):
            try:
                return on_numbers(*operands)
            except (ArithmeticError, ValueError):
                pass  # It fails again below, or gives what floats give.
        if on_sizes and not any(own_dtype(x).is_float for x in operands):
            return on_sizes(*map(as_size, operands))
        if on_floats is None:
            raise UnsupportedError(f"{name} cannot take a float")
        return on_floats(*(as_tensor(x, float64) for x in operands))

    FUNCTIONS[name] = function


def _floats(function: Callable[..., Tensor]) -> Callable[..., Scalar]:
    return lambda *operands: SymFloat(function(*operands))


def _integers(function: Callable[..., Tensor]) -> Callable[..., Scalar]:
    return lambda *operands: item(ew.cast(function(*operands), int64))


def _nonzero(divisor: Size) -> Size:
    require(sizes.truth(divisor), "integer division by zero")
    return divisor


def _power(base: Size, exponent: Size) -> Scalar:
    if isinstance(exponent, int) and 0 <= exponent <= 8:
        return sizes.product([base] * exponent)
    if isinstance(exponent, int) and exponent < 0:
        return FUNCTIONS["pow"](base, float(exponent))
    require(sizes.less_equal(0, exponent), "an integer cannot be raised to the negative power ", exponent)
    return item(ew.power(scalar(base), scalar(exponent)))


def _define_comparison(name: str, on_sizes: Callable[[Size, Size], Size], on_floats: Callable[..., Tensor]) -> None:
    _define(name, getattr(operator, name), lambda a, b: _as_bool(on_sizes(a, b)), lambda a, b: item(on_floats(a, b)))


def _define_logic(name: str, on_conditions: Callable[[Size, Size], Size], on_bits: ew.Elementwise) -> None:
    def function(a: Scalar, b: Scalar) -> Scalar:
        if own_dtype(a) is own_dtype(b) is bool_:
            return _as_bool(on_conditions(as_size(a), as_size(b)))
        return item(on_bits(scalar(as_size(a)), scalar(as_size(b))))

    FUNCTIONS[name] = function


def _same(x: Size) -> Size:
    return x


def _choose(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    holds = as_condition(condition)
    if own_dtype(a).is_float or own_dtype(b).is_float:
        return SymFloat(ew.where(scalar(holds, bool_), as_tensor(a, float64), as_tensor(b, float64)))
    chosen = sizes.select(holds, as_size(a), as_size(b))
    return _as_bool(chosen) if own_dtype(a) is own_dtype(b) is bool_ else chosen


def _round(x: Scalar, digits: int | None = None) -> Scalar:
    if digits is not None:
        raise UnsupportedError("rounding a number to some digits is not supported")
    return item(ew.cast(ew.whole("round", as_tensor(x)), int64))


_define("add", operator.add, operator.add, _floats(ew.add))
_define("sub", operator.sub, operator.sub, _floats(ew.subtract))
_define("mul", operator.mul, operator.mul, _floats(ew.multiply))
_define("truediv", operator.truediv, None, _floats(ew.divide))
_define("floordiv", operator.floordiv, lambda a, b: a // _nonzero(b), _floats(ew.floor_divide))
_define("mod", operator.mod, lambda a, b: a % _nonzero(b), _floats(ew.modulo))
_define("pow", operator.pow, _power, _floats(ew.power))
_define("lshift", operator.lshift, lambda a, b: a * as_size(_power(2, b)), None)
_define("rshift", operator.rshift, lambda a, b: a // as_size(_power(2, b)), None)
_define("neg", operator.neg, operator.neg, _floats(ew.negative))
_define("pos", operator.pos, _same, SymFloat)
_define("abs", abs, lambda x: sizes.maximum(x, -x), _floats(ew.absolute))
_define("min", min, sizes.minimum, _floats(ew.minimum))
_define("max", max, sizes.maximum, _floats(ew.maximum))
_define("float", float, None, SymFloat)
_define("int", int, _same, _integers(ew.truncate))
_define("trunc", math.trunc, _same, _integers(ew.truncate))
_define("floor", math.floor, _same, _integers(ew.floor))
_define("ceil", math.ceil, _same, _integers(ew.MATH["ceil"]))
_define("log2", math.log2, None, _floats(lambda x: ew.divide(ew.log(x), math.log(2))))
for _name in "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan":
    _define(_name, getattr(math, _name), None, _floats(ew.MATH[_name]))

_define_comparison("eq", sizes.equal, ew.equal)
_define_comparison("ne", lambda a, b: 1 - sizes.equal(a, b), lambda a, b: ew.bit_not(ew.equal(a, b)))
_define_comparison("lt", sizes.less, ew.less)
_define_comparison("le", sizes.less_equal, ew.less_equal)
_define_comparison("gt", lambda a, b: sizes.less(b, a), lambda a, b: ew.less(b, a))
_define_comparison("ge", lambda a, b: sizes.less_equal(b, a), lambda a, b: ew.less_equal(b, a))
_define_logic("and", sizes.minimum, ew.bit_and)
_define_logic("or", sizes.maximum, ew.bit_or)
_define_logic("xor", lambda a, b: 1 - sizes.equal(a, b), ew.bit_xor)
FUNCTIONS["not"] = lambda x: _as_bool(1 - as_condition(x))
FUNCTIONS["sum"] = lambda terms: functools.reduce(FUNCTIONS["add"], terms)
FUNCTIONS["ite"] = _choose
FUNCTIONS["round"] = _round


def function_named(name: str) -> Callable[..., Scalar] | None:
    """For a name such as `and_`, `sym_max` or `_sym_sqrt`."""
    return FUNCTIONS.get(name.strip("_").removeprefix("sym_"))
