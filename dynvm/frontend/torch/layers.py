"""PyTorch's plain layers, which its fused operators are also made of."""

from collections.abc import Sequence

from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import normalisation, views
from dynvm.ops.builder import Tensor
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import shaped


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = matmul(x, views.transpose(weight, range(weight.ndim)[::-1]))
    return y if bias is None else ew.add(y, bias)


def widened(x: Tensor) -> Tensor:
    return ew.cast(x, x.dtype.wide)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else ew.multiply(x, ew.cast(weight, x.dtype))
    return x if bias is None else ew.add(x, ew.cast(bias, x.dtype))


def last_axes(x: Tensor, normalized_shape: Sequence[Size]) -> range:
    first = x.ndim - len(normalized_shape)
    shaped(x, "the input", *[None] * first, *normalized_shape)
    return range(first, x.ndim)


def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float, cudnn_enable: bool = True
) -> Tensor:
    return ew.cast(affine(normalisation.standardise(widened(x), last_axes(x, shape), eps), weight, bias), x.dtype)
