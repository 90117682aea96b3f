"""Converters for the diagonals of matrices."""

from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import as_tensor
from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor
from dynvm.ops.creation import full, positions
from dynvm.ops.operands import shaped
from dynvm.ops.primitive import axes_of
from dynvm.ops.subscripts import Subscript


def _matrices_last(rank: int, dim1: int, dim2: int) -> list[int]:
    pair = axes_of([dim1, dim2], rank)
    return [*(axis for axis in range(rank) if axis not in pair), *pair]


def _diagonal_of(matrices: Tensor, offset: int) -> Subscript:
    *batch, rows, columns = matrices.shape
    first_row, first_column = max(-offset, 0), max(offset, 0)
    length = sizes.maximum(sizes.minimum(rows - first_row, columns - first_column), 0)
    steps = positions([length], 0)
    spans: dict[int, tuple[Size, Size, Size]] = {axis: (0, 1, size) for axis, size in enumerate(batch)}
    picks = {len(batch): ew.add(steps, first_row), len(batch) + 1: ew.add(steps, first_column)}
    return Subscript(matrices, spans, {}, picks, (length,), len(batch))


def _untransposed(x: Tensor, order: list[int]) -> Tensor:
    return views.transpose(x, [order.index(axis) for axis in range(x.ndim)])


@converts("diagonal", "diagonal_copy")
def diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    return _diagonal_of(views.transpose(x, _matrices_last(x.ndim, dim1, dim2)), offset).read()


@converts("diagonal_scatter")
def diagonal_scatter(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    order = _matrices_last(x.ndim, dim1, dim2)
    places = _diagonal_of(views.transpose(x, order), offset)
    return _untransposed(places.write(shaped(as_tensor(src, x.dtype), "the diagonal", *places.shape)), order)


@converts("diag_embed")
def diag_embed(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    side = x.shape[-1] + abs(offset)
    zeros = full((*x.shape[:-1], side, side), 0, x.dtype)
    return _untransposed(_diagonal_of(zeros, offset).write(x), _matrices_last(zeros.ndim, dim1, dim2))
