"""Tensors defined by a formula for each element.

A formula may hold loops of its own, as `Reduce` and `Table` expressions. Lowering runs each at the outermost level
that its operands allow, so the statistics of a softmax or a layer norm are computed once per row with no more said.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, int64, pointer_to
from dynvm.ir.exprs import Const, Expr, Guard, Load, Scalar, Var, as_expr, cast, var_of
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Shape, Size, Symbol

_UNROLLED = 8  # integer reductions up to this long need no loop, which lets them be done on symbolic sizes
_culprit: contextvars.ContextVar[int | None] = contextvars.ContextVar("culprit", default=None)


class Sweep(Expr):
    """An expression that evaluates `args[1]` for each `var` in `range(args[0])`."""

    __slots__ = ("var",)

    def __init__(self, dtype: DType, var: Var, extent: Scalar, body: Expr) -> None:
        super().__init__(dtype, (cast(extent, int64), body))
        self.var = var


class Reduce(Sweep):
    """The values, folded with the operation `combine`."""

    __slots__ = ("combine",)

    def __init__(self, combine: str, index: Symbol, extent: Scalar, term: Expr) -> None:
        super().__init__(term.dtype, var_of(index), extent, term)
        self.combine = combine


class Table(Sweep):
    """A pointer to scratch that holds all the values."""

    __slots__ = ()


class RowTable(Table):
    """A table that is filled in vectors, even if its values hold loops. A `Table` of these has them end to end."""

    __slots__ = ()


def compute(shape: Shape, dtype: DType, element: Callable[..., Scalar], culprit: int | None = None) -> KernelTensor:
    """The tensor whose element at `index` is `element(*index)`. Its failed checks are blamed on `culprit`."""

    def read(*index: Size) -> Scalar:
        if 0 in shape:  # no element is ever read, and the formula may make no sense
            return Const(0, dtype)
        token = _culprit.set(culprit)
        try:
            return element(*index)
        finally:
            _culprit.reset(token)

    return KernelTensor(shape, dtype, read)


def axis(name: str, extent: Size) -> Size:
    """A fresh loop index."""
    return 0 if extent == 1 else Symbol(name, upper=extent - 1)


def reduce(combine: str, extents: Shape, element: Callable[..., Scalar]) -> Expr:
    """Fold `element(*index)` over every index in `extents` with the operation `combine`."""
    if not extents:
        return as_expr(element())
    extent = extents[0]
    index = axis("r", extent)
    body = reduce(combine, extents[1:], functools.partial(element, index))
    if not isinstance(index, Symbol):
        return body
    if extent == 0:
        return exprs.identity(combine, body.dtype)
    if isinstance(extent, int) and extent <= _UNROLLED and len(extents) == 1 and not body.dtype.is_float:
        if not any(isinstance(part, (Load, Sweep)) for part in exprs.walk([body])):
            return functools.reduce(functools.partial(exprs.op, combine), (as_expr(element(i)) for i in range(extent)))
    return Reduce(combine, index, extent, body)


def stage_rows(tensor: KernelTensor) -> KernelTensor:
    """`tensor`, with each row computed once into scratch, however often its elements are read."""
    extent = tensor.shape[-1]

    @functools.cache
    def table(row: Shape) -> Expr:
        index = Symbol("j", upper=extent - 1)
        return Table(pointer_to(tensor.dtype), var_of(index), extent, tensor[*row, index])

    return KernelTensor(tensor.shape, tensor.dtype, lambda *index: Load(table(index[:-1]), index[-1]))


def checked(condition: Scalar, value: Scalar, *message: object) -> Expr:
    """`value`, or a `DataError` with `message` where `condition` is false."""
    result = exprs.guard(condition, value, Message.of(*message))
    if isinstance(result, Guard) and result is not value:
        result.culprit = _culprit.get()
    return result


def checked_index(index: Expr, extent: Size) -> Expr:
    """An index that comes from data: counted from the end if negative, and refused if out of range."""
    given = cast(index, int64)
    inside = (given >= -extent) & (given < extent)
    wrapped = exprs.select(given < 0, given + extent, given)
    return checked(inside, wrapped, "index ", given, " is out of range for an axis of size ", extent)


def broadcast_to(tensor: KernelTensor, shape: Shape) -> KernelTensor:
    """`tensor` stretched to `shape`. An axis that may or may not be 1 gets a stride of 0 or 1."""
    if tensor.shape == shape:
        return tensor
    skipped = len(shape) - tensor.ndim
    axes = zip(tensor.shape, shape[skipped:], strict=True)
    strides = [1 if own == full else sizes.minimum(sizes.maximum(own - 1, 0), 1) for own, full in axes]
    return tensor.view(shape, lambda index: tuple(at * stride for at, stride in zip(index[skipped:], strides)))
