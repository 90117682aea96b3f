"""Converters for operators that pick elements, or whose output's size depends on the data."""

from typing import Any

import attrs

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.frontend.onnx.shape_arguments import decided
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import compaction, indexing, sorting, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, constant, only_element, require, scalar
from dynvm.ops.conditions import between
from dynvm.ops.creation import positions
from dynvm.ops.detection import NonMaxSuppression
from dynvm.ops.operands import entry, vector
from dynvm.ops.primitive import axis_of
from dynvm.ops.unique import Distinct, unique


def _scatter(op: Any, reduction: str, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    one_of(reduction, "reduction", "none", "add", "mul", "min", "max", "mean")
    if reduction == "mean":
        return indexing.scatter_mean(op, x, indices, updates)
    return apply(attrs.evolve(op, combine="set" if reduction == "none" else reduction), x, indices, updates)


def _depth(indices: Tensor) -> Size:
    if not indices.ndim:
        raise ShapeError("the indices need at least rank 1")
    return indices.shape[-1]


@converts("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return indexing.take(x, indices, axis)


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return apply(indexing.TakeAlong(axis_of(axis, x.ndim)), x, indices)


@converts("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims < 0:
        raise ShapeError(f"batch_dims is {batch_dims}, but cannot be negative")
    depth = decided(_depth(indices), max(x.ndim - batch_dims, 0), "the size of the last axis of the indices")
    return apply(indexing.GatherND(depth, batch_dims), x, views.with_shape(indices, (*indices.shape[:-1], depth)))


@converts("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if not isinstance(depth := _depth(indices), int):
        depth = max(x.ndim + indices.ndim - 1 - updates.ndim, 0)  # the only one that fits the ranks
        fits = sizes.equal(indices.shape[-1], depth)
        require(
            fits, "the indices ", indices.shape, " do not fit the data ", x.shape, " and the updates ", updates.shape
        )
        indices = views.with_shape(indices, (*indices.shape[:-1], depth))
    return _scatter(indexing.ScatterND(depth), reduction, x, indices, updates)


@converts("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scatter(indexing.ScatterAlong(axis_of(axis, x.ndim)), reduction, x, indices, updates)


@converts("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    one_of(time_axis, f"with batch_axis = {batch_axis}, time_axis", 1 - one_of(batch_axis, "batch_axis", 0, 1))
    fits = x.ndim >= 2 and sizes.equal(lengths.size, x.shape[batch_axis])
    require(fits, "the lengths ", lengths.shape, f" do not fit axis {batch_axis} of ", x.shape)
    indices = [positions(x.shape, axis) for axis in range(x.ndim)]
    time, lengths = indices[time_axis], views.with_shape(lengths, indices[batch_axis].shape)
    stays = ew.bit_and(ew.less_equal(0, lengths), ew.less_equal(lengths, time))  # a negative length is to fail
    indices[time_axis] = ew.where(stays, time, ew.subtract(ew.subtract(lengths, 1), time))
    return apply(indexing.Lookup(), x, *indices)


@converts("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"Trilu needs a matrix, but the shape is {list(x.shape)}")
    diagonals = ew.subtract(positions(x.shape[-2:], 1), positions(x.shape[-2:], 0))
    limit = constant(0, int64) if k is None else views.reshape(k, ())
    return ew.where(ew.less_equal(limit, diagonals) if upper else ew.less_equal(diagonals, limit), x, 0)


@converts("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = axis_of(axis, indices.ndim + 1)
    if depth.data is not None and depth.dtype.is_float and (abs(depth.data) <= sizes.MAX_DIM).all():
        depth = constant(depth.data, int64)  # a cast would hide the size until run time
    count = only_element(ew.cast(depth, int64))
    require(between(0, count, sizes.MAX_DIM), "the depth of OneHot cannot be ", count)
    count = sizes.maximum(count, 0)
    hot = ew.cast(views.unsqueeze(indices, [axis]), int64)
    hot = ew.where(ew.less(hot, 0), ew.add(hot, scalar(count)), hot)
    values, classes = vector(values, 2, "values"), positions([count] * hot.ndim, axis)
    return ew.where(ew.equal(hot, classes), entry(values, 1), entry(values, 0))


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


@converts("TopK")
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """The result is always sorted, which `sorted=0` allows."""
    return sorting.top_k(x, k if isinstance(k, int) else only_element(k), axis, bool(largest))


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Any = None,
    overlap: Any = None,
    floor: Any = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    centred = bool(one_of(center_point_box, "center_point_box", 0, 1))
    op = NonMaxSuppression(0 if limit is None else only_element(limit), floor is not None, centred)
    thresholds = (constant(0, boxes.dtype) if x is None else views.reshape(x, ()) for x in (overlap, floor))
    return apply(op, boxes, scores, *thresholds)
