"""Converters for smaller operators that ONNX defines by a function of others.

ONNX's own bodies check neither shapes nor attributes, and several fail on empty or unknown sizes, so none is used.
"""

import math
from collections.abc import Sequence
from typing import Any

from dynvm.errors import ModelError
from dynvm.frontend.onnx.math import gelu
from dynvm.frontend.onnx.operands import bounded, pick, plus, ranked, shaped, widened
from dynvm.frontend.onnx.registry import converts, dtype_for
from dynvm.frontend.onnx.shape_arguments import exactly
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, views
from dynvm.ops.builder import Tensor, apply, constant, current, only_element, require, scalar
from dynvm.ops.compaction import argwhere
from dynvm.ops.creation import full, positions
from dynvm.ops.looping import FOREVER, Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.padding import pad
from dynvm.ops.primitive import axes_of, axis_of


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha == 0:
        raise ModelError("alpha cannot be 0")
    (wide,) = widened(x)
    below = ew.multiply(ew.MATH["expm1"](ew.divide(wide, alpha)), alpha)
    return ew.cast(ew.where(ew.less(wide, 0), below, wide), x.dtype)


@converts("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """Integers are compared as floats, and keep all their digits if the bias is whole."""
    real = x if x.dtype.is_float else ew.cast(x, float64)
    moved = x if 0 <= bias < 128 and bias == int(bias) else real
    above = ew.where(ew.less(lambd, real), ew.subtract(moved, bias), 0)
    return ew.cast(ew.where(ew.less(real, -lambd), ew.add(moved, bias), above), x.dtype)


@converts("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    (wide,) = widened(x)
    return ew.cast(ew.multiply(wide, ew.sigmoid(ew.multiply(wide, alpha))), x.dtype)


@converts("SwiGLU")
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    gate, value = widened(a, shaped(b, "B", *a.shape))
    return ew.cast(ew.multiply(swish(gate, alpha=alpha), value), a.dtype)


@converts("GeGLU")
def geglu(a: Tensor, b: Tensor, *, approximate: str = "none") -> Tensor:
    gate, value = widened(a, shaped(b, "B", *a.shape))
    return ew.cast(ew.multiply(gelu(gate, approximate=approximate), value), a.dtype)


@converts("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    (wide,), axes = widened(x), axes or range(x.ndim)
    centred = ew.subtract(wide, reductions.mean(wide, axes))
    deviation = ew.sqrt(reductions.mean(ew.multiply(centred, centred), axes))
    return ew.cast(ew.divide(centred, ew.add(deviation, epsilon)), x.dtype)


def _cosine_window(size: Tensor, weights: Sequence[float], periodic: int = 1, output_datatype: int = 1) -> Tensor:
    count = only_element(size)
    require(sizes.less_equal(0, count), "a window cannot have the size ", count)
    period = ew.cast(scalar(count if periodic else count - 1), float64)
    angles = ew.divide(ew.multiply(ew.cast(positions((count,), 0), float64), math.tau), period)
    total = constant(weights[0], float64)
    for multiple, weight in enumerate(weights[1:], 1):
        total = ew.add(total, ew.multiply(ew.MATH["cos"](ew.multiply(angles, multiple)), weight))
    dtype = dtype_for(output_datatype)
    return ew.cast(total if dtype.is_float else ew.cast(total, float32), dtype)  # or a peak of 1 - 1e-16 becomes 0


_window = {"also": ["periodic", "output_datatype"]}
converts("HannWindow", **_window)(lambda size, **settings: _cosine_window(size, (0.5, -0.5), **settings))
converts("BlackmanWindow", **_window)(lambda size, **settings: _cosine_window(size, (0.42, -0.5, 0.08), **settings))


@converts("HammingWindow", **_window)
def hamming_window(size: Tensor, *, opset: int, alpha: float = 0.54, beta: float = 0.46, **settings: int) -> Tensor:
    return _cosine_window(size, (alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46), **settings)


@converts("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    spans: dict[int, Any] = {}
    before, after = list[Size]([0] * x.ndim), list[Size]([0] * x.ndim)
    for axis, wanted in zip(chosen, exactly(shape, "shape", len(chosen))):
        require(sizes.less_equal(0, wanted), "cannot crop to the size ", wanted)
        kept = sizes.minimum(x.shape[axis], wanted)
        spans[axis] = (x.shape[axis] - kept) // 2, 1, kept
        before[axis] = (wanted - kept) // 2
        after[axis] = wanted - kept - before[axis]
    return pad(views.window(x, spans), before, after)


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    rank = 3 if current().decide(sizes.equal(size.size, 5)) else 2
    batch, _, *image = exactly(size, "sizes", rank + 2)
    require(sizes.less_equal(0, sizes.minimum(*image)), "the image cannot have the size ", tuple(image))
    (matrix,) = widened(shaped(theta, "theta", batch, rank, rank + 1))
    *factors, grid = (views.unsqueeze(pick(matrix, 2, n), range(1, rank + 1)) for n in range(rank + 1))
    for axis, (extent, factor) in enumerate(zip(image, reversed(factors))):
        doubled = ew.multiply(positions((*image, 1), axis), 2)
        span = sizes.maximum(extent - 1, 1) if align_corners else extent
        offsets = ew.cast(ew.subtract(doubled, scalar(extent - 1)), matrix.dtype)
        grid = ew.add(grid, ew.multiply(ew.divide(offsets, ew.cast(scalar(span), matrix.dtype)), factor))
    return ew.cast(grid, theta.dtype)


@converts("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    """Each round doubles how far back the sums reach, so rounding errors grow only with the logarithm of the length."""
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis]

    def doubling(_: Size, state: list[Tensor]) -> Step:
        sums, reach = state[0], sizes.minimum(sizes.maximum(only_element(state[1]), 0), length)
        before, nothing = [reach * (other == axis) for other in range(x.ndim)], constant(-math.inf, sums.dtype)
        earlier = pad(views.narrow(sums, axis, 0, length - reach), before, [0] * x.ndim, value=nothing)
        high, low = ew.maximum(sums, earlier), ew.minimum(sums, earlier)
        gap = ew.where(ew.equal(high, low), 0, ew.subtract(low, high))  # equal infinities would give NaN
        return Step([ew.add(high, ew.softplus(gap)), scalar(2 * reach)], [], sizes.less(2 * reach, length))

    return ew.cast(loop(FOREVER, [*widened(x), scalar(1)], doubling).state[0], x.dtype)


@converts("GroupedMatMul")
def grouped_matmul(x: Tensor, weights: Tensor, chosen: Tensor, bias: Any = None, *, transB: int = 0) -> Tensor:
    """One product for each group, of the rows that chose it."""
    wide, weights, bias = widened(x, weights, bias)
    (tokens, depth), groups = ranked(x, "the input", 2), ranked(weights, "the weights", 3)[0]
    shaped(weights, "the weights", groups, *((None, depth) if transB else (depth, None)))
    width, picks = weights.shape[1 if transB else 2], shaped(chosen, "group_indices", tokens, None).shape[1]
    bias = bias and shaped(bias, "the bias", groups, width)
    flat = views.with_shape(bounded(chosen, "group_indices", groups - 1), (tokens * picks,))

    def one_group(group: Size, state: list[Tensor]) -> Step:
        places = argwhere(ew.equal(flat, scalar(group)))
        rows = indexing.take(wide, ew.divide(views.squeeze(places, [1]), scalar(sizes.maximum(picks, 1))), 0)
        product = matmul(rows, views.move_axis(pick(weights, 0, group), 0, bool(transB)))
        return Step([apply(indexing.ScatterND(1), *state, places, plus(product, bias and pick(bias, 0, group)))], [])

    (y,) = loop(groups, [full((tokens * picks, width), 0, wide.dtype)], one_group).state
    return ew.cast(views.with_shape(y, (tokens, picks, width)), x.dtype)
