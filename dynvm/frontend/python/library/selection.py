"""Functions that pick, search and sort. Many give a size that only the data knows."""

from __future__ import annotations

from typing import Any

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.python.arrays import Array, ArrayLike, IntLike, along_axis, as_tensor, floating, promoted
from dynvm.frontend.python.integers import as_size
from dynvm.frontend.python.tracing import library
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, int64, uint8
from dynvm.ir.sizes import Size
from dynvm.ops import compaction, indexing, sorting, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.conditions import same_shape
from dynvm.ops.detection import non_max_suppression
from dynvm.ops.unique import unique as distinct
from dynvm.shape_funcs.common import broadcast_shapes, with_axis


def _indices(given: ArrayLike) -> Tensor:
    tensor = as_tensor(given)
    if not tensor.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {tensor.dtype}")
    return tensor if tensor.dtype.kind == "int" else ew.cast(tensor, int64)


@library
def take(x: ArrayLike, indices: ArrayLike, axis: int | None = None) -> Array:
    """The entries at `indices` along `axis`, or in the flattened array. A negative index counts from the end."""
    tensor, along = along_axis(x, axis)
    return Array(indexing.take(tensor, _indices(indices), along))


@library
def take_along_axis(x: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Array:
    """For each place on the other axes, the entries at that place's `indices`, such as `argsort` gives."""
    (tensor, along), picks = along_axis(x, axis), _indices(indices)
    if picks.ndim != tensor.ndim:
        raise ShapeError(f"the data {list(tensor.shape)} and the indices {list(picks.shape)} differ in rank")
    shape = current().infer(broadcast_shapes, *(with_axis(each.shape, along, 1) for each in (tensor, picks)))
    tensor, picks = (views.expand(each, with_axis(shape, along, each.shape[along])) for each in (tensor, picks))
    return Array(indexing.take_along(tensor, picks, along))


@library
def argwhere(x: ArrayLike) -> Array:
    """The index of each element that is not zero, as the rows of a matrix."""
    return Array(compaction.argwhere(as_tensor(x)))


@library
def nonzero(x: ArrayLike) -> tuple[Array, ...]:
    """The indices of the elements that are not zero, as one vector for each axis."""
    tensor = as_tensor(x)
    if tensor.ndim == 0:
        raise ShapeError("nonzero needs at least rank 1")
    found = compaction.argwhere(tensor, by_axis=True)
    return tuple(Array(views.flat(views.narrow(found, 0, axis, 1))) for axis in range(tensor.ndim))


@library
def unique(
    x: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """The distinct elements, or slices along `axis`, in ascending order.

    The flags add, in a tuple: where each first occurs, which of them each entry of `x` is, and how often each occurs.
    """
    found = distinct(*along_axis(x, axis))
    inverse = views.with_shape(found.inverse, as_tensor(x).shape) if axis is None else found.inverse
    extras = zip((found.firsts, inverse, found.counts), (return_index, return_inverse, return_counts))
    results = Array(found.values), *(Array(extra) for extra, wanted in extras if wanted)
    return results if len(results) > 1 else results[0]


def _best(x: ArrayLike, k: Size | None, axis: int | None, largest: bool) -> tuple[Array, Array]:
    tensor, along = along_axis(x, axis)
    count = tensor.shape[along] if k is None else k
    values, places = sorting.top_k(ew.cast(tensor, uint8) if tensor.dtype is bool_ else tensor, count, along, largest)
    return Array(ew.cast(values, tensor.dtype)), Array(places)


@library
def sort(x: ArrayLike, axis: int | None = -1, *, descending: bool = False) -> Array:
    """The elements in order along `axis`. NaN counts as the largest."""
    return _best(x, None, axis, bool(descending))[0]


@library
def argsort(x: ArrayLike, axis: int | None = -1, *, descending: bool = False) -> Array:
    """The indices that sort `x` along `axis`. Equal elements keep their order."""
    return _best(x, None, axis, bool(descending))[1]


@library
def topk(x: ArrayLike, k: IntLike, axis: int = -1, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest or smallest elements along `axis`, in order, and their indices. Ties go to the lower index."""
    return _best(x, as_size(k, "k"), axis, bool(largest))


@library
def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: ArrayLike,
    *,
    score_threshold: ArrayLike | None = None,
    max_boxes: IntLike | None = None,
) -> Array:
    """Non-maximum suppression: the indices of the `boxes[n, 4]` that are kept, by falling score.

    A box is two opposite corners. It is dropped if its intersection over union with a kept one exceeds
    `iou_threshold`, or if its score does not exceed `score_threshold`.
    """
    corners, merits = promoted(Array(floating(boxes)), Array(floating(scores)))
    fits = same_shape(corners.shape, (merits.shape[0], 4)) if merits.ndim == 1 else 0
    require(fits, "the boxes must be [n, 4] and the scores [n], not ", corners.shape, " and ", merits.shape)
    limit = merits.shape[0] if max_boxes is None else as_size(max_boxes, "max_boxes")
    require(sizes.less_equal(0, limit), "max_boxes must be at least 0, not ", limit)
    if isinstance(iou_threshold, (int, float)) and not 0 <= iou_threshold <= 1:
        raise ModelError(f"iou_threshold must lie between 0 and 1, not {iou_threshold}")
    overlap = as_tensor(iou_threshold, corners.dtype)
    floor = None if score_threshold is None else as_tensor(score_threshold, corners.dtype)
    kept = non_max_suppression(views.unsqueeze(corners, [0]), views.unsqueeze(merits, [0, 1]), limit, overlap, floor)
    return Array(views.flat(views.narrow(kept, 1, 2, 1)))
