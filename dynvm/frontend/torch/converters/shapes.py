"""Converters that give the same elements under another shape, or in another order."""

from collections.abc import Sequence

import torch

from dynvm.errors import ShapeError
from dynvm.frontend.torch.arguments import takes_rank_0
from dynvm.frontend.torch.registry import converts
from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops import views
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.operands import stretched
from dynvm.ops.primitive import axes_of, axis_of


@converts("sym_size.int", "size.int")
def sym_size(x: Tensor, dim: int) -> Size:
    return x.shape[axis_of(dim, x.ndim)]


@converts("sym_numel", "numel")
def sym_numel(x: Tensor) -> Size:
    return x.size


@converts("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg")
def same(x: Tensor) -> Tensor:
    return x


@converts("view", "reshape", "_unsafe_view", "view_copy")
def view(x: Tensor, size: Sequence[Size]) -> Tensor:
    return views.reshape(x, views.without_minus_one(x.shape, size))


@converts("view_as", "reshape_as")
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return views.reshape(x, other.shape)


@converts("flatten.using_ints")
def flatten(x: Tensor, start_dim: int, end_dim: int) -> Tensor:
    shape = x.shape or (1,)
    start, stop = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape)) + 1
    return views.with_shape(x, (*shape[:start], sizes.product(shape[start:stop]), *shape[stop:]))


@converts("unflatten.int")
def unflatten(x: Tensor, dim: int, size: Sequence[Size]) -> Tensor:
    axis = axis_of(dim, x.ndim)
    parts = current().infer(views.resolve_shape, (x.shape[axis],), tuple(size), False)
    return views.with_shape(x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))


@converts("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return views.unsqueeze(x, [dim])


@converts("squeeze", "squeeze.dim", "squeeze.dims")
@takes_rank_0
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None, *, node: torch.fx.Node) -> Tensor:
    """Ranks are static, so each axis must go or stay as it did for export."""
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    declared = node.args[0].meta["val"].shape or (1,)
    gone = []
    for axis in axes_of(dims, x.ndim):
        size = declared[axis]
        if (size.node.expr if isinstance(size, torch.SymInt) else size) == 1:
            gone.append(axis)
        else:
            problem = f"squeeze would drop axis {axis} of ", x.shape, ", which it kept when the model was exported"
            require(1 - sizes.equal(x.shape[axis], 1), *problem, "\n  hint: name only the axes that are to go")
    return views.squeeze(x, gone)


@converts("expand", "broadcast_to", "expand_copy")
def expand(x: Tensor, size: Sequence[Size], *, implicit: bool = False) -> Tensor:
    added = len(size) - x.ndim
    if added < 0:
        raise ShapeError(f"cannot expand {list(x.shape)} to {list(size)}")
    kept = (sizes.select(sizes.equal(new, -1), old, new) for old, new in zip(x.shape, size[added:]))
    return stretched(x, (*size[:added], *kept))


@converts("expand_as")
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return stretched(x, other.shape)


@converts("repeat")
def repeat(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    return views.tile(views.unsqueeze(x, range(len(repeats) - x.ndim)), repeats)


@converts("repeat_interleave.self_int")
def repeat_interleave(x: Tensor, repeats: Size, dim: int | None, *, output_size: Size | None) -> Tensor:
    if dim is None:
        return views.repeat(views.flat(x), repeats, 0)
    return views.repeat(x, repeats, axis_of(dim, x.ndim))


converts("permute", "permute_copy")(views.transpose)


@converts("transpose.int", "swapaxes", "swapdims")
@takes_rank_0
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return views.transpose(x, order)


@converts("t", "numpy_T")
def reverse_axes(x: Tensor) -> Tensor:
    return views.transpose(x, range(x.ndim)[::-1])


@converts("mT")
def transpose_matrices(x: Tensor) -> Tensor:
    return transpose(x, -1, -2)


@converts("flip")
@takes_rank_0
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return views.flip(x, axes_of(dims, x.ndim))
