"""The converter for `GroupQueryAttention`, in which ONNX Runtime GenAI writes decoders. It means what its CPU does."""

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts_extension, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.attention import Scoring, heads_of, join_heads, split_heads
from dynvm.ops.builder import Tensor, constant, only_element, require, scalar
from dynvm.ops.cached_attention import Step, attend_to_cache, step_of, token_positions, written
from dynvm.ops.creation import positions
from dynvm.ops.normalisation import rms_normalise
from dynvm.ops.operands import checked_count, positive, ranked, refuse_inputs, shaped, stretchable
from dynvm.ops.padding import crop
from dynvm.ops.primitive import common_dtype
from dynvm.ops.rotary import rotary_embedding


def _by_head(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, key_heads: int) -> list[Tensor]:
    """Without a key and a value, the query holds the heads of all three, one after another."""
    if key and value:
        q = split_heads(query, "the query", heads)
        batch, _, _, depth = q.shape
        key = shaped(key, "the key", batch, None, key_heads * depth)
        value = shaped(value, "the value", *key.shape)
        return [q, split_heads(key, "the key", key_heads), split_heads(value, "the value", key_heads)]
    if key or value:
        raise ModelError("the key and the value must be given together")
    packed = heads_of(query, "the packed query, key and value", heads + 2 * key_heads)
    return [views.move_axis(part, 2, 1) for part in views.split(packed, 2, [heads, key_heads, key_heads])]


def _normalised(heads: Tensor, weight: Tensor, what: str, epsilon: float) -> Tensor:
    return ew.multiply(rms_normalise(heads, [3], epsilon), shaped(weight, what, heads.shape[3]))


def _counts(x: Tensor, what: str, batch: Size) -> Tensor:
    common_dtype(what, x, kinds="int")
    require(sizes.equal(x.size, batch), f"{what} has shape ", x.shape, ", but there are ", batch, " sequences")
    return ew.cast(views.with_shape(x, (batch,)), int64)


def _step(q: Tensor, seqlens_k: Tensor, query_seqlens: Tensor | None, is_prompt: Size, room: Size) -> Step:
    """A first prompt starts at 0 and may be padded on the right. Later tokens end their sequences."""
    batch, _, count, _ = q.shape
    lengths = ew.add(_counts(seqlens_k, "seqlens_k", batch), 1)
    if query_seqlens:
        return step_of(count, ew.subtract(lengths, _counts(query_seqlens, "query_seqlens", batch)), lengths, room)
    return step_of(count, ew.multiply(ew.subtract(lengths, scalar(count)), scalar(1 - is_prompt)), lengths, room)


def _given_positions(position_ids: Tensor, batch: Size, count: Size, is_prompt: Size) -> Tensor:
    """In a first prompt every sequence counts on from the very first of `position_ids`."""
    given = crop(shaped(position_ids, "position_ids", batch, None), {1: (0, count)})
    first = views.window(given, {0: (0, 0, batch), 1: (0, 0, count)})
    return ew.where(ew.equal(scalar(is_prompt), 1), ew.add(first, positions((1, count), 1, given.dtype)), given)


@converts_extension("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> list[Tensor]:
    """The present state is as long as the past or as `total_sequence_length`, whichever is more."""
    refuse_inputs(k_scale=k_scale, v_scale=v_scale)
    one_of(qk_output, "qk_output", 0)
    one_of(sliding_window_cache, "sliding_window_cache", 0)
    one_of(k_quant_type, "k_quant_type", "NONE")
    one_of(v_quant_type, "v_quant_type", "NONE")
    if not seqlens_k or not total_sequence_length:
        raise ModelError("seqlens_k and total_sequence_length must be given")
    if bool(past_key) != bool(past_value):
        raise ModelError("past_key and past_value must be given together")
    if bool(q_norm_weight) != bool(k_norm_weight):
        raise ModelError("q_norm_weight and k_norm_weight must be given together")
    window = None if local_window_size < 0 else positive(local_window_size, "local_window_size")
    if window and not causal:
        raise ModelError("local_window_size needs causal attention")
    dtype = common_dtype("attention", *(x for x in (query, key, value) if x), kinds=ew.FLOATS)

    q, k, v = _by_head(query, key, value, positive(num_heads, "num_heads"), positive(kv_num_heads, "kv_num_heads"))
    batch, _, count, _ = q.shape
    new_keys = k.shape[2]
    # A layer that shares another's cache brings no keys of its own.
    fits = sizes.maximum(sizes.equal(new_keys, count), sizes.equal(new_keys, 0))
    require(fits, "there are ", count, " queries, but ", new_keys, " new keys")
    total = checked_count(only_element(total_sequence_length), "total_sequence_length")
    room = sizes.maximum(total, ranked(past_key, "past_key", 4)[2]) if past_key else total
    is_prompt = 0 if query_seqlens else sizes.equal(count, total)
    step = _step(q, seqlens_k, query_seqlens, is_prompt, room)

    if q_norm_weight and k_norm_weight:
        q = _normalised(q, q_norm_weight, "q_norm_weight", q_norm_epsilon or qk_norm_epsilon)
        k = _normalised(k, k_norm_weight, "k_norm_weight", k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if not cos or not sin:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        places = _given_positions(position_ids, batch, count, is_prompt) if position_ids else None
        places = places or token_positions(step)
        turned = 2 * ranked(cos, "cos_cache", 2)[1]
        q = rotary_embedding(q, cos, sin, places, bool(rotary_interleaved), 0, turned)
        k = rotary_embedding(k, cos, sin, views.narrow(places, 1, 0, k.shape[2]), bool(rotary_interleaved), 0, turned)
    keys = written(past_key, k, step, room, "past_key")
    values = written(past_value, v, step, room, "past_value")

    biases = []
    if attention_bias:
        bias = crop(shaped(attention_bias, "attention_bias", None, None, count, None), {3: (0, step.longest)})
        biases.append(stretchable(bias, "attention_bias", batch, num_heads, count, step.longest))
    sinks = constant([[[[0]]]], dtype.wide) if smooth_softmax == 1 else None
    if head_sink:
        sinks = views.unsqueeze(ew.cast(shaped(head_sink, "head_sink", num_heads), dtype.wide), [0, 2, 3])
    scoring = Scoring(scale or None, max(softcap, 0), biases, sinks)
    y = attend_to_cache(ew.cast(q, dtype.wide), keys, values, step, scoring, bool(causal), window)
    return [ew.cast(join_heads(y), dtype), keys, values]
