"""Converters for activations, and for softmax and its relatives."""

from collections.abc import Callable

from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ops import activations, reductions, views
from dynvm.ops import elementwise as ew
from dynvm.ops.activations import SELU_ALPHA, SELU_GAMMA
from dynvm.ops.builder import Tensor
from dynvm.ops.gelu import gelu
from dynvm.ops.operands import as_rows, shaped

converts("Sigmoid")(ew.sigmoid)
converts("Softplus")(ew.softplus)
converts("Relu")(activations.relu)
converts("PRelu")(activations.leaky_relu)
converts("Softsign")(activations.softsign)
converts("Mish")(activations.mish)
converts("HardSwish")(activations.hard_swish)


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return activations.leaky_relu(x, alpha)


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(x, alpha)


@converts("Selu")
def selu(x: Tensor, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    return activations.selu(x, alpha, gamma)


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.celu(x, alpha)


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activations.hard_sigmoid(x, slope=alpha, offset=beta)


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.thresholded_relu(x, alpha)


@converts("Gelu")
def gelu_by_name(x: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(x, one_of(approximate, "approximate", "none", "tanh") == "tanh")


@converts("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return activations.shrink(x, threshold=lambd, bias=bias)


@converts("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.swish(x, alpha)


@converts("SwiGLU")
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.gated(lambda gate: activations.swish(gate, alpha), a, shaped(b, "B", *a.shape))


@converts("GeGLU")
def geglu(a: Tensor, b: Tensor, *, approximate: str = "none") -> Tensor:
    return activations.gated(lambda gate: gelu_by_name(gate, approximate=approximate), a, shaped(b, "B", *a.shape))


def _softmax(op_type: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @converts(op_type)
    def convert(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Until then, all the axes from `axis` on counted as one.
        rows = as_rows(x, 1 if axis is None else axis)
        return views.with_shape(function(rows, -1), x.shape)


_softmax("Softmax", reductions.softmax)
_softmax("LogSoftmax", reductions.log_softmax)
_softmax("Hardmax", reductions.hardmax)
