"""Converters for activations."""

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.arguments import takes_rank_0
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Scalar, as_tensor
from dynvm.ir.dtypes import DType
from dynvm.ops import activations, gelu, reductions
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor

converts("relu")(activations.relu)
converts("silu")(activations.silu)
converts("mish")(activations.mish)
converts("hardswish")(activations.hard_swish)


@converts("relu6")
def relu6(x: Tensor) -> Tensor:
    return ew.clip(x, 0, 6)


@converts("hardsigmoid")
def hardsigmoid(x: Tensor) -> Tensor:
    return activations.hard_sigmoid(x, slope=1 / 6)


@converts("leaky_relu")
def leaky_relu(x: Tensor, negative_slope: Scalar) -> Tensor:
    return activations.leaky_relu(x, as_tensor(negative_slope, x.dtype))


@converts("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    below = ew.multiply(ew.MATH["expm1"](ew.multiply(x, input_scale)), alpha * scale)
    return ew.where(ew.less(x, 0), below, ew.multiply(x, scale))


@converts("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    sharpened = ew.multiply(x, beta)
    return ew.where(ew.less(threshold, sharpened), x, ew.divide(ew.softplus(sharpened), beta))


@converts("gelu")
def gelu_(x: Tensor, *, approximate: str) -> Tensor:
    return gelu.gelu(x, approximate == "tanh")


@converts("softmax.int", "_softmax")
@takes_rank_0
def softmax(x: Tensor, dim: int, half_to_float: bool = False, *, result: DType) -> Tensor:
    return reductions.softmax(as_tensor(x, result), dim)


@converts("log_softmax.int", "_log_softmax")
@takes_rank_0
def log_softmax(x: Tensor, dim: int, half_to_float: bool = False, *, result: DType) -> Tensor:
    return reductions.log_softmax(as_tensor(x, result), dim)


@converts("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and p == 1:  # Dropping everything draws no random numbers.
        return ew.multiply(x, 0)
    if train and p and x.size != 0:
        raise UnsupportedError("dropout is in training mode\n  hint: call eval() on the module before exporting it")
    return x
