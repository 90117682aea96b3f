"""Converters for matrix products, determinants, inverses and identity matrices."""

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.fused_activations import fused_activation
from dynvm.frontend.onnx.registry import converts, converts_extension, dtype_for
from dynvm.ops import creation, grouped_products, linear_algebra, views
from dynvm.ops.builder import Tensor
from dynvm.ops.einsum import einsum
from dynvm.ops.matmul import matmul

converts("MatMul")(matmul)
converts("Det")(linear_algebra.determinant)
converts_extension("com.microsoft.Inverse")(linear_algebra.inverse)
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


@converts_extension("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    """The activation's attributes have the names that they had on its own node, which are in alphabetical order."""
    given = [value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None]
    return fused_activation(activation, given)(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB))


@converts("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, chosen: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    return grouped_products.grouped_matmul(x, weights, chosen, bias, bool(transB))


@converts("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.ndim != 2:
        raise ShapeError(f"EyeLike needs a matrix, but the shape is {list(x.shape)}")
    rows, columns = x.shape
    return creation.eye(rows, columns, x.dtype if dtype is None else dtype_for(dtype), diagonal=k)
