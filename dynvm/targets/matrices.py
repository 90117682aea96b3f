"""Views of matrices, by which the tuned kernels hand parts of their operands to the tile."""

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.sizes import Size


def transposed(matrix: KernelTensor) -> KernelTensor:
    return matrix.view(matrix.shape[::-1], lambda at: at[::-1])


def rows_from(matrix: KernelTensor, first: Size, count: Size | None = None, step: int = 1) -> KernelTensor:
    """Without a `count` the view keeps the height of the whole, so its user must know where to stop."""
    height = matrix.shape[0] if count is None else count
    return matrix.view((height, matrix.shape[1]), lambda at: (first + at[0] * step, at[1]))


def columns_from(matrix: KernelTensor, first: Size, count: Size) -> KernelTensor:
    return matrix.view((matrix.shape[0], count), lambda at: (at[0], first + at[1]))


def as_matrix(vector: KernelTensor, rows: Size, columns: Size) -> KernelTensor:
    """The start of `vector`, which may be longer."""
    return vector.view((rows, columns), lambda at: (at[0] * columns + at[1],))
