"""Functions that make arrays."""

from __future__ import annotations

from dynvm.errors import ModelError
from dynvm.frontend.python.arrays import Array, ArrayLike, DTypeLike, ShapeLike, as_tensor
from dynvm.frontend.python.dtypes import as_dtype
from dynvm.frontend.python.integers import as_extents, as_size
from dynvm.frontend.python.tracing import library
from dynvm.ir.dtypes import float64, int64
from dynvm.ops import creation
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import scalar
from dynvm.ops.operands import stretched


@library
def asarray(x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """An `Array` for a NumPy array, a number or a list. `asarray(w)[index]` indexes a weight at run time."""
    return Array(as_tensor(x, dtype))


@library
def full(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """An array that holds `fill_value` everywhere."""
    return Array(stretched(as_tensor(fill_value, dtype), as_extents(shape)))


@library
def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Array:
    """An array of zeros. As in NumPy, it is float64 unless `dtype` says otherwise."""
    return full(shape, 0.0, dtype)


@library
def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Array:
    """An array of ones. As in NumPy, it is float64 unless `dtype` says otherwise."""
    return full(shape, 1.0, dtype)


@library
def full_like(x: ArrayLike, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """`full`, with the shape and dtype of `x`."""
    like = as_tensor(x)
    return Array(stretched(as_tensor(fill_value, like.dtype if dtype is None else dtype), like.shape))


@library
def zeros_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """Zeros, with the shape and dtype of `x`."""
    return full_like(x, 0, dtype)


@library
def ones_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """Ones, with the shape and dtype of `x`."""
    return full_like(x, 1, dtype)


@library
def arange(
    start: ArrayLike, stop: ArrayLike | None = None, step: ArrayLike = 1, dtype: DTypeLike | None = None
) -> Array:
    """From `start` up to but excluding `stop`, by `step`. With one argument, from 0 up to that."""
    limits = (0, start, step) if stop is None else (start, stop, step)
    if not any(as_tensor(limit).dtype.is_float for limit in limits):
        first, last, stride = (as_size(limit, "a limit of a range") for limit in limits)
        values, own = creation.arange(scalar(first), scalar(last), scalar(stride)), int64
    elif dtype is None or as_dtype(dtype).is_float:
        values, own = creation.arange(*(as_tensor(limit, float64) for limit in limits)), float64
    else:
        raise ModelError(f"a range of {as_dtype(dtype)} needs integer limits\n  hint: convert them, or the result")
    return Array(ew.cast(values, own if dtype is None else as_dtype(dtype)))
