"""Converters for the layers that carry a state of fixed size in place of a cache of keys."""

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, converts_extension, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32
from dynvm.ops import activations, state_space, views
from dynvm.ops import elementwise as ew
from dynvm.ops.attention import scaled, split_heads
from dynvm.ops.builder import Tensor
from dynvm.ops.creation import full
from dynvm.ops.operands import positive, ranked, shaped, stretchable


@converts("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    is_plain = one_of(activation, "activation", "none", "silu", "swish") == "none"
    return state_space.causal_conv(x, weight, bias, past, dilation, None if is_plain else activations.silu)


@converts("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    outputs: int,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
) -> list[Tensor]:
    """`chunk_size` is only a hint."""
    one_of(update_rule, "update_rule", "linear", "gated", "delta", "gated_delta")
    for given, what, word in (decay, "decay", "gated"), (beta, "beta", "delta"):
        if bool(given) != (word in update_rule):
            raise ModelError(f"the update rule {update_rule} {'takes no' if given else 'needs'} {what}")
    heads = v_num_heads or kv_num_heads
    q = split_heads(ew.cast(query, float32), "query", q_num_heads)
    k = split_heads(ew.cast(key, float32), "key", kv_num_heads)
    v = split_heads(ew.cast(value, float32), "value", heads)
    if heads % kv_num_heads or q_num_heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ModelError(f"{q_num_heads} query heads, {kv_num_heads} key heads and {heads} value heads do not fit")
    batch, _, length, depth = q.shape
    k = shaped(k, "the key, by head,", batch, None, length, depth)
    v = shaped(v, "the value, by head,", batch, None, length, None)
    q = views.repeat(q, heads // kv_num_heads, axis=1)
    k = views.repeat(k, heads // kv_num_heads, axis=1)

    shape = (batch, heads, depth, v.shape[3])
    first = ew.cast(shaped(past, "past_state", *shape), float32) if past else full(shape, 0, float32)
    if decay is not None:  # The node is given its logarithm.
        decay = split_heads(ew.exp(ew.cast(shaped(decay, "decay", batch, length, None), float32)), "decay", heads)
        decay = stretchable(decay, "decay, by head,", batch, heads, length, depth)
    if beta is not None:
        beta = stretchable(ew.cast(shaped(beta, "beta", batch, length, None), float32), "beta", batch, length, heads)

    found = state_space.linear_attention(q, k, v, first, decay, beta, every_state=outputs > 2)
    output = ew.cast(scaled(found.output, scale or None, depth), query.dtype)
    states = [ew.cast(x, (past or query).dtype) for x in (found.state, found.states) if x is not None]
    return [output, *states]


# ONNX Runtime had both before ONNX did.


@converts_extension("com.microsoft.CausalConvWithState")
def microsoft_causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    one_of(ndim, "ndim", 1)
    one_of(channels_last, "channels_last", 0)
    one_of(state_window, "state_window", 0)
    return causal_conv_with_state(x, weight, bias, past, activation=activation, dilation=dilation)


@converts_extension("com.microsoft.LinearAttention")
def microsoft_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Tensor]:
    """Here `kv_num_heads` counts the values' heads. There may be fewer of the queries or keys, which they share."""
    one_of(state_window, "state_window", 0)
    depth = ranked(query, "query", 3)[2] // positive(q_num_heads, "q_num_heads")

    def for_each_value_head(x: Tensor, what: str) -> Tensor:
        batch, length, width = ranked(x, what, 3)
        heads = width // sizes.maximum(depth, 1)
        by_head = views.reshape(x, (batch, length, heads, depth))
        repeated = views.repeat(by_head, kv_num_heads // sizes.maximum(heads, 1), axis=2)
        return views.reshape(repeated, (batch, length, kv_num_heads * depth))

    if q_num_heads < kv_num_heads:
        query = for_each_value_head(query, "query")
    return linear_attention(
        *(query, for_each_value_head(key, "key"), value, past, decay, beta),
        outputs=2,
        q_num_heads=max(q_num_heads, kv_num_heads),
        kv_num_heads=kv_num_heads,
        scale=scale,
        update_rule=update_rule,
    )
