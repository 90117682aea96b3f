"""Converters for matrix products."""

from collections.abc import Sequence

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.layers import linear
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Scalar, fixed
from dynvm.ops import einsum, grouped_products, linear_algebra
from dynvm.ops.builder import Tensor
from dynvm.ops.matmul import matmul


@converts("matmul", "mm", "bmm", "mv", "dot")
def product(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


converts("linear")(linear)


@converts("addmm", "baddbmm", "addmv")
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    """For integers, the factors are truncated first."""
    factors = fixed(alpha, "alpha"), fixed(beta, "beta")
    return linear_algebra.gemm(a, b, x, *(factors if x.dtype.is_float else map(int, factors)))


@converts("einsum")
def einsum_(equation: str, tensors: Sequence[Tensor], *, path: Sequence[int] | None) -> Tensor:
    return einsum.einsum(equation, tensors)


@converts("_grouped_mm")
@converts("grouped_mm_fallback", namespace="transformers")
def grouped_mm(
    x: Tensor, weight: Tensor, offs: Tensor | None, bias: Tensor | None = None, out_dtype: object = None
) -> Tensor:
    """The product of a mixture of experts, whose rows are sorted by expert."""
    if bias is not None or weight.ndim != 3 or (offs is None) != (x.ndim == 3):
        raise UnsupportedError("a grouped product needs a matrix for each group, and cannot have a bias")
    return matmul(x, weight) if offs is None else grouped_products.segmented_matmul(x, weight, offs)
