"""Hybrid script as users write it: without decorators, with NumPy's dtypes and scalars, and with checked indices."""

from __future__ import annotations

import ast
import functools
import math
import operator
import types
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dynvm.hybrid.evaluator import Evaluator
from dynvm.hybrid.folds import Folding
from dynvm.hybrid.script import Script
from dynvm.hybrid.tensors import Index, KernelTensor
from dynvm.hybrid.values import described, holds_run_time_values, is_dynamic, is_integer, is_tensor
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import ALL, DType, bool_, dtype_of, float32, int64
from dynvm.ir.exprs import Expr, Integer, Scalar, as_expr, cast, in_range
from dynvm.ir.indexing import ravel
from dynvm.ir.messages import Message
from dynvm.ir.sizes import MAX_DIM, MAX_VALUE, Shape, Size, SizeExpr, Symbol

# What must hold for an access to be in range, each with the message for when it does not.
Conditions: TypeAlias = list[tuple[Expr, Message]]
T = TypeVar("T")

# A table that is indexed at run time becomes a tree of selects, which costs an operation for each entry.
_LARGEST_TABLE = 256


def counter_below(name: str, extent: Scalar) -> Symbol:
    """The counter of a loop of `extent` iterations."""
    return Symbol(name, upper=extent - 1 if isinstance(extent, int | SizeExpr) else MAX_DIM)


def _not_a_tensor(value: object) -> object:
    if is_tensor(value):
        hint = "give an index for each axis; the element of a tensor of rank 0 is `x[()]`"
        raise TypeError(f"hybrid script computes with numbers, not with a tensor of rank {value.ndim}\n  hint: {hint}")
    return value


class UserCode(Evaluator):
    """What every evaluation of a user's script shares."""

    def __init__(self) -> None:
        super().__init__()
        self.special[len] = lambda value: value.shape[0] if is_tensor(value) else len(value)

    def placed(self, *message: object) -> Message:
        """A message for run time. The caller of the operator is named by whoever reports it."""
        return Message.of(*message, f"\n  in {self.frame.script.place(self.frame.line)}")

    def call(self, callee: Any, *args: Any, **kwargs: Any) -> Any:
        bound = (callee.__self__,) if isinstance(callee, types.MethodType) else ()
        function = callee.__func__ if bound else callee
        attributes = tuple(getattr(bound[0], "__dict__", {}).values()) if bound else ()
        library = (getattr(function, "__module__", None) or "").partition(".")[0]
        if library == "dynvm" or not holds_run_time_values((*args, *kwargs.values(), *attributes)):
            return super().call(callee, *args, **kwargs)
        if isinstance(function, types.FunctionType):
            # Run as a macro, it would take `size == 0` for false without a word.
            return super().call(Script(function), *bound, *args, **kwargs)
        try:
            return super().call(callee, *args, **kwargs)
        except (TypeError, AttributeError):
            if isinstance(callee, Script) or self.is_special(callee):
                raise
            problem = f"`{getattr(callee, '__name__', callee)}` cannot take values that are known only at run time"
            raise TypeError(f"{problem}\n  hint: use the functions of dynvm.script") from None

    def operate(self, operation: Callable[..., Any], *operands: Any) -> Any:
        return super().operate(operation, *map(_not_a_tensor, operands))

    def truth(self, value: object) -> Any:
        return super().truth(_not_a_tensor(value))

    def value(self, node: ast.expr) -> Any:
        value = super().value(node)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(node, ast.FormattedValue) and not (is_dynamic(value) or isinstance(value, (tuple, list))):
            return str(value)
        return value.numpy if isinstance(value, DType) else value  # as when the script runs on NumPy arrays

    def get(self, owner: Any, key: Any, attribute: bool) -> Any:
        if attribute and (is_tensor(owner) or is_dynamic(owner)):
            known = ("shape", "ndim", "size", "dtype", "reshape") if is_tensor(owner) else ("dtype",)
            if key not in known:
                kind = "tensor" if is_tensor(owner) else "number"
                raise TypeError(f"in hybrid script a {kind} has no `{key}`, only {', '.join(known)}")
            owner = as_expr(owner) if is_dynamic(owner) else owner
        return super().get(owner, key, attribute)


class CheckedTensor(KernelTensor):
    """A tensor as a user's script gets it. It checks its own indices, so it is safe in any function's hands."""

    def __init__(self, unchecked: KernelTensor, lowering: UserLowering) -> None:
        super().__init__(unchecked.shape, unchecked.dtype, None)
        self.unchecked, self._lowering = unchecked, lowering

    def __getitem__(self, key: Index) -> Any:
        lowering = self._lowering
        index, conditions = lowering.limits(self, key)
        if len(index) == self.ndim:
            return lowering.read(conditions, lambda: self.unchecked[index])
        return CheckedTensor(lowering.row(self.unchecked, index, conditions), lowering)

    def store(self, key: Index, value: Scalar) -> loops.Stmt:
        index, conditions = self._lowering.limits(self, key)
        return self._lowering.access(conditions, lambda: self.unchecked.store(index, value))

    def reshape(self, *given: Any) -> KernelTensor:
        return CheckedTensor(self.unchecked.reshape(*self._lowering.reshaped(self, given)), self._lowering)


class UserLowering(UserCode, Folding):
    """What kernels and formulas share. A subclass says how an access is checked."""

    def __init__(self) -> None:
        super().__init__()
        self.special[float] = lambda value: _to_float(value) if is_dynamic(value) else float(value)
        self.special[bool] = self.truth
        self.special |= {dtype.numpy.type: functools.partial(cast, dtype=dtype) for dtype in ALL}

    def access(self, conditions: Conditions, element: Callable[[], T]) -> T:
        """`element()`, which is in range only if all the conditions hold."""
        raise NotImplementedError

    def read(self, conditions: Conditions, element: Callable[[], Expr]) -> Expr:
        """An access that gives a number. A formula makes no other kind."""
        return self.access(conditions, element)

    # Tensors

    def limits(self, tensor: KernelTensor, key: object) -> tuple[tuple[Integer, ...], Conditions]:
        """The index for `key`, and what is not proved of its being in range."""
        index = self.keep("index", key if isinstance(key, tuple) else (key,))
        conditions: Conditions = []
        if len(index) > tensor.ndim:
            raise IndexError(f"{len(index)} indices for a tensor of rank {tensor.ndim}")
        for axis, (given, extent) in enumerate(zip(index, tensor.shape)):
            if not is_integer(given):
                raise TypeError("an index must be an integer: hybrid script has no slices of tensors, masks or floats")
            _refuse_mask(given)
            at = given + extent if isinstance(given, int) and given < 0 else given
            if (inside := self.below(at, extent)) is not True:
                message = self.placed("index ", given, f" is out of range for axis {axis} of size ", extent)
                conditions.append((as_expr(inside), message))
        return index, conditions

    def get(self, owner: Any, key: Any, attribute: bool) -> Any:
        if not attribute and isinstance(owner, (tuple, list, np.ndarray)) and holds_run_time_values(key):
            if not isinstance(owner, np.ndarray) and isinstance(key, Expr) and key.dtype is bool_:
                key = cast(key, int64)  # as Python takes it for a tuple, though NumPy does not for an array
            owner = CheckedTensor(_table(owner), self)
        return super().get(owner, key, attribute)

    def row(self, owner: KernelTensor, index: tuple[Integer, ...], conditions: Conditions) -> KernelTensor:
        return self.access(conditions, lambda: owner[index])

    def reshaped(self, tensor: KernelTensor, given: tuple[Any, ...]) -> Shape:
        """The shape that `tensor.reshape(*given)` has."""
        shape = given[0] if len(given) == 1 and isinstance(given[0], tuple) else given
        open_axis = [isinstance(size, int) and size == -1 for size in shape]
        if sum(open_axis) > 1:
            raise ValueError("only one axis of a shape can be -1")
        shape = self.shape_of(tuple(1 if is_open else size for size, is_open in zip(shape, open_axis)), [tensor.size])
        rest = sizes.floordiv(tensor.size, sizes.product(shape))
        shape = tuple(rest if is_open else size for size, is_open in zip(shape, open_axis))
        same = self.operate(operator.eq, sizes.product(shape), tensor.size)
        self.require(same, Message.of("cannot reshape ", tensor.shape, " to ", shape))
        return shape

    def shape_of(self, given: object, existing: Container[Size] = ()) -> Shape:
        """A shape that the script makes. If its product could wrap, an index could be in range and yet miss.

        It cannot if the shape only regroups the factors of one of the `existing` tensors' sizes.
        """
        if not isinstance(given, tuple):
            raise TypeError(f"a shape must be a tuple of sizes, such as `(n,)`, not {described(given)}")
        if all(map(_is_product, given)) and sizes.product(given) in existing:
            return tuple(size * 1 for size in given)
        shape = tuple(map(self.extent, given))
        if len(shape) > 1 and math.prod(max(map(abs, sizes.bounds(size))) for size in shape) > MAX_VALUE:
            self.require(self.is_countable(shape), Message.of("the shape ", shape, " has too many elements"))
        return shape

    def is_countable(self, shape: Shape) -> Expr | bool:
        """Whether the product of `shape` is far from wrapping. It is estimated in floats, which do not wrap."""
        if all(isinstance(extent, int) for extent in shape):
            return False
        estimate = functools.reduce(operator.mul, (cast(extent, float32) for extent in shape))
        return ~(estimate > float(MAX_VALUE))  # An empty shape may give NaN, as infinity times zero.

    def extent(self, value: Scalar) -> Size:
        """The size of an axis that the script makes."""
        value = self.keep("extent", self.integer(value, "a size"))
        self.require(self.below(value, MAX_DIM + 1), Message.of("an axis cannot have a size of ", value))
        return self.size(value, "extent")

    def below(self, value: Scalar, stop: Size) -> Expr | bool:
        """Whether `0 <= value < stop`. It is a Python bool if that is plain from the two alone."""
        if isinstance(value, int | SizeExpr):
            inside = sizes.minimum(sizes.less_equal(0, value), sizes.less(value, stop))
            if inside == 0 or (inside == 1 and _is_exact(value) and not sizes.may_wrap(stop)):
                return bool(inside)
        test = in_range(value, stop)
        return test.value if isinstance(test, exprs.Const) else test


def _is_exact(size: Size) -> bool:
    """Whether no overflow can spoil a proof from `size` and the limits of the loops whose counters it has."""
    return not sizes.may_wrap(size) and all(_is_exact(symbol.upper) for symbol in sizes.symbols_of([size]))


def _is_product(value: object) -> bool:
    return isinstance(value, int | SizeExpr) and len(sizes.terms_of(value)) == 1 and sizes.bounds(value)[0] >= 0


def _refuse_mask(index: object) -> None:
    if isinstance(index, bool) or (isinstance(index, Expr | KernelTensor) and index.dtype is bool_):
        raise TypeError("an index cannot be a bool, which NumPy takes for a mask\n  hint: write `int(...)` round it")


def _to_float(value: Scalar) -> Expr:
    return as_expr(value) if as_expr(value).dtype.is_float else cast(value, float32)


def _table(items: Sequence[Scalar] | np.ndarray) -> KernelTensor:
    """Numbers that are known now, or sizes, as a tensor that a run-time index can read."""
    array = items if isinstance(items, np.ndarray) else np.array(items, object)
    if not 0 < array.size <= _LARGEST_TABLE:
        problem = f"a table that is indexed at run time needs 1 to {_LARGEST_TABLE} elements, not {array.size}"
        raise TypeError(f"{problem}\n  hint: pass it to the operator as an input")
    numbers = [item.item() if isinstance(item, np.generic) else item for item in array.flat]
    values = exprs.unify(*numbers) if array.dtype == object else [cast(n, dtype_of(array.dtype)) for n in numbers]

    def pick(at: Expr, low: int, high: int) -> Expr:
        if high - low == 1:
            return values[low]
        middle = (low + high) // 2
        return exprs.select(at < middle, pick(at, low, middle), pick(at, middle, high))

    return KernelTensor(array.shape, values[0].dtype, lambda *at: pick(as_expr(ravel(at, array.shape)), 0, array.size))
