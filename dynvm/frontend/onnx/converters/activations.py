"""Converters for activations, and for softmax and its relatives."""

from collections.abc import Callable

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ir.dtypes import float64
from dynvm.ops import elementwise as ew
from dynvm.ops import reductions, views
from dynvm.ops.builder import Tensor
from dynvm.ops.operands import (
    as_rows,
    shaped,
    widened,
)

converts("Sigmoid")(ew.sigmoid)
converts("Softplus")(ew.softplus)
converts("PRelu")(ew.leaky_relu)
converts("Relu")(lambda x: ew.maximum(x, 0))


@converts("Softsign")
def softsign(x: Tensor) -> Tensor:
    return ew.divide(x, ew.add(ew.absolute(x), 1))


@converts("Mish")
def mish(x: Tensor) -> Tensor:
    return ew.multiply(x, ew.tanh(ew.softplus(x)))


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ew.leaky_relu(x, alpha)


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ew.where(ew.less(x, 0), ew.multiply(ew.subtract(ew.exp(x), 1), alpha), x)


@converts("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return ew.multiply(elu(x, alpha=alpha), gamma)


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ew.clip(ew.add(ew.multiply(x, alpha), beta), 0, 1)


@converts("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return ew.multiply(x, hard_sigmoid(x, alpha=1 / 6))


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ew.where(ew.less(alpha, x), x, 0)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return ew.gelu(x, one_of(approximate, "approximate", "none", "tanh") == "tanh")


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha == 0:
        raise ModelError("alpha cannot be 0")
    (wide,) = widened(x)
    below = ew.multiply(ew.MATH["expm1"](ew.divide(wide, alpha)), alpha)
    return ew.cast(ew.where(ew.less(wide, 0), below, wide), x.dtype)


@converts("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """Integers are compared as floats, and keep all their digits if the bias is whole."""
    real = x if x.dtype.is_float else ew.cast(x, float64)
    moved = x if 0 <= bias < 128 and bias == int(bias) else real
    above = ew.where(ew.less(lambd, real), ew.subtract(moved, bias), 0)
    return ew.cast(ew.where(ew.less(real, -lambd), ew.add(moved, bias), above), x.dtype)


@converts("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    (wide,) = widened(x)
    return ew.cast(ew.multiply(wide, ew.sigmoid(ew.multiply(wide, alpha))), x.dtype)


@converts("SwiGLU")
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    gate, value = widened(a, shaped(b, "B", *a.shape))
    return ew.cast(ew.multiply(swish(gate, alpha=alpha), value), a.dtype)


@converts("GeGLU")
def geglu(a: Tensor, b: Tensor, *, approximate: str = "none") -> Tensor:
    gate, value = widened(a, shaped(b, "B", *a.shape))
    return ew.cast(ew.multiply(gelu(gate, approximate=approximate), value), a.dtype)


def _softmax(op_type: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @converts(op_type)
    def convert(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return views.with_shape(function(as_rows(x, 1 if axis is None else axis), -1), x.shape)


_softmax("Softmax", reductions.softmax)
_softmax("LogSoftmax", reductions.log_softmax)
_softmax("Hardmax", reductions.hardmax)
