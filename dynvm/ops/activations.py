"""Activations, composed of elementwise operators. `sigmoid`, `tanh` and `softplus` are primitive, in `elementwise`.

GELU is an operator of its own, in `gelu`.
"""

from collections.abc import Callable
from typing import TypeAlias

from dynvm.errors import ModelError
from dynvm.ir.dtypes import float64, int8
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor
from dynvm.ops.operands import widened

Activation: TypeAlias = Callable[[Tensor], Tensor]

# The constants with which SELU keeps a mean of 0 and a variance of 1.
SELU_ALPHA = 1.6732632423543772
SELU_GAMMA = 1.0507009873554805


def relu(x: Tensor) -> Tensor:
    return ew.maximum(x, 0)


def leaky_relu(x: Tensor, slope: Tensor | float = 0.01) -> Tensor:
    return ew.where(ew.less(x, 0), ew.multiply(x, slope), x)


def thresholded_relu(x: Tensor, threshold: float = 1.0) -> Tensor:
    return ew.where(ew.less(threshold, x), x, 0)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return ew.where(ew.less(x, 0), ew.multiply(ew.subtract(ew.exp(x), 1), alpha), x)


def selu(x: Tensor, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    return ew.multiply(elu(x, alpha), gamma)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    if alpha == 0:
        raise ModelError("alpha cannot be 0")
    (wide,) = widened(x)
    below = ew.multiply(ew.MATH["expm1"](ew.divide(wide, alpha)), alpha)
    return ew.cast(ew.where(ew.less(wide, 0), below, wide), x.dtype)


def softsign(x: Tensor) -> Tensor:
    return ew.divide(x, ew.add(ew.absolute(x), 1))


def mish(x: Tensor) -> Tensor:
    return ew.multiply(x, ew.tanh(ew.softplus(x)))


def affine(x: Tensor, slope: float = 1.0, offset: float = 0.0) -> Tensor:
    return ew.add(ew.multiply(x, slope), offset)


def scaled_tanh(x: Tensor, outer: float = 1.0, inner: float = 1.0) -> Tensor:
    """`outer * tanh(inner * x)`."""
    return ew.multiply(ew.tanh(ew.multiply(x, inner)), outer)


def scaled_softplus(x: Tensor, outer: float = 1.0, inner: float = 1.0) -> Tensor:
    """`outer * softplus(inner * x)`."""
    return ew.multiply(ew.softplus(ew.multiply(x, inner)), outer)


def hard_sigmoid(x: Tensor, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    return ew.clip(affine(x, slope, offset), 0, 1)


def hard_swish(x: Tensor) -> Tensor:
    return ew.multiply(x, hard_sigmoid(x, slope=1 / 6))


def silu(x: Tensor) -> Tensor:
    return ew.multiply(x, ew.sigmoid(x))


def swish(x: Tensor, sharpness: float = 1.0) -> Tensor:
    """`x * sigmoid(sharpness * x)`."""
    (wide,) = widened(x)
    sharpened = wide if sharpness == 1 else ew.multiply(wide, sharpness)
    return ew.cast(ew.multiply(wide, ew.sigmoid(sharpened)), x.dtype)


def shrink(x: Tensor, threshold: float = 0.5, bias: float = 0.0) -> Tensor:
    """0 within `threshold` of zero, and elsewhere `x` moved toward zero by `bias`."""
    real = x if x.dtype.is_float else ew.cast(x, float64)
    # Integers keep all their digits if the bias is one that every integer dtype holds.
    is_whole = 0 <= bias <= int8.highest and bias == int(bias)
    moved = x if is_whole else real
    above = ew.where(ew.less(threshold, real), ew.subtract(moved, bias), 0)
    return ew.cast(ew.where(ew.less(real, -threshold), ew.add(moved, bias), above), x.dtype)


def gated(activation: Activation, gate: Tensor, value: Tensor) -> Tensor:
    """A gated linear unit: `activation(gate) * value`."""
    wide_gate, wide_value = widened(gate, value)
    return ew.cast(ew.multiply(activation(wide_gate), wide_value), gate.dtype)
