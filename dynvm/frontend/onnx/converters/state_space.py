"""Converters for the layers that carry a state of fixed size in place of a cache of keys."""

import functools
from typing import Any

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, views
from dynvm.ops.attention import scaled, split_heads
from dynvm.ops.builder import Tensor, require
from dynvm.ops.creation import full, positions
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import positive, ranked, shaped, stretchable, widened
from dynvm.ops.reductions import reduce

_MOST_UNROLLED = 16  # taps


@converts("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor, weight: Tensor, bias: Any = None, past: Any = None, *, activation: str = "none", dilation: int = 1
) -> list[Tensor]:
    """A sum of shifted inputs, which unlike a convolution needs no fixed number of channels."""
    batch, channels, length = ranked(x, "the input", 3)
    taps = shaped(weight, "the weight", channels, 1, None).shape[2]
    require(sizes.less(0, taps), "the weight ", weight.shape, " has no taps")
    history = (batch, channels, (taps - 1) * positive(dilation, "dilation"))
    joined = views.concat([shaped(past, "past_state", *history) if past else full(history, 0, x.dtype), x], 2)
    series, weight, bias = widened(joined, weight, bias)
    if isinstance(taps, int) and taps <= _MOST_UNROLLED:
        shifted = (views.narrow(series, 2, tap * dilation, length) for tap in range(taps))
        y = functools.reduce(ew.add, map(ew.multiply, shifted, (views.pick(weight, 2, tap) for tap in range(taps))))
    else:
        places = ew.add(positions((length, taps), 0), ew.multiply(positions((length, taps), 1), dilation))
        y = reduce("add", ew.multiply(indexing.take(series, places, 2), weight), [3], keep=False)
    if bias:
        y = ew.add(y, views.unsqueeze(shaped(bias, "the bias", channels), [1]))
    if one_of(activation, "activation", "none", "silu", "swish") != "none":
        y = ew.multiply(y, ew.sigmoid(y))
    return [ew.cast(y, x.dtype), views.narrow(joined, 2, length, history[2])]


def _repeated(x: Tensor, times: int) -> Tensor:
    """Each head of `x`, `times` over."""
    batch, heads, *rest = x.shape
    copies = views.expand(views.unsqueeze(x, [2]), (batch, heads, times, *rest))
    return views.with_shape(copies, (batch, heads * times, *rest))


@converts("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Any = None,
    decay: Any = None,
    beta: Any = None,
    *,
    outputs: int,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    scale: float = 0,
    update_rule: str = "gated_delta",
    chunk_size: int = 64,
) -> list[Tensor]:
    """Token by token. `chunk_size` is only a hint."""
    one_of(update_rule, "update_rule", "linear", "gated", "delta", "gated_delta")
    for given, what, word in (decay, "decay", "gated"), (beta, "beta", "delta"):
        if bool(given) != (word in update_rule):
            raise ModelError(f"the update rule {update_rule} {'takes no' if given else 'needs'} {what}")
    heads = v_num_heads or kv_num_heads
    q, k, v = (
        split_heads(ew.cast(x, float32), what, count)
        for x, what, count in ((query, "query", q_num_heads), (key, "key", kv_num_heads), (value, "value", heads))
    )
    if heads % kv_num_heads or q_num_heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise ModelError(f"{q_num_heads} query heads, {kv_num_heads} key heads and {heads} value heads do not fit")
    (batch, _, length, depth), width, group = q.shape, v.shape[3], q_num_heads // kv_num_heads
    k, v = (
        shaped(k, "the key, by head,", batch, None, length, depth),
        shaped(v, "the value, by head,", batch, None, length, None),
    )
    q, k = (_repeated(x, heads // kv_num_heads) for x in (q, k))
    shape = (batch, heads, depth, width)
    first = ew.cast(shaped(past, "past_state", *shape), float32) if past else full(shape, 0, float32)
    if decay:
        decay = split_heads(ew.exp(ew.cast(shaped(decay, "decay", batch, length, None), float32)), "decay", heads)
        decay = stretchable(decay, "decay, by head,", batch, heads, length, depth)
    if beta:
        beta = stretchable(ew.cast(shaped(beta, "beta", batch, length, None), float32), "beta", batch, length, heads)

    def step(time: Size, carried: list[Tensor]) -> Step:
        (state,), address, written = carried, views.narrow(k, 2, time, 1), views.narrow(v, 2, time, 1)
        if decay:
            state = ew.multiply(state, views.unsqueeze(views.pick(decay, 2, time), [3]))
        if beta:
            rate = views.unsqueeze(views.pick(beta, 1, time), [2, 3])
            written = ew.multiply(ew.subtract(written, matmul(address, state)), rate)
        state = ew.add(state, ew.multiply(views.move_axis(address, 2, 3), written))
        read = matmul(views.with_shape(views.pick(q, 2, time), (batch, heads, group, depth)), state)
        parts = [views.with_shape(read, (1, batch, heads * group * width)), views.unsqueeze(state, [0])]
        return Step([state], parts[: 1 + (outputs > 2)])

    last, parts, _ = loop(length, [first], step)
    y, *states = (views.move_axis(x, 0, 1) for x in parts)
    kept = (ew.cast(x, (past or query).dtype) for x in (*last, *states))
    return [ew.cast(scaled(y, scale or None, depth), query.dtype), *kept]
