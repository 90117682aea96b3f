"""Converters for matrix products, determinants and identity matrices."""

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, dtype_for
from dynvm.ops import creation, linear_algebra, views
from dynvm.ops.builder import Tensor
from dynvm.ops.einsum import einsum
from dynvm.ops.matmul import matmul

converts("MatMul")(matmul)
converts("Det")(linear_algebra.determinant)
converts("Einsum")(lambda *inputs, equation: einsum(equation, inputs))


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"the right operand of Gemm must be a matrix, not {list(b.shape)}")
    if transA and a.ndim > 1:
        a = views.move_axis(a, -2, -1)
    if transB:
        b = views.transpose(b, (1, 0))
    return linear_algebra.gemm(a, b, c, alpha, beta)


@converts("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, chosen: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    return linear_algebra.grouped_matmul(x, weights, chosen, bias, bool(transB))


@converts("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.ndim != 2:
        raise ShapeError(f"EyeLike needs a matrix, but the shape is {list(x.shape)}")
    rows, columns = x.shape
    return creation.eye(rows, columns, x.dtype if dtype is None else dtype_for(dtype), diagonal=k)
