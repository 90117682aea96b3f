"""Hybrid script as users write it: without decorators, with NumPy's dtypes and scalars, and with checked indices."""

from __future__ import annotations

import ast
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from dynvm.hybrid.evaluator import Evaluator, is_dynamic
from dynvm.hybrid.intrinsics import Loop
from dynvm.hybrid.lowering import Lowering
from dynvm.hybrid.script import Script
from dynvm.hybrid.tensors import Tensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import ALL, DType, bool_, dtype_of, float32, int64
from dynvm.ir.exprs import Expr, as_expr, cast
from dynvm.ir.indexing import ravel
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Size

_LARGEST_TABLE = 256
_UNROLLED = 8  # a reduction this short is written out, so that its variable can index a shape
_FOLDS: dict[Any, str] = {sum: "add", min: "min", max: "max", any: "or", all: "and"}
_ON_NUMBERS: dict[str, Any] = {"add": operator.add, "min": min, "max": max, "or": operator.or_, "and": operator.and_}


def _is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), DType) and hasattr(value, "ndim")


def _not_a_tensor(value: Any) -> Any:
    if _is_tensor(value):
        hint = "give an index for each axis; the element of a tensor of rank 0 is `x[()]`"
        raise TypeError(f"hybrid script computes with numbers, not with a tensor of rank {value.ndim}\n  hint: {hint}")
    return value


def holds_run_time_values(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(holds_run_time_values, value))
    return is_dynamic(value) or _is_tensor(value)


class UserCode(Evaluator):
    """What every evaluation of a user's script shares."""

    def __init__(self) -> None:
        super().__init__()
        self.special[len] = lambda value: value.shape[0] if _is_tensor(value) else len(value)

    def placed(self, *message: Any) -> Message:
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
            if isinstance(callee, Script) or (callee.__hash__ is not None and callee in self.special):
                raise
            problem = f"`{getattr(callee, '__name__', callee)}` cannot take values that are known only at run time"
            raise TypeError(f"{problem}\n  hint: use the functions of dynvm.script") from None

    def operate(self, operation: Callable[..., Any], *operands: Any) -> Any:
        return super().operate(operation, *map(_not_a_tensor, operands))

    def truth(self, value: Any) -> Any:
        return super().truth(_not_a_tensor(value))

    def value(self, node: Any) -> Any:
        value = super().value(node)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(node, ast.FormattedValue) and not (is_dynamic(value) or isinstance(value, (tuple, list))):
            return str(value)
        return value.numpy if isinstance(value, DType) else value  # as when the script runs on NumPy arrays

    def get(self, owner: Any, key: Any, attribute: bool) -> Any:
        if attribute and (_is_tensor(owner) or is_dynamic(owner)):
            known = ("shape", "ndim", "size", "dtype", "reshape") if _is_tensor(owner) else ("dtype",)
            if key not in known:
                kind = "tensor" if _is_tensor(owner) else "number"
                raise TypeError(f"in hybrid script a {kind} has no `{key}`, only {', '.join(known)}")
            owner = as_expr(owner) if is_dynamic(owner) else owner
        return super().get(owner, key, attribute)


class UserLowering(UserCode, Lowering):
    """What kernels and formulas share. A subclass says how an access is checked, and what a reduction is."""

    def __init__(self) -> None:
        super().__init__()
        self.special[float] = lambda value: _to_float(value) if is_dynamic(value) else float(value)
        self.special[bool] = self.truth
        self.special |= {dtype.numpy.type: functools.partial(cast, dtype=dtype) for dtype in ALL}

    def access(self, conditions: list[tuple[Any, Message]], element: Callable[[], Any]) -> Any:
        """`element()`, which is in range only if all the conditions hold."""
        raise NotImplementedError

    def sweep(self, combine: str, extent: Any, term: Callable[[Size], Any]) -> Any:
        """Fold `term(i)` over `range(extent)`."""
        raise NotImplementedError

    # Tensors

    def limits(self, tensor: Tensor, key: Any) -> tuple[tuple[Any, ...], list[tuple[Any, Message]]]:
        """The index for `key`, and what is not proved of its being in range."""
        index, conditions = self.keep("index", key if isinstance(key, tuple) else (key,)), []
        if len(index) > tensor.ndim:
            raise IndexError(f"{len(index)} indices for a tensor of rank {tensor.ndim}")
        for axis, (given, extent) in enumerate(zip(index, tensor.shape)):
            if not (sizes.is_size(given) or (isinstance(given, Expr) and not given.dtype.is_float)):
                raise TypeError("an index must be an integer: hybrid script has no slices of tensors, masks or floats")
            at = given + extent if isinstance(given, int) and given < 0 else given
            at = cast(at, int64) if isinstance(at, Expr) else at
            parts = [self.operate(operator.le, 0, at), self.operate(operator.lt, at, extent)]
            if unproved := [as_expr(part) for part in parts if part is not True]:
                message = self.placed("index ", given, f" is out of range for axis {axis} of size ", extent)
                conditions.append((functools.reduce(operator.and_, unproved), message))
        return index, conditions

    def get(self, owner: Any, key: Any, attribute: bool) -> Any:
        if attribute:
            is_reshape = isinstance(owner, Tensor) and key == "reshape"
            return _Reshape(self, owner) if is_reshape else super().get(owner, key, True)
        if isinstance(owner, (tuple, list, np.ndarray)) and holds_run_time_values(key):
            owner = _table(owner)
        if not isinstance(owner, Tensor):
            return super().get(owner, key, False)
        index, conditions = self.limits(owner, key)
        if len(index) == owner.ndim:
            return self.access(conditions, lambda: owner[index])
        return self.row(owner, index, conditions)

    def row(self, owner: Tensor, index: tuple[Any, ...], conditions: list[tuple[Any, Message]]) -> Tensor:
        return self.access(conditions, lambda: owner[index])

    def reshape(self, tensor: Tensor, *given: Any) -> Tensor:
        shape = given[0] if len(given) == 1 and isinstance(given[0], tuple) else given
        open_axis = [isinstance(size, int) and size == -1 for size in shape]
        shape = tuple(1 if is_open else self.extent(size) for size, is_open in zip(shape, open_axis))
        rest = sizes.floordiv(tensor.size, sizes.product(shape))
        shape = tuple(rest if is_open else size for size, is_open in zip(shape, open_axis))
        same = self.operate(operator.eq, sizes.product(shape), tensor.size)
        self.require(same, Message.of("cannot reshape ", tensor.shape, " to ", shape))
        return tensor.reshape(*shape)

    def extent(self, value: Any) -> Size:
        """The size of an axis that the script makes."""
        value = self.keep("extent", self.integer(value, "a size"))
        self.require(self.within(value, sizes.MAX_DIM), Message.of("an axis cannot have a size of ", value))
        return self.size(value, "extent")

    @staticmethod
    def integer(value: Any, what: str) -> Any:
        if not (sizes.is_size(value) or (isinstance(value, Expr) and not value.dtype.is_float)):
            raise TypeError(f"{what} must be an integer, not {described(value)}")
        return cast(value, int64) if isinstance(value, Expr) else value * 1

    def within(self, value: Any, most: Any) -> Any:
        low, high = self.operate(operator.le, 0, value), self.operate(operator.le, value, most)
        return high if low is True else low if high is True else self.operate(operator.and_, low, high)

    # Reductions

    def value(self, node: Any) -> Any:
        match node:
            case ast.Call(ast.Name() as callee, [ast.GeneratorExp(item, clauses)], []):
                function = self.value(callee)
                if combine := next((name for builtin, name in _FOLDS.items() if builtin is function), None):
                    outer = self.frame.names
                    total = self.fold(combine, item, clauses)
                    self.frame.names = outer
                    return function(()) if total is None else total
        return super().value(node)

    def trips(self, over: Loop) -> tuple[Any, Any, Any]:
        """The start and step of a loop, and its number of iterations, which may be negative."""
        limits = over.start, over.stop, over.step
        start, stop, step = (self.keep("limit", self.integer(limit, "the limit of a range")) for limit in limits)
        if isinstance(step, int) and step == 0:
            raise ValueError("the step of a range cannot be 0")
        span = self.operate(operator.sub, stop, start)
        return start, step, span if isinstance(step, int) and step == 1 else self._trips(span, step)

    def fold(self, combine: str, item: ast.expr, clauses: list[ast.comprehension]) -> Any:
        """The reduction of a generator, or None if it is known to be empty."""
        if not clauses:
            value = self.condition(item) if combine in ("and", "or") else self.value(item)
            return cast(value, int64) if combine == "add" and getattr(value, "dtype", None) is bool_ else value
        clause, outer = clauses[0], self.frame.names
        hidden = {node.id for node in ast.walk(clause.target) if isinstance(node, ast.Name)}

        def kept(tests: list[ast.expr]) -> Any:
            if not tests:
                return self.fold(combine, item, clauses[1:])
            if isinstance(test := self.condition(tests[0]), bool):
                return kept(tests[1:]) if test else None
            found: list[Expr] = []

            def then() -> Expr:
                value = kept(tests[1:])
                found.append(exprs.identity(combine, int64) if value is None else as_expr(value))
                return found[0]

            return self.fork(test, then, lambda: exprs.identity(combine, found[0].dtype))

        def term(element: Any) -> Any:
            self.frame.names = {name: value for name, value in outer.items() if name not in hidden}
            self.store(clause.target, element)
            return self.keep("term", kept(clause.ifs))

        over = self.value(clause.iter)
        if isinstance(over, Loop):
            start, step, extent = self.trips(over)

            def at(index: Size) -> Any:
                value = term(self.operate(operator.add, start, self.operate(operator.mul, index, step)))
                return exprs.identity(combine, bool_ if combine in ("and", "or") else int64) if value is None else value

            if isinstance(extent, int) and extent <= _UNROLLED and isinstance(start, int) and isinstance(step, int):
                over = range(start, start + extent * step, step) if extent > 0 else over
            if isinstance(over, Loop):
                return self.sweep(combine, extent, at)
        terms = [value for value in map(term, over) if value is not None]
        return functools.reduce(functools.partial(self.operate, _ON_NUMBERS[combine]), terms) if terms else None


class _Reshape:
    def __init__(self, lowering: UserLowering, tensor: Tensor) -> None:
        self.lowering, self.tensor = lowering, tensor

    def __call__(self, *shape: Any) -> Tensor:
        return self.lowering.reshape(self.tensor, *shape)


def _to_float(value: Any) -> Expr:
    return as_expr(value) if as_expr(value).dtype.is_float else cast(value, float32)


def _table(items: Any) -> Tensor:
    """Numbers that are known now, or sizes, as a tensor that a run-time index can read."""
    array = items if isinstance(items, np.ndarray) else np.array(items, object)
    if not 0 < array.size <= _LARGEST_TABLE:
        problem = f"a table that is indexed at run time needs 1 to {_LARGEST_TABLE} elements, not {array.size}"
        raise TypeError(f"{problem}\n  hint: pass it to the operator as an input")
    numbers = [item.item() if isinstance(item, np.generic) else item for item in array.flat]
    values = exprs.unify(*numbers) if array.dtype == object else [cast(n, dtype_of(array.dtype)) for n in numbers]

    def pick(at: Expr, low: int, high: int) -> Expr:
        middle = (low + high) // 2
        return (
            values[low] if high - low == 1 else exprs.select(at < middle, pick(at, low, middle), pick(at, middle, high))
        )

    return Tensor(array.shape, values[0].dtype, lambda *at: pick(as_expr(ravel(at, array.shape)), 0, array.size))


def described(value: Any) -> str:
    """A value that is out of place, for a message."""
    if _is_tensor(value) or isinstance(value, np.ndarray):
        return "a tensor"
    if is_dynamic(value):
        return f"a number of type {as_expr(value).dtype}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if type(value) is object:
        return "something that differs in form from path to path"
    return repr(value) if value is None or isinstance(value, (int, float, str)) else f"a {type(value).__name__}"
