"""Converters for operators that pick elements, or whose output's size depends on the data."""

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, converts_extension, one_of
from dynvm.frontend.onnx.shape_arguments import decided
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ops import compaction, creation, detection, indexing, sorting, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, constant, only_element, require
from dynvm.ops.conditions import between
from dynvm.ops.operands import entry, ranked, vector
from dynvm.ops.unique import Distinct, unique


def _combine(reduction: str) -> str:
    one_of(reduction, "reduction", "none", "add", "mul", "min", "max", "mean")
    return "set" if reduction == "none" else reduction


def _need_an_axis(indices: Tensor) -> None:
    if not indices.ndim:
        raise ShapeError("the indices need at least rank 1")


@converts("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take(x, indices, axis)


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take_along(x, indices, axis)


@converts_extension("com.microsoft.GatherND")
@converts("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims < 0:
        raise ShapeError(f"batch_dims is {batch_dims}, but cannot be negative")
    _need_an_axis(indices)
    depth = decided(indices.shape[-1], max(x.ndim - batch_dims, 0), "the size of the last axis of the indices")
    return indexing.gather_nd(x, indices, depth, batch_dims)


@converts("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    _need_an_axis(indices)
    return indexing.scatter_nd(x, indices, updates, _combine(reduction))


@converts("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return indexing.scatter_along(x, indices, updates, axis, _combine(reduction))


@converts("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    one_of(batch_axis, "batch_axis", 0, 1)
    one_of(time_axis, f"with batch_axis = {batch_axis}, time_axis", 1 - batch_axis)
    return indexing.reverse_prefixes(x, lengths, batch_axis, time_axis)


@converts_extension("com.microsoft.Trilu")
@converts("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return creation.trilu(x, 0 if k is None else k, bool(upper))


@converts("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    if depth.data is not None and depth.dtype.is_float and (abs(depth.data) <= sizes.MAX_DIM).all():
        depth = constant(depth.data, int64)  # a cast would hide the size until run time
    count = only_element(ew.cast(depth, int64))
    require(between(0, count, sizes.MAX_DIM), "the depth of OneHot cannot be ", count)
    is_hot = creation.one_hot(indices, sizes.maximum(count, 0), axis)
    values = vector(values, 2, "values")
    return ew.where(is_hot, entry(values, 1), entry(values, 0))


@converts("NonZero")
def non_zero(x: Tensor) -> Tensor:
    """As in ONNX Runtime, a scalar counts as a vector."""
    return compaction.argwhere(x if x.ndim else views.flat(x), by_axis=True)


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise ShapeError(f"the condition of Compress must be a vector, not {list(condition.shape)}")
    return compaction.compress(views.flat(x) if axis is None else x, condition, axis or 0)


@converts("Unique")
def unique_(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Distinct:
    return unique(x, axis, bool(sorted))


@converts_extension("com.microsoft.Unique")
def unique_in_order_of_appearance(x: Tensor) -> list[Tensor]:
    ranked(x, "the input", 1)
    found = unique(x, None, False)
    return [found.values, found.inverse, found.counts]


@converts("TopK")
def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """The result is always sorted, which `sorted=0` allows."""
    return sorting.top_k(x, k if isinstance(k, int) else only_element(k), axis, bool(largest))


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    overlap: Tensor | None = None,
    floor: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    centred = bool(one_of(center_point_box, "center_point_box", 0, 1))
    most = 0 if limit is None else only_element(limit)
    return detection.non_max_suppression(boxes, scores, most, overlap or constant(0, boxes.dtype), floor, centred)
