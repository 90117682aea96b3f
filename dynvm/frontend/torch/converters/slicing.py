"""Converters that cut tensors apart, join them, and replace parts of them."""

from collections.abc import Sequence

import torch

from dynvm.frontend.torch.arguments import promoted
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import as_tensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_
from dynvm.ir.sizes import MAX_DIM, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, padding, views
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.conditions import checked_position, from_start
from dynvm.ops.creation import positions
from dynvm.ops.primitive import axis_of
from dynvm.ops.subscripts import Subscript


def _clamped(at: Size, size: Size) -> Size:
    """A limit of a slice. A clamp that the checks so far rule out is left out, which keeps later sizes simple."""
    if isinstance(at, int) and abs(at) >= MAX_DIM:
        return size if at > 0 else 0
    truth = current().truth
    if truth(sizes.less_equal(0, at)):
        return at if truth(sizes.less_equal(at, size)) else sizes.minimum(at, size)
    return sizes.minimum(sizes.maximum(from_start(at, size), 0), size)


def _span(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size, Size]:
    require(sizes.less(0, step), "the step of a slice must be positive, not ", step)
    first = 0 if start is None else _clamped(start, size)
    last = size if end is None else _clamped(end, size)
    return first, step, current().compact(sizes.ceildiv(sizes.maximum(last - first, 0), step))


@converts("slice.Tensor", "slice_copy.Tensor")
def slice_(x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return views.window(x, {axis: _span(x.shape[axis], start, end, step)})


@converts("select.int", "select_copy.int")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return views.pick(x, axis, checked_position(index, x.shape[axis]))


@converts("narrow", "narrow_copy")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    return padding.crop(x, {axis: (from_start(start, x.shape[axis]), length)})


@converts("unfold", "unfold_copy")
def unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return narrow(views.flat(x), 0, 0, size)
    axis = axis_of(dimension, x.ndim)
    require(sizes.less_equal(size, x.shape[axis]), f"a window of {size} does not fit axis {axis} of ", x.shape)
    grid = sizes.maximum(x.shape[axis] - size, 0) // step + 1, size
    places = ew.add(ew.multiply(positions(grid, 0), step), positions(grid, 1))
    return views.move_axis(indexing.take(x, places, axis), axis + 1, -1)


@converts("slice_scatter")
def slice_scatter(x: Tensor, src: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    spans: dict[int, tuple[Size, Size, Size]] = {other: (0, 1, size) for other, size in enumerate(x.shape)}
    spans[axis] = _span(x.shape[axis], start, end, step)
    return Subscript(x, spans, {}, {}, (), 0).write(as_tensor(src, x.dtype))


@converts("select_scatter")
def select_scatter(x: Tensor, src: Tensor, dim: int, index: Size) -> Tensor:
    axis = axis_of(dim, x.ndim)
    spans: dict[int, tuple[Size, Size, Size]] = {at: (0, 1, size) for at, size in enumerate(x.shape) if at != axis}
    point = checked_position(index, x.shape[axis])
    return Subscript(x, spans, {axis: point}, {}, (), 0).write(as_tensor(src, x.dtype))


def _require_parts(count: Size, node: torch.fx.Node) -> int:
    """A graph has a fixed number of values."""
    declared = len(node.meta["val"])
    require(sizes.equal(count, declared), "there are ", count, f" parts, but the model was exported for {declared}")
    return declared


@converts("split_with_sizes", "split.sizes", "split_with_sizes_copy")
def split_with_sizes(x: Tensor, split_sizes: Sequence[Size], dim: int) -> list[Tensor]:
    return views.split(x, axis_of(dim, x.ndim), split_sizes)


@converts("split.Tensor")
def split(x: Tensor, split_size: Size, dim: int, *, node: torch.fx.Node) -> list[Tensor]:
    size = x.shape[dim]
    count = _require_parts(sizes.maximum(sizes.ceildiv(size, sizes.maximum(split_size, 1)), 1), node)
    return split_with_sizes(x, [*[split_size] * (count - 1), size - split_size * (count - 1)], dim)


@converts("chunk")
def chunk(x: Tensor, chunks: int, dim: int, *, node: torch.fx.Node) -> list[Tensor]:
    """An empty axis gives all its chunks, and a short one may give fewer."""
    size = x.shape[dim]
    length = sizes.ceildiv(size, chunks)
    filled = sizes.ceildiv(size, sizes.maximum(length, 1))
    count = _require_parts(sizes.select(sizes.equal(size, 0), chunks, filled), node)
    return split_with_sizes(x, [*[length] * (count - 1), size - length * (count - 1)], dim)


@converts("unbind.int")
def unbind(x: Tensor, dim: int, *, node: torch.fx.Node) -> list[Tensor]:
    return [select(x, dim, at) for at in range(_require_parts(x.shape[dim], node))]


@converts("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int, *, result: DType) -> Tensor:
    """An empty vector may stand beside tensors of any rank."""
    rank = max(x.ndim for x in tensors)
    for x in tensors:
        if x.ndim != rank:
            require(sizes.equal(x.size, 0), "concat inputs differ in rank: ", x.shape, f" is not of rank {rank}")
    parts = promoted(*(x for x in tensors if x.ndim == rank), to=result)
    return parts[0] if all(x.shape == (0,) for x in parts) else views.concat(parts, dim)


@converts("stack")
def stack(tensors: Sequence[Tensor], dim: int, *, result: DType) -> Tensor:
    return views.concat([views.unsqueeze(x, [dim]) for x in promoted(*tensors, to=result)], dim)


@converts("diff")
def diff(x: Tensor, n: int, dim: int, prepend: Tensor | None, append: Tensor | None) -> Tensor:
    parts = [part for part in (prepend, x, append) if part is not None] if n else [x]
    x = views.concat(promoted(*parts), dim)
    for _ in range(n):
        later, earlier = slice_(x, dim, 1, None, 1), slice_(x, dim, None, -1, 1)
        earlier = views.with_shape(earlier, later.shape)
        x = ew.bit_xor(later, earlier) if x.dtype is bool_ else ew.subtract(later, earlier)
    return x
