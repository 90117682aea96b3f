"""Converters for attention and its parts: rotary embedding and the update of a cache."""

import math
from collections.abc import Sequence
from typing import Any

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, float64, int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, views
from dynvm.ops.attention import after_past, join_heads, scaled, split_heads
from dynvm.ops.builder import Tensor, apply, constant, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import LARGEST, bounded, ranked, shaped, stretchable, widened
from dynvm.ops.padding import pad
from dynvm.ops.primitive import axis_of, common_dtype


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, biases: Sequence[Tensor], softcap: float = 0
) -> tuple[Tensor, list[Tensor]]:
    """The result by head, and the scores: scaled, capped, biased, and as weights. Each bias has rank 4.

    This is the form that `dynvm.tuning` turns into one kernel. Queries that share keys get an axis of their own, so
    that the keys are not copied.
    """
    (batch, heads, rows, depth), shared = q.shape, k.shape[1]
    k = shaped(k, "the key, by head,", batch, shared, None, depth)
    group = 1 if heads == shared else heads // sizes.maximum(shared, 1)
    require(sizes.equal(group * shared, heads), "the queries' ", heads, " heads cannot share the keys' ", shared)

    def grouped(x: Tensor, *parts: Size) -> Tensor:
        return x if group == 1 else views.with_shape(x, (x.shape[0], *parts, *x.shape[2:]))

    product = matmul(grouped(q, shared, group), views.move_axis(grouped(k, shared, 1), -1, -2))
    raw = scaled(product, scale, depth)
    capped = biased = ew.multiply(ew.tanh(ew.divide(raw, softcap)), softcap) if softcap else raw
    for bias in biases:
        parts = (sizes.select(sizes.equal(bias.shape[1], 1), 1, n) for n in (shared, group))
        bias = grouped(ew.cast(bias, raw.dtype), *parts)
        biased = ew.add(biased, views.expand(bias, raw.shape))
    weights = reductions.softmax(biased, -1)
    y, *scores = (
        views.with_shape(x, (batch, heads, rows, x.shape[-1]))
        for x in (matmul(weights, grouped(v, shared, 1)), raw, capped, biased, weights)
    )
    return y, scores


def _hiding(visible: Tensor, dtype: DType) -> Tensor:
    return ew.where(visible, constant(0, dtype), -math.inf)


def _mask_bias(mask: Tensor, shape: Sequence[Size], dtype: DType, opset: int) -> Tensor:
    """From opset 24, a mask that is too short hides the remaining keys."""
    bias = _hiding(mask, dtype) if mask.dtype is bool_ else ew.cast(mask, dtype)
    if opset >= 24 and mask.ndim:
        require(sizes.less_equal(mask.shape[-1], shape[-1]), "attn_mask ", mask.shape, " exceeds ", shape[-1], " keys")
        none = [0] * mask.ndim
        bias = pad(bias, none, [*none[1:], shape[-1] - mask.shape[-1]], value=constant(-math.inf, dtype))
    return stretchable(bias, "attn_mask", *shape)


@converts("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    opset: int,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    """`softmax_precision` is the least precision that the scores have."""
    one_of(qk_matmul_output_mode, "qk_matmul_output_mode", 0, 1, 2, 3)
    if min(left_window_size, right_window_size) < -1 or softcap < 0:
        raise ModelError("a window size is below -1, or softcap is negative")
    if lengths and past_k:
        raise ModelError("nonpad_kv_seqlen cannot be given with past_key")
    dtype, packed = common_dtype("attention", q, k, kinds=ew.FLOATS), len(ranked(q, "Q", 3, 4)) == 3
    q, k, v = (
        split_heads(x, what, heads) if packed else shaped(x, what, None, heads or None, None, None)
        for x, what, heads in ((q, "Q", q_num_heads), (k, "K", kv_num_heads), (v, "V", kv_num_heads))
    )
    present = after_past(k, v, past_k, past_v)
    shape = (*q.shape[:3], present[0].shape[2])
    wide = float64 if one_of(softmax_precision, "softmax_precision", 1, 10, 11, 16) == 11 else widened(q)[0].dtype

    key, offset = positions(shape, 3), scalar(shape[3] - k.shape[2])
    biases = [_mask_bias(mask, shape, wide, opset)] if mask else []
    if lengths:
        lengths = views.unsqueeze(ew.cast(shaped(lengths, "nonpad_kv_seqlen", shape[0]), int64), [1, 2, 3])
        biases.append(_hiding(ew.less(key, lengths), wide))
        offset = ew.subtract(lengths, scalar(shape[2]))
    ahead = ew.subtract(key, ew.add(positions(shape, 2), offset))
    if is_causal or right_window_size >= 0:
        biases.append(_hiding(ew.less_equal(ahead, 0 if is_causal else right_window_size), wide))
    if left_window_size >= 0:
        biases.append(_hiding(ew.less_equal(-left_window_size, ahead), wide))
    while len(biases) > 1:
        biases.append(ew.add(biases.pop(), biases.pop()))

    q, k, v = (ew.cast(x, wide) for x in (q, *present))
    y, scores = attend(q, k, v, scale, biases, softcap)
    if mask or lengths or left_window_size >= 0:  # only these can hide every key, and then the result is 0
        # As in ONNX Runtime, the lowest finite number hides a key too: exporters write it for minus infinity.
        blind = ew.less_equal(reductions.reduce("max", biases[0], [3]), -LARGEST.get(dtype, math.inf))
        y, scores[3] = ew.where(blind, 0, y), ew.where(blind, 0, scores[3])
    return [ew.cast(join_heads(y) if packed else y, dtype), *present, ew.cast(scores[qk_matmul_output_mode], dtype)]


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    wide, cos, sin = widened(x, cos, sin)
    packed = len(ranked(x, "X", 3, 4)) == 3
    rows = views.move_axis(split_heads(wide, "X", num_heads), 1, 2) if packed else wide
    batch, length, depth = x.shape[0], x.shape[-2], rows.shape[3]
    turned = rotary_embedding_dim or depth
    fits = sizes.minimum(sizes.equal(turned % 2, 0), sizes.less_equal(0, turned), sizes.less_equal(turned, depth))
    require(fits, "cannot rotate ", turned, " of a head's ", depth, " elements in pairs")
    half, pair = turned // 2, 4 if interleaved else 3

    def factors(cache: Tensor, what: str) -> Tensor:
        if position_ids:
            places = stretchable(position_ids, "position_ids", batch, length)
            cache = indexing.take(shaped(cache, what, None, half), places, 0)
        cache = stretchable(shaped(cache, what, None, None, half), what, batch, length, half)
        return views.unsqueeze(cache, [2 if packed else 1, pair])

    cos, sin = factors(cos, "cos_cache"), factors(sin, "sin_cache")
    pairs = views.with_shape(
        views.narrow(rows, 3, 0, turned), (*rows.shape[:3], *((half, 2) if interleaved else (2, half)))
    )
    a, b = views.split(pairs, pair, [1, 1])
    parts = ew.subtract(ew.multiply(cos, a), ew.multiply(sin, b)), ew.add(ew.multiply(sin, a), ew.multiply(cos, b))
    y = views.with_shape(views.concat(parts, pair), (*rows.shape[:3], turned))
    if turned != depth:
        y = views.concat([y, views.narrow(rows, 3, turned, depth - turned)], 3)
    return ew.cast(views.with_shape(y, x.shape), x.dtype)


@converts("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Any = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    if not (axis := axis_of(axis, cache.ndim)):
        raise ModelError("axis cannot be the batch axis")
    (batch, *between), room, after = cache.shape[:axis], cache.shape[axis], cache.shape[axis + 1 :]
    update = shaped(update, "update", batch, *between, None, *after)
    length, width = update.shape[axis], sizes.product(after)
    require(sizes.less_equal(length, room), "the update ", update.shape, " is longer than the cache ", cache.shape)
    circular = one_of(mode, "mode", "linear", "circular") == "circular"
    grid = (batch, sizes.product(between), length, 1)
    places = positions(grid, 2)
    if starts:
        starts = shaped(starts, "write_indices", batch)
        starts = ew.cast(starts, int64) if circular else bounded(starts, "write_indices", room - length)
        places = ew.add(views.unsqueeze(starts, [1, 2, 3]), places)
        places = ew.modulo(places, scalar(sizes.maximum(room, 1))) if circular else places
    lines = views.with_shape(positions((batch * grid[1],), 0), (*grid[:2], 1, 1))
    places = ew.add(ew.multiply(lines, scalar(room)), places)
    rows, new = views.with_shape(cache, (batch * grid[1] * room, width)), views.with_shape(update, (*grid[:3], width))
    return views.with_shape(apply(indexing.ScatterND(1), rows, places, new), cache.shape)
