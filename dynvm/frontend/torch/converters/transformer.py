"""Converters for the fused operators of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""

from dynvm.frontend.torch.layers import layer_norm, linear
from dynvm.frontend.torch.registry import converts
from dynvm.ir.dtypes import bool_
from dynvm.ir.sizes import Shape
from dynvm.ops import activations, gelu, reductions, views
from dynvm.ops import elementwise as ew
from dynvm.ops.attention import Scoring, attend, hiding, join_heads, score_stages, split_heads
from dynvm.ops.builder import Tensor
from dynvm.ops.operands import stretchable

_BY_SEQUENCE = 1  # the `mask_type` of a mask of `[batch, keys]`. The others broadcast to the scores as they are.


def _visible(mask: Tensor, mask_type: int | None, scores: Shape) -> Tensor:
    """Whatever is not zero hides a key, even in a mask of floats."""
    if mask_type == _BY_SEQUENCE and mask.ndim == 2:
        mask = views.unsqueeze(mask, [1, 2])
    return ew.bit_not(ew.cast(stretchable(mask, "the mask", *scores), bool_))


@converts("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_attn_weights: bool,
    mask_type: int | None,
) -> list[Tensor]:
    """The result, and the weights of the keys if they are asked for. A query that sees no key gives NaN."""
    dtype = query.dtype
    projections = zip((query, key, value), *(views.split(each, 0, [embed_dim] * 3) for each in (qkv_weight, qkv_bias)))
    q, k, v = (split_heads(ew.cast(linear(*each), dtype.wide), "a projection", heads) for each in projections)
    scoring = Scoring(biases=[hiding(_visible(mask, mask_type, (*q.shape[:3], k.shape[2])), q.dtype)] if mask else [])
    y = linear(ew.cast(join_heads(attend(q, k, v, scoring)), dtype), proj_weight, proj_bias)
    if not need_weights:
        return [y, views.narrow(views.flat(y), 0, 0, 0)]
    weights = score_stages(q, k, scoring).weights
    return [y, ew.cast(reductions.mean(weights, [1], keep=False) if average_attn_weights else weights, dtype)]


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(
    src: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def self_attention(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, proj_weight, proj_bias
        return multi_head_attention(x, x, x, embed_dim, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(x, ffn_weight_1, ffn_bias_1)
        return linear(gelu.gelu(hidden, False) if use_gelu else activations.relu(hidden), ffn_weight_2, ffn_bias_2)

    x = src
    for block, weight, bias in (self_attention, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2):
        if norm_first:
            x = ew.add(x, block(layer_norm(x, [embed_dim], weight, bias, eps)))
        else:
            x = layer_norm(ew.add(x, block(x)), [embed_dim], weight, bias, eps)
    return x
