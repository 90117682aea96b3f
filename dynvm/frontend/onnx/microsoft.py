"""Converters for the fused operators that ONNX Runtime's optimiser writes. They mean what they mean on its CPU."""

import math
from collections.abc import Sequence

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.onnx.attention import after_past, attend, join_heads, rotary_embedding, split_heads
from dynvm.frontend.onnx.composed import swish
from dynvm.frontend.onnx.math import rms_normalization
from dynvm.frontend.onnx.operands import bounded, pick, plus, positive, ranked, shaped, stretchable, widened
from dynvm.frontend.onnx.registry import converts_extension, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, float32, int32, int64, uint8
from dynvm.ir.sizes import Shape
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, views
from dynvm.ops.builder import Tensor, constant, require, scalar
from dynvm.ops.creation import full, positions
from dynvm.ops.matmul import matmul
from dynvm.ops.primitive import axis_of, common_dtype

_LOWEST_FLOAT = -(2 - 2**-23) * 2.0**127


def _refuse(**inputs: Tensor | None) -> None:
    for name, given in inputs.items():
        if given:
            raise UnsupportedError(f"the input {name} is not supported")


@converts_extension("com.microsoft.Gelu")
def gelu(x: Tensor) -> Tensor:
    return ew.cast(ew.gelu(*widened(x)), x.dtype)


@converts_extension("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return ew.cast(ew.gelu(plus(*widened(x, bias))), x.dtype)


@converts_extension("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ew.cast(ew.gelu(plus(*widened(x, bias)), approximate=True), x.dtype)


@converts_extension("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@converts_extension("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    if (transBatchA or transBatchB) and not a.ndim == b.ndim >= 3:
        raise ShapeError(f"to transpose batches, {list(a.shape)} and {list(b.shape)} need the same rank, at least 3")

    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = views.move_axis(x, 0, -2) if batch else x
        return views.move_axis(x, -1, -2) if matrix and x.ndim > 1 else x

    left, right = widened(a, b)
    product = matmul(arranged(left, transBatchA, transA), arranged(right, transBatchB, transB))
    return ew.cast(product if alpha == 1 else ew.multiply(product, alpha), a.dtype)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The fields of each row of bytes, the lowest bits first."""
    fields = ew.shift_right(views.unsqueeze(packed, [2]), constant(range(0, 8, bits), uint8))
    return views.with_shape(ew.bit_and(fields, 2**bits - 1), (packed.shape[0], packed.shape[1] * (8 // bits)))


@converts_extension("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` allows a rougher product, which is never used."""
    _refuse(g_idx=g_idx)
    one_of(weight_prepacked, "weight_prepacked", 0)
    one_of(bits, "bits", 2, 4, 8)
    if block_size < 16 or block_size.bit_count() != 1:
        raise ModelError(f"block_size is {block_size}, but must be a power of two from 16")
    common_dtype("the packed weights", b, constant(0, uint8))
    (x, scales, bias), blocks = widened(a, scales, bias), math.ceil(positive(K, "K") / block_size)

    def rows(given: Tensor, what: str, width: int) -> Tensor:
        require(
            sizes.equal(given.size, N * width), f"{what} has shape ", given.shape, f", but needs {N} rows of {width}"
        )
        return views.with_shape(given, (positive(N, "N"), width))

    def per_block(given: Tensor) -> Tensor:
        return views.unsqueeze(ew.cast(views.narrow(given, 1, 0, blocks), x.dtype), [2])

    if zeros and zeros.dtype is uint8:
        zeros = _unpacked(rows(zeros, "zero_points", math.ceil(blocks * bits / 8)), bits)
    elif zeros:
        zeros = rows(zeros, "zero_points", blocks)
    levels = views.with_shape(_unpacked(rows(b, "B", blocks * block_size * bits // 8), bits), (N, blocks, block_size))
    levels = ew.subtract(ew.cast(levels, x.dtype), per_block(zeros) if zeros else 2 ** (bits - 1))
    weights = views.with_shape(ew.multiply(levels, per_block(rows(scales, "scales", blocks))), (N, blocks * block_size))
    return ew.cast(plus(matmul(x, views.move_axis(views.narrow(weights, 1, 0, K), 0, 1)), bias), a.dtype)


def _normalised(total: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    normal, mean, inverse = reductions.standardise(total, [-1], epsilon)
    return plus(ew.multiply(normal, shaped(gamma, "gamma", total.shape[-1])), beta, "beta"), mean, inverse


def _inverse_root_mean_square(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return ew.divide(1, ew.sqrt(ew.add(reductions.mean(ew.multiply(x, x), axes), epsilon)))


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return plus(ew.add(x, views.expand(stretchable(skip, "skip", *ranked(x, "the input", 2, 3)), x.shape)), bias)


@converts_extension("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    wide, skip, gamma, beta, bias = widened(x, skip, gamma, beta, bias)
    y, mean, inverse = _normalised(total := _with_skip(wide, skip, bias), gamma, beta, epsilon)
    return list(map(ew.cast, (y, mean, inverse, total), (x.dtype, float32, float32, x.dtype)))


@converts_extension("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    wide, skip, gamma, bias = widened(x, skip, gamma, bias)
    inverse = _inverse_root_mean_square(total := _with_skip(wide, skip, bias), [-1], epsilon)
    y = ew.multiply(ew.multiply(total, inverse), shaped(gamma, "gamma", x.shape[-1]))
    return [ew.cast(y, x.dtype), full(inverse.shape, 0, float32), ew.cast(inverse, float32), ew.cast(total, x.dtype)]


@converts_extension("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    """ONNX Runtime puts this one in the standard domain."""
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=one_of(stash_type, "stash_type", 1))
    inverse = _inverse_root_mean_square(widened(x)[0], range(axis_of(axis, x.ndim), x.ndim), epsilon)
    return [y, ew.cast(inverse, float32)]


@converts_extension("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """`mask_index_type` only tells ONNX Runtime's shape inference whether there is a second output."""
    one_of(mask_index_type, "mask_index_type", 0, 1)
    shape, width = ranked(ids, "input_ids", 2), ranked(words, "word_embedding", 2)[1]
    if bool(segment_ids) != bool(segments):
        raise ModelError("segment_ids and segment_embedding must be given together")

    def embedded(table: Tensor, what: str, chosen: Tensor) -> Tensor:
        table = shaped(table, f"{what}_embedding", None, width)
        chosen = bounded(stretchable(chosen, f"the {what} index", *shape), f"the {what} index", table.shape[0] - 1)
        return widened(indexing.take(table, views.expand(chosen, shape), 0))[0]

    total = ew.add(embedded(words, "word", ids), embedded(places, "position", position_ids or positions(shape, 1)))
    if segments and segment_ids:
        total = ew.add(total, embedded(segments, "segment", segment_ids))
    gamma, beta = widened(gamma, beta)
    ones = ew.cast(ew.equal(shaped(mask, "mask", *shape), 1), int32) if mask else full(shape, 0, int32)
    y = ew.cast(_normalised(total, gamma, beta, epsilon)[0], words.dtype)
    return [y, reductions.reduce("add", ones, [1], keep=False), ew.cast(total, words.dtype)]


def _visible(mask: Tensor, shape: Shape) -> Tensor:
    """Which keys a mask leaves. A vector holds where each sequence ends, and then perhaps where each starts."""
    common_dtype("the mask", mask, kinds="int")
    batch, _, rows, keys = shape
    if mask.ndim == 4:
        raise UnsupportedError("a mask of rank 4 is not supported")
    if len(ranked(mask, "the mask", 1, 2, 3)) == 3:
        return ew.less(0, views.unsqueeze(shaped(mask, "the mask", batch, rows, keys), [1]))
    if mask.ndim == 2:  # one that has to be broadcast is a placeholder, and hides nothing
        whole = sizes.minimum(*map(sizes.equal, stretchable(mask, "the mask", batch, keys).shape, (batch, keys)))
        return ew.less_equal(scalar(whole), ew.maximum(views.unsqueeze(ew.cast(mask, int64), [1, 2]), 0))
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
    hiding = ew.where(_visible(mask, shape), constant(0, q.dtype), penalty) if mask else None
    if unidirectional:  # the last query sees every key, even if there are more new keys than queries
        row = positions(shape, 2)
        earlier = ew.less_equal(positions(shape, 3), ew.add(row, scalar(shape[3] - k.shape[2])))
        earlier = ew.bit_or(earlier, ew.equal(row, scalar(shape[2] - 1)))
        hiding = ew.where(earlier, hiding or constant(0, q.dtype), _LOWEST_FLOAT)
    biases = [x for x in (bias and stretchable(bias, "attention_bias", *shape), hiding) if x]
    y = join_heads(attend(q, keys, values, scale or None, biases)[0])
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
    _refuse(past_sequence_length=past_sequence_length)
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
    before = [past and pick(shaped(past, "past", 2, None, None, None, None), 0, half) for half in (0, 1)]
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
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if not key or not value:
        raise UnsupportedError("packed queries, keys and values are not supported")
    if outputs > 3:
        raise UnsupportedError("the output qk is not supported")
    *given, bias = widened(query, key, value, bias)
    names, cached = ("the query", "the key", "the value"), len(ranked(key, "the key", 3, 4)) == 4
    by_head = [shaped(x, what, None, num_heads, None, None) for x, what in zip(given[1:], names[1:]) if cached]
    given = given[:1] if cached else given
    widths = [ranked(x, what, 3)[2] for x, what in zip(given, names)] + [num_heads * x.shape[3] for x in by_head]
    biases = views.split(shaped(bias, "the bias", sum(widths)), 0, widths) if bias else [None] * 3
    new = [split_heads(plus(x, own), what, num_heads) for x, own, what in zip(given, biases, names)] + by_head
    past = past_key, past_value
    return _attended(new, past, mask, attention_bias, query.dtype, unidirectional, scale, mask_filter_value)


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
    settings = {"interleaved": interleaved, "num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    y = rotary_embedding(heads, cos, sin, position_ids, **settings)
    return y if heads is x else views.with_shape(views.move_axis(y, 1, 2), x.shape)
