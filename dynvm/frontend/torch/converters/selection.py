"""Converters that search, sort and count. Many give a size that only the data knows."""

from dynvm.frontend.torch.arguments import ordered, takes_rank_0
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Scalar, as_tensor, fixed
from dynvm.ir.dtypes import float64, int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, sorting, views
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.compaction import argwhere
from dynvm.ops.creation import full
from dynvm.ops.reductions import reduce
from dynvm.ops.unique import unique


@converts("nonzero", "argwhere")
def nonzero(x: Tensor) -> Tensor:
    return argwhere(x)


@converts("where", "nonzero_numpy")
def nonzero_by_axis(x: Tensor) -> list[Tensor]:
    x = x if x.ndim else views.flat(x)
    found = argwhere(x, by_axis=True)
    return [views.pick(found, 0, axis) for axis in range(x.ndim)]


@converts("topk")
@takes_rank_0
def topk(x: Tensor, k: Size, dim: int, largest: bool, is_sorted: bool = True) -> tuple[Tensor, Tensor]:
    """PyTorch leaves the order of ties open. Here they go to the lower index."""
    values, places = sorting.top_k(ordered(x), k, dim, largest)
    return ew.cast(values, x.dtype), places


@converts("sort", "sort.stable")
@takes_rank_0
def sort(x: Tensor, dim: int, descending: bool, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return topk(x, x.shape[dim], dim, descending)


@converts("argsort", "argsort.stable")
def argsort(x: Tensor, dim: int, descending: bool, *, stable: bool | None = None) -> Tensor:
    return sort(x, dim, descending)[1]


@converts("_unique2")
def unique_elements(x: Tensor, is_sorted: bool, return_inverse: bool, return_counts: bool) -> tuple[Tensor, ...]:
    """What is not asked for is empty."""
    found = unique(x, equal_nan=False)
    nothing = constant([], int64)
    inverse = views.with_shape(found.inverse, x.shape) if return_inverse else nothing
    return found.values, inverse, found.counts if return_counts else nothing


@converts("unique_dim")
def unique_dim(x: Tensor, dim: int, is_sorted: bool, return_inverse: bool, return_counts: bool) -> tuple[Tensor, ...]:
    found = unique(x, dim, equal_nan=False)
    return found.values, found.inverse, found.counts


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
