"""Converters for the attention that ONNX Runtime's optimiser writes. It means what it means on its CPU."""

from collections.abc import Sequence
from typing import NamedTuple

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts_extension, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, int64
from dynvm.ir.sizes import Shape, Size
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
    score_stages,
    split_heads,
)
from dynvm.ops.builder import Tensor, constant, only_element, require, scalar
from dynvm.ops.caches import write_to_cache
from dynvm.ops.creation import positions
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import (
    LARGEST,
    checked_count,
    plus,
    ranked,
    refuse_inputs,
    shaped,
    stretchable,
    widened,
)
from dynvm.ops.padding import crop
from dynvm.ops.primitive import common_dtype
from dynvm.ops.quantisation import quantised
from dynvm.ops.quantised_products import quantised_layer
from dynvm.ops.relative_positions import bias_by_distance
from dynvm.ops.rotary import rotary_embedding, rotate_from

_NAMES = "the query", "the key", "the value"
_ROTARY_BASE = 10000.0  # that of GPT-NeoX, which `do_rotary` gives no way to change


def _visible(mask: Tensor, shape: Shape) -> Tensor:
    """Which keys a mask leaves.

    A vector holds where each sequence ends, and then perhaps where each starts, or else running totals of the lengths,
    which add nothing. A mask of rank 4 has a row and a column for every position that the model can reach.
    """
    common_dtype("the mask", mask, kinds="int")
    batch, _, rows, keys = shape
    if len(ranked(mask, "the mask", 1, 2, 3, 4)) == 4:
        mask = shaped(mask, "the mask", batch, 1, None, None)
        return ew.less(0, crop(mask, {2: (keys - rows, rows), 3: (0, keys)}))
    if mask.ndim == 3:
        return ew.less(0, views.unsqueeze(shaped(mask, "the mask", batch, rows, keys), [1]))
    if mask.ndim == 2:
        return ew.less(0, views.unsqueeze(stretchable(mask, "the mask", batch, keys), [1, 2]))
    count, key = mask.shape[0], positions(shape, 3)
    has_starts = sizes.equal(count, 2 * batch)
    fits = sizes.maximum(sizes.equal(count, batch), has_starts, sizes.equal(count, 3 * batch + 2))
    require(fits, "a mask of ", count, " entries does not fit ", batch, " sequences")
    ends, starts = (
        views.unsqueeze(ew.cast(views.narrow(mask, 0, at, batch), int64), [1, 2, 3]) for at in (0, count - batch)
    )
    return ew.bit_and(ew.less(key, ends), ew.less_equal(ew.multiply(starts, scalar(has_starts)), key))


class _History(NamedTuple):
    """By head: the keys and values to attend to, and those to give as the present state."""

    keys: Tensor
    values: Tensor
    present: Sequence[Tensor]


def _history(k: Tensor, v: Tensor, past: Sequence[Tensor | None], past_length: Tensor | None) -> _History:
    """With `past_length` the past is a buffer of fixed size, which is filled so far. The new entries go after that."""
    past_k, past_v = (x and widened(x)[0] for x in past)
    if past_length is None:
        keys, values = after_past(k, v, past_k, past_v)
        return _History(keys, values, (keys, values))
    if past_k is None or past_v is None:
        raise ModelError("past_sequence_length needs the past keys and values")
    filled = checked_count(only_element(past_length), "past_sequence_length")
    keys, values = after_past(k, v, *(crop(buffer, {2: (0, filled)}) for buffer in (past_k, past_v)))
    starts = views.expand(scalar(filled), k.shape[:1])
    present = [write_to_cache(buffer, new, starts, 2, circular=False) for buffer, new in ((past_k, k), (past_v, v))]
    return _History(keys, values, present)


def _biases(
    q: Tensor,
    history: _History,
    new_keys: Size,
    mask: Tensor | None,
    bias: Tensor | None,
    unidirectional: int,
    penalty: float,
) -> list[Tensor]:
    """What is added to the scores."""
    shape = (*q.shape[:3], history.keys.shape[2])
    mask_bias = hiding(_visible(mask, shape), q.dtype, penalty) if mask else None
    if unidirectional:
        is_visible = at_most_ahead(shape, first_query_at(shape, new_keys), 0)
        if new_keys != shape[2]:  # The last query sees every key, even if there are more new keys than queries.
            is_visible = ew.bit_or(is_visible, ew.equal(positions(shape, 2), scalar(shape[2] - 1)))
        mask_bias = ew.where(is_visible, mask_bias or constant(0, q.dtype), -LARGEST[float32])
    biases = [stretchable(bias, "attention_bias", *shape)] if bias else []
    return [*biases, mask_bias] if mask_bias else biases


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
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
) -> list[Tensor]:
    if past_present_share_buffer and past and not past_sequence_length:
        raise ModelError("past_present_share_buffer needs the input past_sequence_length")
    past_length = past_sequence_length if past_present_share_buffer else None
    columns = shaped(weights, "the weights", ranked(x, "the input", 3)[2], None).shape[1]
    widths: Shape = tuple(qkv_hidden_sizes) or (columns // 3,) * 3
    if len(widths) != 3:
        raise ModelError(f"qkv_hidden_sizes is {widths}, but must have three entries")
    wide, weights, bias = widened(x, shaped(weights, "the weights", None, sum(widths)), bias)
    biases = views.split(shaped(bias, "the bias", sum(widths)), 0, widths) if bias else [None] * 3
    projected = [plus(matmul(wide, part), own) for part, own in zip(views.split(weights, 1, widths), biases)]
    q, k, v = (split_heads(each, what, num_heads) for each, what in zip(projected, _NAMES))
    if do_rotary:
        first = shaped(past, "past", 2, None, None, None, None).shape[3] if past else 0
        if past_length:
            first = only_element(past_length)
        q, k = (rotate_from(each, first, rotary_embedding_dim or q.shape[3], _ROTARY_BASE) for each in (q, k))
    results = _self_attention(
        (q, k, v), past, past_length, mask, attention_bias, unidirectional, scale, mask_filter_value, outputs
    )
    return [ew.cast(each, x.dtype) for each in results]


@converts_extension("com.microsoft.QAttention")
def quantised_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
) -> list[Tensor]:
    """Only the product that gives the queries, keys and values is in integers."""
    one_of(do_rotary, "do_rotary", 0)
    one_of(past_present_share_buffer, "past_present_share_buffer", 0)
    width = shaped(weights, "the weights", ranked(x, "the input", 3)[2], None).shape[1] // 3
    x_scale, w_scale, wide_bias = widened(x_scale, w_scale, bias)
    projected = quantised_layer(quantised(x, x_scale, x_zero), quantised(weights, w_scale, w_zero), wide_bias)
    new = [split_heads(each, what, num_heads) for each, what in zip(views.split(projected, 2, [width] * 3), _NAMES)]
    results = _self_attention(new, past, None, mask, None, unidirectional, scale, mask_filter_value, outputs)
    return [ew.cast(each, bias.dtype) for each in results]


def _self_attention(
    new: Sequence[Tensor],
    past: Tensor | None,
    past_length: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    unidirectional: int,
    scale: float,
    penalty: float,
    outputs: int,
) -> list[Tensor]:
    """The result and perhaps the present state, from the `new` queries, keys and values by head."""
    q, k, v = new
    before = [past and views.pick(shaped(past, "past", 2, None, None, None, None), 0, half) for half in (0, 1)]
    if mask and mask.ndim == 2:  # to these operators a single column is a placeholder, and hides nothing
        mask = ew.where(ew.equal(scalar(mask.shape[1]), 1), 1, mask)
    history = _history(k, v, before, past_length)
    added = _biases(q, history, k.shape[2], mask, bias, unidirectional, penalty)
    results = [join_heads(attend(q, history.keys, history.values, Scoring(scale or None, biases=added)))]
    if outputs > 1:
        results.append(views.concat([views.unsqueeze(each, [0]) for each in history.present], 0))
    return results


def _unpacked(packed: Tensor, what: str, heads: int, count: int) -> list[Tensor]:
    """From `[batch, length, heads, count, depth]` to `count` of `[batch, length, heads * depth]`."""
    packed = shaped(packed, what, None, None, heads, count, None)
    batch, length, _, _, depth = packed.shape
    return [views.with_shape(views.pick(packed, 3, part), (batch, length, heads * depth)) for part in range(count)]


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
    refuse_inputs(cache_indirection=cache_indirection)
    if not key:
        if value:
            raise ModelError("a value needs a key")
        query, key, value = _unpacked(query, "the packed query, key and value", num_heads, 3)
    elif not value:
        key, value = _unpacked(key, "the packed key and value", num_heads, 2)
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
    history = _history(k, v, (past_key, past_value), past_sequence_length if past_key else None)
    added = _biases(q, history, k.shape[2], mask, attention_bias, unidirectional, mask_filter_value)
    scoring = Scoring(scale or None, biases=added)
    results = [join_heads(attend(q, history.keys, history.values, scoring)), *history.present]
    if outputs > 3:
        results.append(score_stages(q, history.keys, scoring).biased)
    return [ew.cast(each, query.dtype) for each in results]


@converts_extension("com.microsoft.RelativePositionBias")
def relative_position_bias(
    table: Tensor, query_length: Tensor, key_length: Tensor, *, max_distance: int, is_bidirectional: int = 0
) -> Tensor:
    """The table's shape is `[buckets, heads]`, but its elements lie head by head."""
    buckets, heads = ranked(table, "bias_table", 2)
    queries = checked_count(only_element(query_length), "query_length")
    keys = checked_count(only_element(key_length), "key_length")
    by_head = views.with_shape(table, (heads, buckets))
    return views.unsqueeze(bias_by_distance(by_head, queries, keys, max_distance, bool(is_bidirectional)), [0])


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
    """A single position is that of the first token. Without `num_heads`, the caches say how wide a head is.

    ONNX Runtime reads `scale` but never applies it, and `is_packed_batching` only lifts one of its checks.
    """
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
    if rotary_embedding_dim:  # Tables may have more columns than there are pairs to turn.
        cos, sin = (crop(shaped(t, "a cache", None, None), {1: (0, rotary_embedding_dim // 2)}) for t in (cos, sin))
    y = rotary_embedding(heads, cos, sin, position_ids, bool(interleaved), num_heads, rotary_embedding_dim)
    return y if heads is x else views.with_shape(views.move_axis(y, 1, 2), x.shape)
