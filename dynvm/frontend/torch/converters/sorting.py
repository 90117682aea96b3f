"""Converters that sort, and that pick or search by order."""

import math

from dynvm.frontend.torch.arguments import ordered, promoted, takes_rank_0
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Operand, as_tensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, padding, sorting, views
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.conditions import between
from dynvm.ops.operands import shaped
from dynvm.ops.primitive import axis_of
from dynvm.ops.reductions import reduce
from dynvm.ops.searching import SearchSorted
from dynvm.shape_funcs.common import with_axis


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


@converts("kthvalue")
@takes_rank_0
def kthvalue(x: Tensor, k: Size, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    axis = axis_of(dim, x.ndim)
    require(between(1, k, x.shape[axis]), "kthvalue cannot take k = ", k, " from an axis of size ", x.shape[axis])
    kth = (views.narrow(each, axis, k - 1, 1) for each in topk(x, k, axis, largest=False))
    return tuple(each if keepdim else views.squeeze(each, [axis]) for each in kth)


def _rank_of_median(x: Tensor, axis: int, skips_nan: bool) -> Tensor:
    """Its place in sorted order, in which NaNs come last. Of two middle elements it is the lower."""
    length = x.shape[axis]
    middle = views.expand(scalar((length - 1) // 2), with_axis(x.shape, axis, 1))
    if not x.dtype.is_float:
        return middle
    numbers = reduce("add", ew.cast(ew.equal(x, x), int64), [axis])
    if skips_nan:
        return ew.where(ew.equal(numbers, 0), middle, ew.divide(ew.subtract(numbers, 1), 2))
    return ew.where(ew.less(numbers, scalar(length)), numbers, middle)


def _median(name: str, skips_nan: bool) -> None:
    @converts(f"{name}.dim")
    @takes_rank_0
    def along(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
        axis = axis_of(dim, x.ndim)
        require(sizes.less(0, x.shape[axis]), f"an empty axis has no median: axis {axis} of ", x.shape)
        rank = _rank_of_median(x, axis, skips_nan)
        picked = (indexing.take_along(each, rank, axis) for each in sort(x, axis, descending=False))
        return tuple(each if keepdim else views.squeeze(each, [axis]) for each in picked)

    @converts(name)
    def of_all(x: Tensor) -> Tensor:
        """That of no floats is NaN."""
        elements = views.flat(x)
        if x.dtype.is_float:
            elements = padding.pad(elements, [0], [sizes.equal(x.size, 0)], value=as_tensor(math.nan, x.dtype))
        return along(elements, 0, keepdim=False)[0]


_median("median", skips_nan=False)
_median("nanmedian", skips_nan=True)


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    sequence: Tensor,
    x: Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
    result: DType,
) -> Tensor:
    if sorter is not None:
        sequence = indexing.take_along(sequence, ew.non_negative(shaped(sorter, "the sorter", *sequence.shape)), -1)
    keys, values = (
        ew.rounded_to(each, each.dtype) if each.dtype.is_half else ordered(each) for each in promoted(sequence, x)
    )
    return ew.cast(apply(SearchSorted(right or side == "right"), keys, values), result)


@converts("bucketize.Tensor", "bucketize.Scalar")
def bucketize(x: Operand, boundaries: Tensor, *, out_int32: bool, right: bool, result: DType) -> Tensor:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right, result=result)
