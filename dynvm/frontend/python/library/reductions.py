"""Functions that fold axes. Sums and products of integers are 64 bits wide, and their statistics are float64."""

from __future__ import annotations

from dynvm.errors import ModelError
from dynvm.frontend.python.arrays import Array, ArrayLike, Axes, DTypeLike, along_axis, as_tensor, floating
from dynvm.frontend.python.dtypes import as_dtype
from dynvm.frontend.python.integers import as_axes, as_size, fixed
from dynvm.frontend.python.tracing import library
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, int64, uint64
from dynvm.ops import elementwise as ew
from dynvm.ops import reductions, statistics, views
from dynvm.ops.builder import Tensor, require
from dynvm.ops.running import CumSum, running_total


def _fold(combine: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return reductions.reduce(combine, x, as_axes(axis, x.ndim), keepdims)


def _accumulated(x: ArrayLike, dtype: DTypeLike | None) -> Tensor:
    tensor = as_tensor(x)
    if dtype is None:
        return ew.cast(tensor, {"float": tensor.dtype, "uint": uint64}.get(tensor.dtype.kind, int64))
    if as_dtype(dtype) is bool_:
        raise ModelError("sums and products cannot have the dtype bool\n  hint: use dv.any or dv.all")
    return ew.cast(tensor, as_dtype(dtype))


@library
def sum(x: ArrayLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
    """The sum over some axes, or over all. Integers and bools are summed in 64 bits."""
    return Array(_fold("add", _accumulated(x, dtype), axis, keepdims))


@library
def prod(x: ArrayLike, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
    """The product over some axes, or over all. Integers and bools are multiplied in 64 bits."""
    return Array(_fold("mul", _accumulated(x, dtype), axis, keepdims))


@library
def cumsum(x: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    """The running sums along `axis`, or along the flattened array."""
    terms, along = along_axis(Array(_accumulated(x, dtype)), axis)
    return Array(running_total(CumSum, terms, along))


@library
def mean(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The mean over some axes, or over all. That of no elements is NaN."""
    terms = floating(x)
    return Array(reductions.mean(terms, as_axes(axis, terms.ndim), keepdims))


@library
def var(x: ArrayLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    """The variance: the sum of squared deviations, divided by the count less `ddof`."""
    terms = floating(x)
    axes = as_axes(axis, terms.ndim)
    return Array(statistics.variance(terms, axes, keepdims, as_size(ddof, "ddof")))


@library
def std(x: ArrayLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    """The square root of `var`."""
    return Array(ew.sqrt(var(x, axis, ddof=ddof, keepdims=keepdims).tensor))


def _extreme(combine: str, x: Tensor, axis: Axes, keepdims: bool, initial: ArrayLike | None) -> Array:
    found = _fold(combine, x, axis, keepdims)
    if initial is not None:
        start = views.reshape(as_tensor(initial, x.dtype), ())
        return Array((ew.maximum if combine == "max" else ew.minimum)(found, start))
    for at in as_axes(axis, x.ndim):
        hint = "\n  hint: pass initial, the result for no elements"
        require(sizes.less(0, x.shape[at]), f"an empty axis has no {combine}: axis {at} of ", x.shape, hint)
    return Array(found)


@library
def max(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, initial: ArrayLike | None = None) -> Array:
    """The largest element, or NaN if there is one. An empty axis is an error unless `initial` is given."""
    return _extreme("max", as_tensor(x), axis, keepdims, initial)


@library
def min(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, initial: ArrayLike | None = None) -> Array:
    """The smallest element, or NaN if there is one. An empty axis is an error unless `initial` is given."""
    return _extreme("min", as_tensor(x), axis, keepdims, initial)


@library
def any(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether some element is true."""
    return Array(_fold("max", as_tensor(x, bool_), axis, keepdims))


@library
def all(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether every element is true."""
    return Array(_fold("min", as_tensor(x, bool_), axis, keepdims))


def _place(combine: str, x: Tensor, axis: Axes, keepdims: bool) -> Array:
    if axis is not None:
        return Array(reductions.arg_extreme(combine, x, fixed(axis, "axis"), keepdims))
    place = reductions.arg_extreme(combine, views.flat(x), 0)
    return Array(views.with_shape(place, [1] * x.ndim if keepdims else []))


@library
def argmax(x: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """Where the largest element first is, along `axis` or in the flattened array."""
    return _place("max", as_tensor(x), axis, keepdims)


@library
def argmin(x: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """Where the smallest element first is, along `axis` or in the flattened array."""
    return _place("min", as_tensor(x), axis, keepdims)
