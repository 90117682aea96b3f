"""Converters that select and count. Many give a size that only the data knows."""

from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Scalar, as_tensor, fixed
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, float64, int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, padding, searching, views
from dynvm.ops.builder import Tensor, constant, require
from dynvm.ops.compaction import argwhere
from dynvm.ops.creation import full
from dynvm.ops.operands import checked_count, shaped, stretched
from dynvm.ops.primitive import axis_of
from dynvm.ops.reductions import reduce
from dynvm.ops.unique import unique, unique_consecutive


@converts("nonzero", "argwhere")
def nonzero(x: Tensor) -> Tensor:
    return argwhere(x)


@converts("where", "nonzero_numpy")
def nonzero_by_axis(x: Tensor) -> list[Tensor]:
    x = x if x.ndim else views.flat(x)
    found = argwhere(x, by_axis=True)
    return [views.pick(found, 0, axis) for axis in range(x.ndim)]


@converts("nonzero_static")
def nonzero_static(x: Tensor, *, size: Size, fill_value: int) -> Tensor:
    found = argwhere(x)
    rows = checked_count(size, "the size")
    return padding.pad(found, [0, 0], [rows - found.shape[0], 0], value=constant(fill_value, int64))


@converts("_unique2")
def unique_elements(x: Tensor, is_sorted: bool, return_inverse: bool, return_counts: bool) -> tuple[Tensor, ...]:
    """What is not asked for is empty."""
    found = unique(x, equal_nan=False)
    nothing = constant([], int64)
    inverse = views.with_shape(found.inverse, x.shape) if return_inverse else nothing
    return found.values, inverse, found.counts if return_counts else nothing


@converts("_unique")
def unique_without_counts(x: Tensor, is_sorted: bool, return_inverse: bool) -> tuple[Tensor, ...]:
    return unique_elements(x, is_sorted, return_inverse, return_counts=False)[:2]


@converts("unique_dim")
def unique_dim(x: Tensor, dim: int, is_sorted: bool, return_inverse: bool, return_counts: bool) -> tuple[Tensor, ...]:
    found = unique(x, dim, equal_nan=False)
    return found.values, found.inverse, found.counts


@converts("unique_dim_consecutive")
def runs_along(x: Tensor, dim: int, return_inverse: bool, return_counts: bool) -> tuple[Tensor, ...]:
    found = unique_consecutive(x, dim)
    return found.values, found.inverse, found.counts


@converts("unique_consecutive")
def runs(x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None) -> tuple[Tensor, ...]:
    if dim is not None and x.ndim > 1:
        return runs_along(x, dim, return_inverse, return_counts)
    found = unique_consecutive(views.flat(x), 0)
    nothing = constant([], int64)
    inverse = views.with_shape(found.inverse, x.shape) if return_inverse else nothing
    return found.values, inverse, found.counts if return_counts else nothing


@converts("repeat_interleave.Tensor")
def repeated_positions(repeats: Tensor, *, output_size: Size | None, result: DType) -> Tensor:
    places = searching.repeated_positions(repeats)
    if output_size is not None:
        problem = "output_size is ", output_size, ", but the repeats add up to ", places.size
        require(sizes.equal(places.size, output_size), *problem)
        places = views.with_shape(places, [output_size])
    return ew.cast(places, result)


@converts("repeat_interleave.self_Tensor")
def repeat_interleave(x: Tensor, repeats: Tensor, dim: int | None, *, output_size: Size | None) -> Tensor:
    x, axis = (views.flat(x), 0) if dim is None else (x, axis_of(dim, x.ndim))
    counts = stretched(repeats, (x.shape[axis],))
    return indexing.take(x, repeated_positions(counts, output_size=output_size, result=int64), axis)


@converts("bincount")
def bincount(x: Tensor, weights: Tensor | None, minlength: Size, *, result: DType) -> Tensor:
    weights = full(x.shape, 1, result) if weights is None else shaped(weights, "the weights", *x.shape)
    return searching.bin_count(x, ew.cast(weights, result), minlength)


@converts("histc")
def histc(x: Tensor, bins: int, low: Scalar, high: Scalar) -> Tensor:
    """Equal limits stand for the data's own. What lies outside them is not counted."""
    values = ew.cast(views.flat(x), x.dtype.wide if x.dtype.is_float else float64)
    first, last = as_tensor(low, values.dtype), as_tensor(high, values.dtype)
    if fixed(low, "min") == fixed(high, "max"):
        first, last = (reduce(combine, values, [0]) for combine in ("min", "max"))
        margin = ew.cast(ew.equal(first, last), values.dtype)
        first, last = ew.subtract(first, margin), ew.add(last, margin)
    place = ew.cast(ew.divide(ew.multiply(ew.subtract(values, first), bins), ew.subtract(last, first)), int64)
    is_inside = ew.bit_and(ew.less_equal(first, values), ew.less_equal(values, last))
    counts = indexing.scatter_along(
        full([bins], 0, int64), ew.clip(place, 0, bins - 1), ew.cast(is_inside, int64), 0, "add"
    )
    return ew.cast(counts, x.dtype)
