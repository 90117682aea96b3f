"""The numbers inside a formula: indices, elements, and what is computed from them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from dynvm.errors import ModelError
from dynvm.frontend.python.arrays import Array, element_reader
from dynvm.frontend.python.dtypes import PUBLIC, ElementType, as_dtype, in_formulas
from dynvm.frontend.python.integers import Int, as_size, described
from dynvm.frontend.python.tracing import placed, refusal
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, bool_, float32, int64
from dynvm.ir.exprs import Choose, Const, Expr, as_expr, size_of
from dynvm.ir.sizes import Size, Symbol

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_LARGE = 1 << 24  # arithmetic with a larger factor, as in a hash, may be meant to wrap, which sizes never do
_HEAVIEST = 200  # atoms in a polynomial; a longer one is no index, and would be slow to simplify
_HIGHEST_POWER = 8  # up to this, multiplying out is estimated to be cheaper than `pow`
_ON_SIZES: dict[str, Callable[..., Size]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "mod")},
    **{"floordiv": sizes.floordiv, "min": sizes.minimum, "max": sizes.maximum},
    "abs": lambda a: sizes.maximum(a, -a),
}


class Counter(Symbol):
    """The index of a formula or of a reduction, which means nothing outside it."""

    __slots__ = ()


def _method(name: str, swap: bool = False) -> Callable[..., Scalar]:
    return placed(lambda *operands: operate(name, *(operands[::-1] if swap else operands)))


def _both(name: str) -> tuple[Callable[..., Scalar], Callable[..., Scalar]]:
    return _method(name), _method(name, swap=True)


class Scalar:
    """A number in a formula. It has Python's arithmetic and comparisons, and `& | ~` for conditions."""

    __array_ufunc__ = None  # so that NumPy's scalars and run-time integers leave their operators to it

    def __init__(self, expr: Expr) -> None:
        self.expr = expr
        self.formula = element_reader.get()  # the one that was being traced when this number was made

    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("sub")
    __mul__, __rmul__ = _both("mul")
    __truediv__, __rtruediv__ = _both("div")
    __floordiv__, __rfloordiv__ = _both("floordiv")
    __mod__, __rmod__ = _both("mod")
    __and__, __rand__ = _both("and")
    __or__, __ror__ = _both("or")
    __xor__, __rxor__ = _both("xor")
    __lshift__, __rlshift__ = _both("shl")
    __rshift__, __rrshift__ = _both("shr")
    __lt__, __gt__ = _both("lt")
    __le__, __ge__ = _both("le")
    __eq__, __ne__ = _method("eq"), _method("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("not")
    __rpow__ = _method("pow", swap=True)
    __hash__ = object.__hash__

    def __pow__(self, exponent: Number) -> Scalar:
        if isinstance(exponent, int) and 1 <= exponent <= _HIGHEST_POWER:
            return functools.reduce(operator.mul, [self] * exponent)
        return power(self, exponent)

    @property
    def dtype(self) -> ElementType:
        return PUBLIC[self.expr.dtype]

    def astype(self, dtype: DTypeLike) -> Scalar:
        return cast(self, dtype)

    def __bool__(self) -> bool:
        raise refusal(
            "Python cannot branch inside a formula, which is run once for all its elements",
            "use if_then_else; & | ~ for `and`, `or`, `not`; and minimum and maximum for min and max",
        )

    def __index__(self) -> int:
        raise refusal(
            "a number in a formula cannot become a Python number",
            "use reduce_axis instead of range, dv.asarray(w)[i] for a NumPy array, and the maths of dynvm.kernels",
        )

    __int__ = __float__ = __index__

    def __array__(self, *args: object, **keywords: object) -> int:
        return self.__index__()

    def __repr__(self) -> str:
        return f"Scalar({self.expr.dtype if (size := size_of(self.expr)) is None else size})"


# What a formula computes with. An array must have rank 0.
Number: TypeAlias = Scalar | Int | Array | float | np.generic | np.ndarray


def expr_of(x: object) -> Expr:
    if isinstance(x, Array) and x.ndim == 0 and (read := element_reader.get()):
        x = read(x, ())
    if isinstance(x, Scalar):
        if x.formula is not None and x.formula is not element_reader.get():
            raise ModelError("this number belongs to another formula\n  hint: make that a stage, and read its element")
        return x.expr
    if isinstance(x, Int):
        return exprs.cast(as_size(x), bool_ if x.is_bool else int64)
    if isinstance(x, (np.generic, np.ndarray)) and x.ndim == 0:
        return Const(x.item(), as_dtype(x.dtype).wide)
    if isinstance(x, (int, float)) and not (isinstance(x, int) and not int64.lowest <= x <= int64.highest):
        return as_expr(x)
    hint = "\n  hint: give it an index for each axis" if isinstance(x, Array) else ""
    raise ModelError(f"a formula computes with single numbers, not {described(x)}{hint}")


def unified(*operands: Number, floats: bool = False) -> list[Expr]:
    """The operands in one dtype: the widest float among them, or else NumPy's choice. Python's floats are float32."""
    given = list(map(expr_of, operands))
    weak = [type(x) in (int, float) or (isinstance(x, Array) and x.weak) for x in operands]
    strong = [expr.dtype for expr, is_weak in zip(given, weak) if not is_weak]
    dtype: DType
    if floats or any(expr.dtype.is_float for expr in given):
        dtype = max((each for each in strong if each.is_float), key=lambda each: each.bits, default=float32)
    else:
        dtype = as_dtype(np.result_type(*(each.numpy for each in strong or [int64])))
        literals = [x for x, is_weak in zip(operands, weak) if is_weak]
        fits = all(isinstance(x, int) and dtype.lowest <= x <= dtype.highest for x in literals)
        dtype = dtype if not literals or (fits and dtype is not bool_) else as_dtype(np.result_type(dtype.numpy, int))
    return [exprs.cast(x if type(x) is float else expr, dtype) for x, expr in zip(operands, given)]


def operate(name: str, *operands: Number) -> Scalar:
    args = unified(*operands, floats=name == "div" or name in exprs.FLOAT_FUNCTIONS)
    dtype = args[0].dtype
    known = [size for size in map(size_of, args) if size is not None]
    if name in _ON_SIZES and len(known) == len(args) and not (name in ("floordiv", "mod") and known[1] == 0):
        if _never_wraps(size := _ON_SIZES[name](*known)):
            return Scalar(as_expr(size))
    if dtype.is_float and name in ("and", "or", "xor", "not", "shl", "shr"):
        raise ModelError(f"bitwise operators cannot take {dtype}\n  hint: put each comparison in parentheses")
    if dtype is bool_ and name not in ("and", "or", "xor", "not", "eq", "ne"):
        if name in ("min", "max"):
            return Scalar(exprs.op("and" if name == "min" else "or", *args))
        args = [exprs.cast(arg, int64) for arg in args]
    return Scalar(exprs.op(name, *args))


def _never_wraps(size: Size) -> bool:
    """Whether `size` is sure to fit in 64 bits, or is a sum of indices times strides, as a position in memory is."""
    if sizes.weight(size) > _HEAVIEST or any(abs(factor) > _LARGE for factor in sizes.terms_of(size).values()):
        return False
    return max(map(abs, sizes.bounds(size))) <= sizes.MAX_VALUE or all(
        len(monomial) <= 3 and sum(any(isinstance(s, Counter) for s in atom.symbols) for atom in monomial) <= 1
        for monomial in sizes.terms_of(size)
    )


def _function(name: str, meaning: str, operation: str | None = None, arity: int = 1) -> Callable[..., Scalar]:
    def function(*operands: Number) -> Scalar:
        if len(operands) != arity:
            raise ModelError(f"{name} takes {arity} number{'s' if arity > 1 else ''}, not {len(operands)}")
        return operate(operation or name, *operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return placed(function)


sqrt = _function("sqrt", "The square root.")
exp = _function("exp", "The exponential.")
log = _function("log", "The natural logarithm.")
tanh = _function("tanh", "The hyperbolic tangent.")
erf = _function("erf", "The error function.")
sin = _function("sin", "The sine.")
cos = _function("cos", "The cosine.")
floor = _function("floor", "Round down, to a float.")
ceil = _function("ceil", "Round up, to a float.")
power = _function("power", "The first number to the power of the second, as a float.", "pow", 2)
minimum = _function("minimum", "The lesser of two numbers, or NaN if either is.", "min", 2)
maximum = _function("maximum", "The greater of two numbers, or NaN if either is.", "max", 2)


@placed
def cast(value: Number, dtype: DTypeLike) -> Scalar:
    """Convert a number. Floats round toward zero and saturate, NaN gives 0, and integers wrap."""
    return Scalar(exprs.cast(value if type(value) is float else expr_of(value), in_formulas(dtype)))


@placed
def if_then_else(condition: Number, a: Number, b: Number) -> Scalar:
    """`a if condition else b`. Only the one that is chosen is computed, so the other may read out of range."""
    test = exprs.cast(expr_of(condition), bool_)
    then, otherwise = unified(a, b)
    return Scalar((then if test.value else otherwise) if isinstance(test, Const) else Choose(test, then, otherwise))
