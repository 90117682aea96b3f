"""A mixture of experts: each token goes through the few two-layer networks that a router scores highest."""

from typing import NamedTuple

from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.activations import Activation, swish
from dynvm.ops.builder import Tensor
from dynvm.ops.grouped_products import grouped_matmul
from dynvm.ops.operands import ranked, shaped
from dynvm.ops.reductions import reduce, softmax
from dynvm.ops.sorting import top_k


class Layer(NamedTuple):
    weights: Tensor  # `[experts, outputs, inputs]`
    bias: Tensor | None  # `[experts, outputs]`


class Routes(NamedTuple):
    """Both are `[tokens, picks]`."""

    shares: Tensor
    experts: Tensor


def route(logits: Tensor, picks: int, normalise: bool) -> Routes:
    """The `picks` likeliest experts under the softmax of `logits`. With `normalise`, their shares add up to 1."""
    shares, experts = top_k(softmax(logits, -1), picks)
    return Routes(ew.divide(shares, reduce("add", shares, [-1])) if normalise else shares, experts)


def mixture_of_experts(x: Tensor, routes: Routes, first: Layer, activation: Activation, second: Layer) -> Tensor:
    """For each row of `x[tokens, width]`, the sum of its experts' results, each times its share."""
    tokens, width = ranked(x, "the input", 2)
    picks = routes.experts.shape[1]
    hidden = activation(grouped_matmul(x, first.weights, routes.experts, first.bias, transposed=True))
    # From here on each pick of a token is a row of its own, with one expert.
    rows = views.with_shape(hidden, (tokens * picks, hidden.shape[2]))
    experts = views.with_shape(routes.experts, (tokens * picks, 1))
    weights = shaped(second.weights, "the second weights", first.weights.shape[0], width, None)
    results = grouped_matmul(rows, weights, experts, second.bias, transposed=True)
    shares = views.unsqueeze(routes.shares, [2])
    return reduce("add", ew.multiply(views.with_shape(results, (tokens, picks, width)), shares), [1], keep=False)


def interleaved_swiglu(x: Tensor, sharpness: float, offset: float, limit: float | None) -> Tensor:
    """`swish(gate) * (value + offset)`, for gates and values that alternate along the last axis.

    With a `limit`, gates are first clipped from above, and values on both sides.
    """
    pairs = views.reshape(x, (*x.shape[:-1], x.shape[-1] // 2, 2))
    gate = views.pick(pairs, x.ndim, 0)
    value = views.pick(pairs, x.ndim, 1)
    if limit is not None:
        gate = ew.minimum(gate, limit)
        value = ew.clip(value, -limit, limit)
    return ew.multiply(swish(gate, sharpness), ew.add(value, offset))
