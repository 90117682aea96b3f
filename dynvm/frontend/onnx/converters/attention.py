"""Converters for attention and its parts: rotary embedding and the update of a cache."""

import functools
import math

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, float64
from dynvm.ir.sizes import Shape
from dynvm.ops import elementwise as ew
from dynvm.ops import rotary
from dynvm.ops.attention import (
    Scoring,
    after_past,
    at_most_ahead,
    at_most_behind,
    attend,
    first_query_at,
    hiding,
    join_heads,
    left_by,
    score_stages,
    split_heads,
    within_lengths,
)
from dynvm.ops.builder import Tensor, constant, require
from dynvm.ops.caches import write_to_cache
from dynvm.ops.operands import ranked, shaped, stretchable
from dynvm.ops.padding import pad
from dynvm.ops.primitive import axis_of, common_dtype


def _mask_bias(mask: Tensor, shape: Shape, dtype: DType, opset: int) -> Tensor:
    """From opset 24, a mask that is too short hides the remaining keys."""
    bias = hiding(mask, dtype) if mask.dtype is bool_ else ew.cast(mask, dtype)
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
    outputs: int,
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
    dtype = common_dtype("attention", q, k, kinds=ew.FLOATS)
    wide = float64 if one_of(softmax_precision, "softmax_precision", 1, 10, 11, 16) == float64.code else dtype.wide
    is_packed = len(ranked(q, "Q", 3, 4)) == 3

    def by_head(x: Tensor, what: str, heads: int) -> Tensor:
        return split_heads(x, what, heads) if is_packed else shaped(x, what, None, heads or None, None, None)

    q = by_head(q, "Q", q_num_heads)
    k = by_head(k, "K", kv_num_heads)
    keys, values = after_past(k, by_head(v, "V", kv_num_heads), past_k, past_v)
    shape = (*q.shape[:3], keys.shape[2])

    biases = [_mask_bias(mask, shape, wide, opset)] if mask else []
    if lengths:
        lengths = shaped(lengths, "nonpad_kv_seqlen", shape[0])
        biases.append(hiding(within_lengths(shape, lengths), wide))
    first_query = first_query_at(shape, k.shape[2], lengths)
    if is_causal or right_window_size >= 0:
        biases.append(hiding(at_most_ahead(shape, first_query, 0 if is_causal else right_window_size), wide))
    if left_window_size >= 0:
        biases.append(hiding(at_most_behind(shape, first_query, left_window_size), wide))
    bias = functools.reduce(ew.add, biases) if biases else None
    may_hide_all = mask or lengths or left_window_size >= 0
    visible = left_by(bias, dtype) if bias and may_hide_all else None

    scoring = Scoring(scale, softcap, [bias] if bias else [])
    wide_q, wide_keys, wide_values = (ew.cast(x, wide) for x in (q, keys, values))
    y = attend(wide_q, wide_keys, wide_values, scoring, visible)
    results = [ew.cast(join_heads(y) if is_packed else y, dtype), keys, values]
    if outputs > 3:
        results.append(ew.cast(score_stages(wide_q, wide_keys, scoring, visible)[qk_matmul_output_mode], dtype))
    return results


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
    return rotary.rotary_embedding(x, cos, sin, position_ids, bool(interleaved), num_heads, rotary_embedding_dim)


@converts("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    if not (axis := axis_of(axis, cache.ndim)):
        raise ModelError("axis cannot be the batch axis")
    is_circular = one_of(mode, "mode", "linear", "circular") == "circular"
    return write_to_cache(cache, update, starts, axis, is_circular)
