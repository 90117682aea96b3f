"""Converters for the gates and mixtures that ONNX Runtime has for language models."""

import functools

from dynvm.frontend.onnx.registry import converts_extension, one_of
from dynvm.ir import sizes
from dynvm.ops import activations, experts, normalisation, views
from dynvm.ops import elementwise as ew
from dynvm.ops.activations import Activation
from dynvm.ops.builder import Tensor
from dynvm.ops.conditions import broadcastable
from dynvm.ops.gelu import gelu
from dynvm.ops.operands import plus, positive, ranked, refuse_inputs, shaped, widened


@converts_extension("com.microsoft.GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    refuse_inputs(gate_weight=gate_weight)
    return ew.add(x, ew.multiply(shaped(y, "Y", *x.shape), shaped(gate, "the gate", *x.shape[:-1], 1)))


@converts_extension("com.microsoft.ScaledSiLU")
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1) -> Tensor:
    factor = alpha if scale is None else ew.cast(views.reshape(scale, ()), x.dtype)
    return activations.silu(ew.multiply(x, factor))


@converts_extension("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """The last axis is normalised in runs as long as `scale`."""
    one_of(activation, "activation", "silu", "swish", "sigmoid")
    wide, scale, gate = widened(x, scale, shaped(gate, "the gate", *x.shape))
    (run,) = ranked(scale, "the scale", 1)
    runs = views.reshape(wide, (*x.shape[:-1], sizes.product(x.shape[-1:]) // sizes.maximum(run, 1), run))
    normal = views.with_shape(ew.multiply(normalisation.rms_normalise(runs, [-1], epsilon), scale), x.shape)
    opening = ew.sigmoid if activation == "sigmoid" else activations.silu
    return ew.cast(activations.gated(opening, gate, normal), x.dtype)


@converts_extension("com.microsoft.BranchwiseRMSNorm")
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None = None, *, num_branches: int = 0, epsilon: float = 1e-5
) -> Tensor:
    """With `num_branches` the last axis holds all the branches. `scale` is for one of them, or for them all."""
    (branches,) = widened(x)
    if num_branches:
        width = sizes.product(x.shape[-1:]) // positive(num_branches, "num_branches")
        branches = views.reshape(branches, (*x.shape[:-1], num_branches, width))
    y = normalisation.rms_normalise(branches, [-1], epsilon)
    if scale is not None:
        width = y.shape[-1]
        rows = views.reshape(ew.cast(scale, y.dtype), (scale.size // sizes.maximum(width, 1), width))
        y = ew.multiply(y, broadcastable(rows, y.shape, "the scale "))
    return ew.cast(views.with_shape(y, x.shape), x.dtype)


@converts_extension("com.microsoft.LinearAttentionGate")
def linear_attention_gate(a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None) -> list[Tensor]:
    steps = ew.softplus(plus(ew.cast(a, dt_bias.dtype), dt_bias, "dt_bias"))
    decay = ew.cast(ew.multiply(steps, shaped(decay_scale, "decay_scale", *a.shape[-1:])), a.dtype)
    return [decay] if b is None else [decay, ew.sigmoid(shaped(b, "b", *a.shape))]


_EXPERT_ACTIVATIONS: dict[str, Activation] = {
    "relu": activations.relu,
    "gelu": functools.partial(gelu, approximate=True),
    "silu": activations.silu,
    "identity": lambda x: x,
}


@converts_extension("com.microsoft.MoE")
def mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    fc1_weights: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_bias: Tensor | None = None,
    fc3_weights: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    *,
    k: int = 1,
    activation_type: str = "relu",
    activation_alpha: float = 1,
    activation_beta: float = 0,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Tensor:
    refuse_inputs(fc3_experts_weights=fc3_weights, fc3_experts_bias=fc3_bias)
    one_of(use_sparse_mixer, "use_sparse_mixer", 0)
    one_of(swiglu_limit_after_activation, "swiglu_limit_after_activation", 0)
    if one_of(activation_type, "activation_type", *_EXPERT_ACTIVATIONS, "swiglu") == "swiglu":
        one_of(swiglu_fusion, "swiglu_fusion", 1)
        activation: Activation = functools.partial(
            experts.interleaved_swiglu, sharpness=activation_alpha, offset=activation_beta, limit=swiglu_limit
        )
    else:
        activation = _EXPERT_ACTIVATIONS[activation_type]
    *leading, width = ranked(x, "the input", 2, 3)
    tokens = sizes.product(leading)
    logits = shaped(logits, "router_probs", tokens, ranked(fc1_weights, "fc1_experts_weights", 3)[0])
    routes = experts.route(widened(logits)[0], positive(k, "k"), bool(normalize_routing_weights))
    (rows,) = widened(views.with_shape(x, (tokens, width)))
    first = experts.Layer(*widened(fc1_weights, fc1_bias))
    second = experts.Layer(*widened(fc2_weights, fc2_bias))
    y = experts.mixture_of_experts(rows, routes, first, activation, second)
    return ew.cast(views.with_shape(y, x.shape), x.dtype)
