"""Converters for the attention that ONNX Runtime's optimiser writes. It means what it means on its CPU."""

from collections.abc import Sequence

from dynvm.errors import ModelError, UnsupportedError
from dynvm.frontend.onnx.registry import converts_extension, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, float32, int64
from dynvm.ir.sizes import Shape
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.attention import (
    Scoring,
    after_past,
    at_most_ahead,
    attend,
    first_query_at,
    hiding,
    join_heads,
    split_heads,
)
from dynvm.ops.builder import Tensor, constant, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import (
    LARGEST,
    plus,
    ranked,
    refuse_inputs,
    shaped,
    stretchable,
    widened,
)
from dynvm.ops.primitive import common_dtype
from dynvm.ops.rotary import rotary_embedding


def _visible(mask: Tensor, shape: Shape) -> Tensor:
    """Which keys a mask leaves. A vector holds where each sequence ends, and then perhaps where each starts."""
    common_dtype("the mask", mask, kinds="int")
    batch, _, rows, keys = shape
    if mask.ndim == 4:
        raise UnsupportedError("a mask of rank 4 is not supported")
    if len(ranked(mask, "the mask", 1, 2, 3)) == 3:
        return ew.less(0, views.unsqueeze(shaped(mask, "the mask", batch, rows, keys), [1]))
    if mask.ndim == 2:
        return ew.less(0, views.unsqueeze(stretchable(mask, "the mask", batch, keys), [1, 2]))
    count, key = mask.shape[0], positions(shape, 3)
    has_starts = sizes.equal(count, 2 * batch)
    fits = sizes.maximum(sizes.equal(count, batch), has_starts)
    require(fits, "a mask of ", count, " entries is not supported for ", batch, " sequences: each needs 1 or 2")
    ends, starts = (
        views.unsqueeze(ew.cast(views.narrow(mask, 0, at, batch), int64), [1, 2, 3]) for at in (0, count - batch)
    )
    return ew.bit_and(ew.less(key, ends), ew.less_equal(ew.multiply(starts, scalar(has_starts)), key))


def _attended(
    new: Sequence[Tensor],
    past: Sequence[Tensor | None],
    mask: Tensor | None,
    bias: Tensor | None,
    dtype: DType,
    unidirectional: int,
    scale: float,
    penalty: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result and the present keys and values, from widened queries, keys and values by head."""
    q, k, v = new
    keys, values = after_past(k, v, *(x and widened(x)[0] for x in past))
    shape = (*q.shape[:3], keys.shape[2])
    mask_bias = hiding(_visible(mask, shape), q.dtype, penalty) if mask else None
    if unidirectional:
        is_earlier = at_most_ahead(shape, first_query_at(shape, k.shape[2]), 0)
        # The last query sees every key, even if there are more new keys than queries.
        is_last_query = ew.equal(positions(shape, 2), scalar(shape[2] - 1))
        mask_bias = ew.where(ew.bit_or(is_earlier, is_last_query), mask_bias or constant(0, q.dtype), -LARGEST[float32])
    biases = [stretchable(bias, "attention_bias", *shape)] if bias else []
    if mask_bias:
        biases.append(mask_bias)
    y = join_heads(attend(q, keys, values, Scoring(scale or None, biases=biases)))
    return ew.cast(y, dtype), ew.cast(keys, dtype), ew.cast(values, dtype)


@converts_extension("com.microsoft.Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
) -> list[Tensor]:
    refuse_inputs(past_sequence_length=past_sequence_length)
    one_of(do_rotary, "do_rotary", 0)
    one_of(past_present_share_buffer, "past_present_share_buffer", 0)
    columns = shaped(weights, "the weights", ranked(x, "the input", 3)[2], None).shape[1]
    widths: Shape = tuple(qkv_hidden_sizes) or (columns // 3,) * 3
    if len(widths) != 3:
        raise ModelError(f"qkv_hidden_sizes is {widths}, but must have three entries")
    wide, weights, bias = widened(x, shaped(weights, "the weights", None, sum(widths)), bias)
    biases = views.split(shaped(bias, "the bias", sum(widths)), 0, widths) if bias else [None] * 3
    projected = (plus(matmul(wide, part), own) for part, own in zip(views.split(weights, 1, widths), biases))
    new = [split_heads(each, what, num_heads) for each, what in zip(projected, ("the query", "the key", "the value"))]
    before = [past and views.pick(shaped(past, "past", 2, None, None, None, None), 0, half) for half in (0, 1)]
    if mask and mask.ndim == 2:  # to this operator a single column is a placeholder, and hides nothing
        mask = ew.where(ew.equal(scalar(mask.shape[1]), 1), 1, mask)
    y, *present = _attended(new, before, mask, attention_bias, x.dtype, unidirectional, scale, mask_filter_value)
    return [y, views.concat([views.unsqueeze(each, [0]) for each in present], 0)] if outputs > 1 else [y]


@converts_extension("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
    outputs: int,
) -> Sequence[Tensor]:
    """Keys and values that come by head are a cache, which already has its bias."""
    refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if not key or not value:
        raise UnsupportedError("packed queries, keys and values are not supported")
    if outputs > 3:
        raise UnsupportedError("the output qk is not supported")
    q, k, v, bias = widened(query, key, value, bias)
    is_cached = len(ranked(k, "the key", 3, 4)) == 4
    if is_cached:
        k = shaped(k, "the key", None, num_heads, None, None)
        v = shaped(v, "the value", None, num_heads, None, None)
        widths = [ranked(q, "the query", 3)[2], num_heads * k.shape[3], num_heads * v.shape[3]]
    else:
        widths = [ranked(q, "the query", 3)[2], k.shape[2], ranked(v, "the value", 3)[2]]
    q_bias, k_bias, v_bias = views.split(shaped(bias, "the bias", sum(widths)), 0, widths) if bias else [None] * 3
    q = split_heads(plus(q, q_bias), "the query", num_heads)
    if not is_cached:
        k = split_heads(plus(k, k_bias), "the key", num_heads)
        v = split_heads(plus(v, v_bias), "the value", num_heads)
    past = past_key, past_value
    return _attended((q, k, v), past, mask, attention_bias, query.dtype, unidirectional, scale, mask_filter_value)


@converts_extension("com.microsoft.RotaryEmbedding")
def rotary(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Tensor:
    """A single position is that of the first token. Without `num_heads`, the caches say how wide a head is."""
    one_of(scale, "scale", 1)
    one_of(is_packed_batching, "is_packed_batching", 0)
    batch, length = ranked(x, "the input", 3, 4)[0], x.shape[-2]
    if position_ids.ndim < 2:
        position_ids = ew.add(views.reshape(position_ids, ()), positions((1, length), 1, position_ids.dtype))
    else:
        shaped(position_ids, "position_ids", batch, length)
    heads = x
    if x.ndim == 3 and not num_heads:
        if rotary_embedding_dim:
            raise ModelError("rotary_embedding_dim needs num_heads")
        depth = sizes.maximum(2 * ranked(cos, "cos_cache", 2)[1], 1)
        heads = views.move_axis(views.reshape(x, (batch, length, x.shape[2] // depth, depth)), 2, 1)
    y = rotary_embedding(heads, cos, sin, position_ids, bool(interleaved), num_heads, rotary_embedding_dim)
    return y if heads is x else views.with_shape(views.move_axis(y, 1, 2), x.shape)
