"""`Array`, the tensor that a model computes with, and how other values become tensors."""

from __future__ import annotations

import contextvars
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import xxhash

from dynvm.errors import ModelError, UnsupportedError
from dynvm.frontend.python.dtypes import PUBLIC, ElementType, as_dtype, result_type
from dynvm.frontend.python.integers import Int, as_size, described, fixed, from_size
from dynvm.frontend.python.tracing import (
    LIBRARY,
    MadeBy,
    StageBuilder,
    Traced,
    operator_method,
    refusal,
    traced,
)
from dynvm.ir import graph, sizes
from dynvm.ir.dtypes import DType, bool_, float64, int64
from dynvm.ir.sizes import MAX_VALUE, Shape
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, active_builder, current, require, scalar
from dynvm.ops.operands import stretched
from dynvm.ops.primitive import axis_of

ArrayLike: TypeAlias = "Array | Int | np.ndarray | np.generic | float | list[Any] | tuple[Any, ...]"
IntLike: TypeAlias = "int | Int | Array | np.integer"
ShapeLike: TypeAlias = "IntLike | tuple[IntLike, ...] | list[Any]"
Axes: TypeAlias = "int | tuple[int, ...] | None"
DTypeLike: TypeAlias = "ElementType | np.dtype | type | str"

# Inside `kernels.compute`: what takes an array and an index, and gives that element as a number of the formula.
element_reader: contextvars.ContextVar[Callable[[Array, Any], Any] | None] = contextvars.ContextVar("at", default=None)
_weights: weakref.WeakValueDictionary[tuple[np.dtype, tuple[int, ...], bytes], graph.Array] = (
    weakref.WeakValueDictionary()
)


def _operators(name: str) -> tuple[Callable[[Array, object], Array], ...]:
    """`a + b`, its mirror, and `a += b`, which keeps the dtype and shape of `a` as in NumPy but makes a new array."""
    plain = operator_method(name)

    def in_place(self: Array, other: object) -> Array:
        result = plain(self, other)
        if result is NotImplemented or self.ndim == 0:  # NumPy's scalars are rebound too
            return result
        if not np.can_cast(result.dtype.dtype, self.dtype.dtype, "same_kind"):
            raise ModelError(f"cannot store {result.dtype} in an array of {self.dtype}\n  hint: write `a = a + b`")
        return Array(stretched(as_tensor(result, self.dtype), self.extents))

    in_place.__name__ = name
    return plain, operator_method(name, swap=True), traced(in_place)


def _method(name: str) -> Callable[..., Array]:
    def method(self: Array, *args: object, **keywords: object) -> Array:
        return LIBRARY[name](self, *args, **keywords)

    method.__name__ = name
    return method


class Array(Traced):
    """A tensor whose elements are known only at run time. It never changes, and otherwise acts as NumPy's arrays do.

    These functions are also methods: `all`, `any`, `argmax`, `argmin`, `argsort`, `astype`, `clip`, `cumsum`, `max`,
    `mean`, `min`, `nonzero`, `prod`, `ravel` (or `flatten`), `round`, `squeeze`, `std`, `sum`, `swapaxes`,
    `take` and `var`.
    """

    what = "array"

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor
        self.made_by: MadeBy | None = None

    def staged(self, made_by: MadeBy) -> Array:
        for operand in made_by.operands:
            if operand.tensor.value is self.tensor.value and operand.weak == self.weak:
                return operand
        result = Array(Tensor(self.tensor.value))  # without its operator, so that no later call looks through it
        result.made_by = made_by
        result.weak = self.weak
        return result

    def use(self) -> Tensor:
        # The tensor, as the active builder may refer to it. An array from outside any model is made again inside it.
        builder = current()
        if self.scope is not None:
            self.check_scope()
        elif isinstance(builder, StageBuilder):
            builder.operands[id(self)] = self
        elif self.made_by is not None and (again := self.made_by.again) is not None:
            return builder.once(self.made_by, lambda: again().tensor)
        else:
            raise ModelError("a model cannot use a placeholder\n  hint: make it a parameter of the function")
        return self.tensor

    @property
    def extents(self) -> Shape:
        if self.scope is None and self.made_by and not isinstance(active_builder(), StageBuilder | None):
            return self.use().shape
        return self.tensor.shape if active_builder() else self.tensor.value.shape

    @property
    def shape(self) -> tuple[Any, ...]:
        """An `int` for each axis of fixed size, and an `Int` for each other."""
        if active_builder():
            self.check_scope()
        return tuple(map(from_size, self.extents))

    @property
    def dtype(self) -> ElementType:
        """The type of the elements. It equals NumPy's dtype of the same name."""
        return PUBLIC[self.tensor.dtype]

    @property
    def ndim(self) -> int:
        """The number of axes, which is always fixed."""
        return self.tensor.ndim

    @property
    def size(self) -> int | Int:
        """The number of elements."""
        return from_size(sizes.product(map(as_size, self.shape)))

    @property
    def T(self) -> Array:
        """The array with its axes in reverse order."""
        return LIBRARY["transpose"](self)

    @property
    def mT(self) -> Array:
        """The array with its last two axes swapped."""
        return LIBRARY["swapaxes"](self, -1, -2)

    @property
    def at(self) -> Any:
        """`x.at[index].set(v)` is `x` with `x[index]` replaced. There are also `add`, `multiply`, `min` and `max`."""
        return LIBRARY["Array.at"](self)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __lt__, __le__, __gt__, __ge__ = map(operator_method, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = map(operator_method, ("equal", "not_equal"))
    __neg__, __pos__, __abs__, __invert__ = map(operator_method, ("negative", "positive", "abs", "invert"))
    __hash__ = object.__hash__

    sum, prod, mean, var, std, max, min = map(_method, ("sum", "prod", "mean", "var", "std", "max", "min"))
    any, all, argmax, argmin, cumsum = map(_method, ("any", "all", "argmax", "argmin", "cumsum"))
    astype, clip, round, take, argsort, nonzero = map(_method, "astype clip round take argsort nonzero".split())
    squeeze, swapaxes, ravel = map(_method, ("squeeze", "swapaxes", "ravel"))
    flatten = ravel

    def reshape(self, *shape: ShapeLike) -> Array:
        """`reshape(self, shape)`. The sizes may also be given one by one."""
        return LIBRARY["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: ShapeLike | None) -> Array:
        """`transpose(self, axes)`. The axes may also be given one by one."""
        return LIBRARY["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    @traced
    def item(self) -> Any:
        """The only element: an `Int` if it is an integer or a bool, and else a number that acts as Python's `float`."""
        if not self.dtype.is_float:
            size = as_size(self)  # which saturates
            inside = sizes.minimum(sizes.less(-MAX_VALUE, size), sizes.less(size, MAX_VALUE))
            require(inside, "the element is too large for a run-time integer, which must lie within ±2**61")
            return from_size(size, is_bool=self.tensor.dtype is bool_)
        require(sizes.equal(as_size(self.size), 1), "expected a single number, but its shape is ", self.extents)
        number = Array(views.with_shape(as_tensor(self, float), ()))
        number.weak = True
        return number

    def __getitem__(self, index: object) -> Array:
        if (read := element_reader.get()) and not sys._getframe(1).f_globals.get("__name__", "").startswith("dynvm."):
            return read(self, index)
        return LIBRARY["Array.index"](self, index)

    def __setitem__(self, index: object, value: object) -> None:
        raise refusal("an array cannot be changed in place", "write `x = x.at[index].set(value)`")

    def __len__(self) -> int:
        if self.ndim == 0:
            raise refusal("an array of rank 0 has no length and no items", "use it as a number")
        if not isinstance(length := self.shape[0], int):
            raise refusal(
                f"Python cannot count or iterate over this array: its length, {length}, is not known until run time",
                "use x.shape[0] for the length, and dv.for_loop to go through it",
            )
        return length

    def __iter__(self) -> Iterator[Array]:
        return iter([self[at] for at in range(len(self))])

    def __bool__(self) -> bool:
        raise refusal(
            "Python cannot branch on an array: its value is not known until run time",
            "use dv.cond or dv.while_loop, dv.where for each element, and & | ~ for `and`, `or`, `not`",
        )

    def __index__(self) -> int:
        raise refusal(
            "an array cannot become a Python int: its value is not known until run time",
            "x.item() gives a run-time integer; use dv.for_loop instead of range, and dv.asarray(w)[x] to index",
        )

    __int__ = __index__

    def __repr__(self) -> str:
        return f"Array({self.dtype}{list(self.tensor.value.shape)})"


def as_tensor(x: object, dtype: object = None) -> Tensor:
    """The tensor for anything array-like. Arrays are cast to `dtype`, and Python's integers must fit in it."""
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(x, Array):
        tensor = x.use()
    elif isinstance(x, Int):
        return _from_int(x, wanted)
    elif isinstance(x, (list, tuple)) and _holds_traced(x):
        tensor = LIBRARY["stack"]([Array(as_tensor(item, wanted)) for item in x]).tensor
    else:
        tensor = _weight(_as_numpy(x, wanted))
    return ew.cast(tensor, wanted or tensor.dtype)


def _holds_traced(x: object) -> bool:
    return any(map(_holds_traced, x)) if isinstance(x, (list, tuple)) else isinstance(x, Traced)


def _from_int(x: Int, dtype: DType | None) -> Tensor:
    size = as_size(x)
    own = bool_ if x.is_bool else int64
    if dtype is not None and dtype.is_integer and dtype is not int64:
        fits = sizes.less_equal(dtype.lowest, size), sizes.less_equal(size, min(dtype.highest, MAX_VALUE))
        require(sizes.minimum(*fits), "the integer ", size, f" does not fit in {dtype}")
    return ew.cast(scalar(size, own), dtype or own)


def _as_numpy(x: object, dtype: DType | None) -> np.ndarray:
    if isinstance(x, np.ma.MaskedArray):
        raise UnsupportedError("masked arrays are not supported\n  hint: pass x.filled(value)")
    if isinstance(x, (np.ndarray, np.generic)):
        return np.asarray(x)
    if not isinstance(x, (int, float, list, tuple, range)):
        raise ModelError(f"expected an array or a number, not {described(x)}")
    try:
        with np.errstate(over="ignore"):
            return np.array(x, dtype.numpy if dtype else None)
    except (OverflowError, ValueError, TypeError) as fault:
        raise ModelError(f"cannot make an array of {described(x)}: {fault}") from None


def _weight(data: np.ndarray) -> Tensor:
    """A constant with a copy of `data`. Equal contents share one, however they were reached."""
    copy = np.array(data, as_dtype(data.dtype).numpy, order="C")
    key = copy.dtype, copy.shape, xxhash.xxh3_128_digest(copy.reshape(-1).view(np.uint8).data)
    return current().constant(_weights.setdefault(key, graph.Array(copy)))


def promoted(*operands: object) -> list[Tensor]:
    """The operands in the dtype that NumPy would give them together."""
    given = [x if is_weak(x) else Array(as_tensor(x)) for x in operands]
    dtype = result_type(*(x.dtype.dtype if isinstance(x, Array) and not x.weak else weak_type(x)() for x in given))
    return [as_tensor(x, dtype) for x in given]


def is_weak(x: object) -> bool:
    return x.weak if isinstance(x, Traced) else isinstance(x, (int, float)) and not isinstance(x, np.generic)


def weak_type(x: object) -> type:
    """Which of Python's numbers a weak operand acts as."""
    if isinstance(x, Array):
        return {"bool": bool, "float": float}.get(x.tensor.dtype.kind, int)
    if isinstance(x, bool) or (isinstance(x, Int) and x.is_bool):
        return bool
    return float if isinstance(x, float) else int


def along_axis(x: object, axis: object) -> tuple[Tensor, int]:
    """The tensor and the axis to work along, which for None is that of the flattened tensor."""
    tensor = as_tensor(x)
    return (views.flat(tensor), 0) if axis is None else (tensor, axis_of(fixed(axis, "axis"), tensor.ndim))


def floating(x: object) -> Tensor:
    """`x` as floats: its own, or float64 for integers."""
    tensor = as_tensor(x)
    return tensor if tensor.dtype.is_float else ew.cast(tensor, float64)
