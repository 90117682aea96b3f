"""Converters that gather and scatter. Only in `x[...]` and `index_fill` may an index count from the end."""

from collections.abc import Callable, Sequence

from dynvm.errors import ShapeError, UnsupportedError
from dynvm.frontend.torch.arguments import takes_rank_0
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Operand, Scalar, as_tensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, int64, uint8
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, padding, views
from dynvm.ops.builder import Tensor, current
from dynvm.ops.compaction import argwhere
from dynvm.ops.creation import full
from dynvm.ops.operands import stretched
from dynvm.ops.primitive import axis_of
from dynvm.ops.running import CumSum, running_total
from dynvm.ops.subscripts import Subscript, check_mask
from dynvm.shape_funcs.common import broadcast_shapes

_COMBINE = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _combine(reduction: str, dtype: DType) -> str:
    combine = _COMBINE[reduction]
    return {"add": "max", "mul": "min"}.get(combine, combine) if dtype is bool_ else combine


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (bool_, uint8)


def _subscript(x: Tensor, indices: Sequence[Tensor | None]) -> Subscript:
    """None is a whole axis. The axes under a mask are merged, and the mask becomes positions on that one."""
    shape: list[Size] = []
    picks: dict[int, Tensor] = {}
    rest = x.shape
    for index in indices:
        width = index.ndim if index and _is_mask(index) else 1
        if width > len(rest):
            raise ShapeError(f"too many indices for a tensor of shape {list(x.shape)}")
        if index and _is_mask(index):
            check_mask(index, rest[:width])
            index = views.flat(argwhere(views.flat(index)))
        if index:
            picks[len(shape)] = index
        shape.append(sizes.product(rest[:width]))
        rest = rest[width:]
    shape += rest
    spans: dict[int, tuple[Size, Size, Size]] = {at: (0, 1, size) for at, size in enumerate(shape) if at not in picks}
    block = current().infer(broadcast_shapes, *(pick.shape for pick in picks.values()))
    # The picked axes stay in place if they are neighbours, and otherwise come first.
    are_neighbours = picks and max(picks) - min(picks) < len(picks)
    return Subscript(views.with_shape(x, shape), spans, {}, picks, block, min(picks) if are_neighbours else 0)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _subscript(x, indices).read()


@converts("index_put", "_unsafe_index_put")
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    values = as_tensor(values, x.dtype)
    *skipped, mask = indices
    if mask and _is_mask(mask) and not any(skipped) and values.size == 1 and not accumulate:
        # One number under a mask is elementwise, and so it fuses.
        after = x.ndim - len(skipped) - mask.ndim
        check_mask(mask, x.shape[len(skipped) : x.ndim - after])
        mask = views.with_shape(as_tensor(mask, bool_), mask.shape + (1,) * after)
        return ew.where(mask, views.with_shape(values, ()), x)
    written = _subscript(x, indices).write(values, _combine("sum", x.dtype) if accumulate else "set")
    return views.with_shape(written, x.shape)


@converts("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = current().infer(broadcast_shapes, x.shape, mask.shape)
    return index(stretched(x, shape), [stretched(mask, shape)])


@converts("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The places under the mask take the elements of `source` in turn."""
    shape = current().infer(broadcast_shapes, x.shape, mask.shape)
    mask = stretched(as_tensor(mask, bool_), shape)
    turns = views.with_shape(running_total(CumSum, ew.cast(views.flat(mask), int64), 0), shape)
    # The turns count from 1, and the places before the first read the padding.
    taken = indexing.take(padding.pad(views.flat(source), [1], [0]), turns, 0)
    return ew.where(mask, taken, x)


@converts("embedding")
def embedding(weight: Tensor, indices: Tensor, padding_idx: Size, scale_grad_by_freq: bool, sparse: bool) -> Tensor:
    return indexing.take(weight, ew.non_negative(indices), 0)


@converts("index_select")
@takes_rank_0
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return indexing.take(x, ew.non_negative(views.flat(index)), dim)


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else views.flat(x)


@converts("gather")
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    if index.size == 0:  # It need not even have the rank of `x`.
        return full(index.shape, 0, x.dtype)
    picked = indexing.take_along(_with_an_axis(x), ew.non_negative(_with_an_axis(index)), dim)
    return views.with_shape(picked, index.shape)


# Given a tensor, updates and how to combine them, it gives the tensor with the updates sent to their places.
Send = Callable[[Tensor, Tensor, str], Tensor]


def _along(dim: int, index: Tensor) -> Send:
    """As `scatter` sends them: of the updates, only as many as there are indices."""
    index = _with_an_axis(index)

    def send(x: Tensor, updates: Tensor, combine: str) -> Tensor:
        if index.size == 0:
            return x
        if updates.ndim:
            updates = padding.crop(updates, {axis: (0, size) for axis, size in enumerate(index.shape)})
        return indexing.scatter_along(x, ew.non_negative(index), stretched(updates, index.shape), dim, combine)

    return send


def _to_slices(dim: int, index: Tensor) -> Send:
    """As `index_add` sends them: a whole slice for each index."""

    def send(x: Tensor, updates: Tensor, combine: str) -> Tensor:
        return _subscript(x, [*[None] * axis_of(dim, x.ndim), views.flat(index)]).write(updates, combine)

    return send


def _reduced(send: Send, x: Tensor, updates: Tensor, reduction: str, include_self: bool) -> Tensor:
    """Without `include_self`, an element that gets any update is first replaced by one that changes nothing."""
    combine = _combine(reduction, x.dtype)
    if not include_self:
        neutral = {"add": 0, "mul": 1, "max": x.dtype.lowest, "min": x.dtype.highest}[combine]
        x = send(x, as_tensor(neutral, x.dtype), "set")
    total = send(x, updates, combine)
    if reduction != "mean":
        return total
    if x.dtype is bool_:
        raise UnsupportedError("bools have no mean")
    counts = ew.maximum(send(full(x.shape, int(include_self), int64), as_tensor(1), "add"), 1)
    if x.dtype.is_float:
        return ew.divide(total, ew.cast(counts, x.dtype))
    return ew.cast(ew.floor_divide(ew.cast(total, int64), counts), x.dtype)


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
@takes_rank_0
def scatter(x: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
    return _along(dim, index)(x, as_tensor(src, x.dtype), _combine(reduce, x.dtype) if reduce else "set")


@converts("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(x, dim, index, src, reduce="add")


@converts("scatter_reduce.two")
@takes_rank_0
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    return _reduced(_along(dim, index), x, src, reduce, include_self)


@converts("index_reduce")
@takes_rank_0
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    return _reduced(_to_slices(dim, ew.non_negative(index)), x, source, reduce, include_self)


@converts("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar) -> Tensor:
    if alpha != 1:
        source = (ew.bit_and if x.dtype is bool_ else ew.multiply)(source, as_tensor(alpha, x.dtype))
    return index_reduce(x, dim, index, source, "sum", include_self=True)


@converts("index_copy")
@takes_rank_0
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _to_slices(dim, ew.non_negative(index))(x, source, "set")


@converts("index_fill.int_Scalar", "index_fill.int_Tensor")
@takes_rank_0
def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return _to_slices(dim, index)(x, as_tensor(value, x.dtype), "set")
