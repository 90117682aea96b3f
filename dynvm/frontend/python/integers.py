"""Integers that are known only at run time: sizes, counters and conditions. They live in registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dynvm.errors import ModelError
from dynvm.frontend.python.tracing import MadeBy, Traced, bindings, operator_method, refusal, traced
from dynvm.ir import sizes
from dynvm.ir.sizes import MAX_DIM, MAX_VALUE, Shape, Size, SizeExpr, Symbol
from dynvm.ops.builder import active_builder, current, only_element, require
from dynvm.ops.primitive import axes_of

_HIGHEST_POWER = 8  # that is still multiplied out as a size
_Method: TypeAlias = Callable[["Int", object], Any]  # It gives an integer or an array, as the other operand decides.


class Dim(Symbol):
    """A declared size. It is a template: each function that names it has a size of its own for it."""

    __slots__ = ()


def _method(name: str, rule: Callable[[Size, Size], Size], swap: bool = False, takes: str = "ints") -> _Method:
    """An operator that stays in registers if both operands are of the kind that it `takes`."""
    on_arrays = operator_method(name, swap)

    @traced
    def on_sizes(a: object, b: object) -> int | Int:
        return from_size(current().compact(rule(as_size(a), as_size(b))), is_bool=takes != "ints")

    def method(self: Int, other: object) -> Any:
        bools = self.is_bool and (isinstance(other, bool) or (isinstance(other, Int) and other.is_bool))
        if not isinstance(other, (int, Int)) or (takes == "bools" and not bools):
            # An `Int` may be sought among any objects, such as the None of an unnamed size.
            foreign = name in ("equal", "not_equal") and not isinstance(other, (Traced, float, np.ndarray, np.generic))
            return NotImplemented if foreign else on_arrays(self, other)
        return on_sizes(other, self) if swap else on_sizes(self, other)

    return method


def _both(name: str, rule: Callable[[Size, Size], Size], takes: str = "ints") -> tuple[_Method, _Method]:
    return _method(name, rule, takes=takes), _method(name, rule, True, takes)


def _quotient(a: Size, b: Size) -> Size:
    require(sizes.truth(b), "integer division by zero")
    return sizes.floordiv(a, b)


def _differ(a: Size, b: Size) -> Size:
    return 1 - sizes.equal(a, b)


class Int(Traced):
    """An integer or a condition whose value is known only at run time. It computes as Python's `int` does.

    It has 64 bits. Conditions combine with `&`, `|`, `^` and `~`.
    """

    what = "integer"
    weak = True

    def __init__(self, size: Size, is_bool: bool = False) -> None:
        super().__init__()
        self.size, self.is_bool = size, is_bool

    def staged(self, made_by: MadeBy) -> Int:
        if any(node.defines for node in made_by.nodes):
            raise refusal("outside a model, an integer cannot be read from an array", "do this in a dv.function")
        return Int(self.size, self.is_bool)

    __add__, __radd__ = _both("add", operator.add)
    __sub__, __rsub__ = _both("subtract", operator.sub)
    __mul__, __rmul__ = _both("multiply", operator.mul)
    __floordiv__, __rfloordiv__ = _both("floor_divide", _quotient)
    __mod__, __rmod__ = _both("remainder", lambda a, b: a - b * _quotient(a, b))
    __and__, __rand__ = _both("bitwise_and", sizes.minimum, "bools")
    __or__, __ror__ = _both("bitwise_or", sizes.maximum, "bools")
    __xor__, __rxor__ = _both("bitwise_xor", _differ, "bools")
    __lt__, __gt__ = _both("less", sizes.less, "comparands")
    __le__, __ge__ = _both("less_equal", sizes.less_equal, "comparands")
    __eq__ = _method("equal", sizes.equal, takes="comparands")
    __ne__ = _method("not_equal", _differ, takes="comparands")
    __truediv__, __rtruediv__ = operator_method("divide"), operator_method("divide", True)
    __lshift__, __rlshift__ = operator_method("left_shift"), operator_method("left_shift", True)
    __rshift__, __rrshift__ = operator_method("right_shift"), operator_method("right_shift", True)
    __rpow__ = operator_method("power", True)

    def __pow__(self, exponent: object) -> Any:
        if isinstance(exponent, int) and 0 <= exponent <= _HIGHEST_POWER:
            return functools.reduce(operator.mul, [self] * exponent, 1)
        if isinstance(exponent, int) and exponent < 0:
            exponent = float(exponent)
        return operator_method("power")(self, exponent)

    def __divmod__(self, other: object) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> int | Int:
        return 0 - self

    def __pos__(self) -> int | Int:
        return 0 + self

    def __abs__(self) -> int | Int:
        size = as_size(self)
        return from_size(sizes.maximum(size, -size))

    def __invert__(self) -> int | Int:
        return self ^ True if self.is_bool else -1 - self

    def __hash__(self) -> int:
        return hash(self.size)

    def __bool__(self) -> bool:
        condition = sizes.truth(as_size(self))
        builder = active_builder()
        known = builder.truth(condition) if builder else condition
        if not isinstance(known, int):
            raise refusal(
                f"Python cannot branch on {self}: its value is not known until run time",
                "use dv.cond or dv.while_loop; & | ~ for `and`, `or`, `not`; dv.minimum and dv.maximum for min and max",
            )
        return bool(known)

    def __index__(self) -> int:
        if not isinstance(size := as_size(self), int):
            raise refusal(
                f"{self} cannot become a Python int: its value is not known until run time",
                "use dv.for_loop instead of range, dv.zeros and the like instead of NumPy's, and dv.asarray(w)[:n]",
            )
        return size

    __int__ = __index__

    def __repr__(self) -> str:
        return str(bool(self.size) if self.is_bool and isinstance(self.size, int) else self.size)


_declared = functools.cache(Dim)


@traced
def dim(name: str, min: int = 0, max: int | None = None) -> Int:
    """A named size, for shapes in annotations and for arithmetic. Inputs are checked against `min` and `max`."""
    if not isinstance(name, str) or not name:
        raise ModelError(f"the name of a dim must be a string that is not empty, not {name!r}")
    low, high = fixed(min, "min"), MAX_DIM if max is None else fixed(max, "max")
    if not 0 <= low <= high <= MAX_DIM:
        raise ModelError(f"the dim {name} needs 0 <= min <= max <= 2**48, but has min={min} and max={max}")
    declared = Int(_declared(name, low, high))
    declared.scope = None
    return declared


def from_size(size: Size, is_bool: bool = False) -> int | Int:
    """A condition stays an `Int` even if it is decided, since `~True` is -2 to Python."""
    builder = active_builder()
    size = builder.facts.simplify(size) if builder else size
    return int(size) if isinstance(size, int) and not is_bool else Int(size, is_bool)


def as_size(x: object, what: str = "a size") -> Size:
    """The size for an int, an `Int`, or an integer array of one element."""
    if isinstance(x, SizeExpr):
        return x
    if isinstance(x, Int):
        x.check_scope()
        size = _bound(x.size)
        builder = active_builder()
        return builder.facts.simplify(size) if builder else size
    if isinstance(x, Traced):
        array: Any = x
        if not array.dtype.is_float:
            return traced(lambda: Int(only_element(array.use())))().size
    elif isinstance(x, int) or (isinstance(x, (np.generic, np.ndarray)) and x.size == 1 and x.dtype.kind in "biu"):
        if abs(value := int(x if isinstance(x, int) else x.item())) > MAX_VALUE:
            raise refusal(f"{value} is too large for {what}", "run-time integers lie within ±2**61")
        return value
    raise refusal(f"{what} must be an integer, not {described(x)}", "use // to divide, or astype to convert an array")


def _bound(size: Size) -> Size:
    known = bindings.get(None)
    dims = [symbol for symbol in sizes.symbols_of([size]) if isinstance(symbol, Dim)]
    if known is None or not dims:
        return size
    if missing := sorted(symbol.name for symbol in dims if symbol not in known):
        raise refusal(
            f"the dim {missing[0]} has no value here: no parameter of this function has it in its shape",
            "name it in the annotation of a parameter, or take the size from an array's shape",
        )
    return sizes.substitute(size, known)


def as_shape(shape: Any, what: str = "a size") -> Shape:
    """The sizes for one integer, or for a sequence of them."""
    several = isinstance(shape, (tuple, list, range)) or getattr(shape, "ndim", 0) == 1
    return tuple(as_size(size, what) for size in (shape if several else [shape]))


def as_extents(shape: object) -> Shape:
    """`as_shape`, checked to be the shape of an array."""
    extents = as_shape(shape)
    for size in extents:
        require(sizes.less_equal(0, size), "an array cannot have the shape ", extents, ": a size is negative")
    return current().facts.simplify_shape(extents)


def as_axes(axes: object, rank: int) -> tuple[int, ...]:
    """One axis or several, counted from the front. None is all."""
    given = range(rank) if axes is None else as_shape(axes, "axis")
    return axes_of([fixed(axis, "axis") for axis in given], rank)


def fixed(x: object, what: str) -> int:
    """An integer argument that decides what is compiled, such as an axis."""
    if not isinstance(size := as_size(x, what), int):
        raise ModelError(f"{what} must be known at compile time, but {size} is known only at run time")
    return size


def described(x: object) -> str:
    """A wrong argument, for a message."""
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return f"an array of {x.dtype}{list(x.shape)}"
    return repr(x) if x is None or isinstance(x, (int, float, complex, str, Int)) else f"a {type(x).__name__}"
