"""The layers that carry a state of fixed size in place of a cache of keys."""

import functools
from typing import NamedTuple

from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, views
from dynvm.ops.activations import Activation
from dynvm.ops.builder import Tensor, require
from dynvm.ops.creation import full, positions
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import positive, ranked, shaped, widened
from dynvm.ops.reductions import reduce

# Up to so many taps are written out as shifted reads, which vectorize. Beyond that a gather keeps the kernel short.
# The limit is an estimate.
_MOST_UNROLLED_TAPS = 16


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    dilation: int = 1,
    activation: Activation | None = None,
) -> tuple[Tensor, Tensor]:
    """Convolve each channel of `x[batch, channels, length]` with its own row of `weight[channels, 1, taps]`.

    `past` is the input just before `x`, and is zeros if absent. The second result is the `past` for the next call.
    This is a sum of shifted inputs, which unlike a `Conv` needs no fixed number of channels.
    """
    batch, channels, length = ranked(x, "the input", 3)
    taps = shaped(weight, "the weight", channels, 1, None).shape[2]
    require(sizes.less(0, taps), "the weight ", weight.shape, " has no taps")
    reach = (taps - 1) * positive(dilation, "dilation")
    if past is None:
        past = full((batch, channels, reach), 0, x.dtype)
    joined = views.concat([shaped(past, "past_state", batch, channels, reach), x], 2)
    series, weight, bias = widened(joined, weight, bias)
    if isinstance(taps, int) and taps <= _MOST_UNROLLED_TAPS:
        terms = (
            ew.multiply(views.narrow(series, 2, tap * dilation, length), views.pick(weight, 2, tap))
            for tap in range(taps)
        )
        y = functools.reduce(ew.add, terms)
    else:
        places = ew.add(positions((length, taps), 0), ew.multiply(positions((length, taps), 1), dilation))
        y = reduce("add", ew.multiply(indexing.take(series, places, 2), weight), [3], keep=False)
    if bias is not None:
        y = ew.add(y, views.unsqueeze(shaped(bias, "the bias", channels), [1]))
    if activation is not None:
        y = activation(y)
    return ew.cast(y, x.dtype), views.narrow(joined, 2, length, reach)


class LinearAttention(NamedTuple):
    output: Tensor  # `[batch, length, query heads * width]`
    state: Tensor  # after the last token
    states: Tensor | None  # after every token, `[batch, length, heads, depth, width]`, if they were asked for


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    every_state: bool = False,
) -> LinearAttention:
    """Token by token, add the product of key and value to `state[batch, heads, depth, width]`, and query it.

    `k` is `[batch, heads, length, depth]` and `v` is `[batch, heads, length, width]`. `q` is like `k`, with one or
    more neighbouring heads for each of its. Before each token the state is multiplied by `decay`, which broadcasts to
    the shape of `k`. With `rate[batch, length, heads]` the delta rule applies: a token writes that share of the
    difference between its value and what the state already holds for its key. The output is not scaled.
    """
    batch, heads, length, depth = k.shape
    width = v.shape[3]
    group = q.shape[1] // heads

    def iteration(time: Size, carried: list[Tensor]) -> Step:
        (memory,) = carried
        key = views.narrow(k, 2, time, 1)
        written = views.narrow(v, 2, time, 1)
        if decay is not None:
            memory = ew.multiply(memory, views.unsqueeze(views.pick(decay, 2, time), [3]))
        if rate is not None:
            share = views.unsqueeze(views.pick(rate, 1, time), [2, 3])
            written = ew.multiply(ew.subtract(written, matmul(key, memory)), share)
        memory = ew.add(memory, ew.multiply(views.move_axis(key, 2, 3), written))
        read = matmul(views.with_shape(views.pick(q, 2, time), (batch, heads, group, depth)), memory)
        parts = [views.with_shape(read, (1, batch, heads * group * width))]
        if every_state:
            parts.append(views.unsqueeze(memory, [0]))
        return Step([memory], parts)

    finished = loop(length, [state], iteration)
    parts = [views.move_axis(part, 0, 1) for part in finished.parts]
    return LinearAttention(parts[0], finished.state[0], parts[1] if every_state else None)
