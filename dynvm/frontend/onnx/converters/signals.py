"""Converters for Fourier transforms, their windows, and mel filters."""

import math
from collections.abc import Sequence
from typing import Any

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, dtype_for, one_of
from dynvm.frontend.onnx.shape_arguments import around, checked_axes, with_entries
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import fourier, indexing, views
from dynvm.ops.builder import Tensor, constant, only_element, require, scalar
from dynvm.ops.conditions import between
from dynvm.ops.creation import positions
from dynvm.ops.padding import pad
from dynvm.ops.primitive import common_dtype


def _count(given: Tensor | Size, what: str, least: int = 0) -> Size:
    count = only_element(given) if isinstance(given, Tensor) else given
    require(between(least, count, sizes.MAX_DIM), f"{what} cannot be ", count)
    return sizes.minimum(sizes.maximum(count, least), sizes.MAX_DIM)


@converts("DFT")
def dft(x: Tensor, length: Any = None, axis: Any = None, *, opset: int, inverse: int = 0, onesided: int = 0) -> Tensor:
    dtype = common_dtype("a Fourier transform", x, kinds=ew.FLOATS)
    one_of(onesided, "onesided", 0, 1)
    if axis is None:
        axis = 1 if opset < 20 else -2
    (axis,) = checked_axes((only_element(axis) if isinstance(axis, Tensor) else axis,), x.ndim)
    require(sizes.less(axis, x.ndim - 1), "the last axis holds real and imaginary parts, and cannot be transformed")
    (outer, given, inner), parts = around(x.shape[:-1], axis), x.shape[-1]
    valid = between(1, parts, 2)
    require(valid, "the last axis must have size 1 or 2, for real or complex numbers, but the shape is ", x.shape)
    to_real = inverse and onesided
    if length is None:
        length = 2 * sizes.maximum(given - 1, 0) if to_real else given
    length = _count(length, "dft_length")
    whole = sizes.maximum(length, 1)
    signal = views.transpose(views.with_shape(ew.cast(x, float64), (outer, given, inner, parts)), (3, 1, 0, 2))
    signal = views.with_shape(pad(signal, (0,) * 4, (2 - parts, whole - given, 0, 0)), (2, whole, outer * inner))
    if to_real:  # each frequency also stands for its mirror image, whose real part is the same
        twice, end = ew.multiply(positions((1, whole, 1), 1), 2), scalar(whole)
        is_single = ew.bit_or(ew.equal(twice, 0), ew.equal(twice, end))
        signal = ew.where(ew.less(end, twice), 0, ew.where(is_single, signal, ew.multiply(signal, 2)))
    y = views.with_shape(fourier.transform(signal, 1 if inverse else -1), (2, whole, outer, inner))
    count = length // 2 + 1 if onesided and not inverse else length
    y = views.transpose(views.window(y, {0: (0, 1, 1 if to_real else 2), 1: (0, 1, count)}), (2, 1, 3, 0))
    y = ew.divide(y, ew.cast(scalar(whole), float64)) if inverse else y
    return views.with_shape(ew.cast(y, dtype), (*with_entries((axis,), (count,), x.shape[:-1]), y.shape[-1]))


@converts("STFT")
def stft(x: Tensor, step: Any, window: Any = None, length: Any = None, *, onesided: int = 1) -> Tensor:
    x = views.unsqueeze(x, [2]) if x.ndim == 2 else x  # as PyTorch exports a real signal
    if x.ndim != 3:
        raise ShapeError(f"STFT needs the axes [batch, time, 1 or 2], but the shape is {list(x.shape)}")
    if length is None:
        length = x.shape[1] if window is None else window.size
    step, length = _count(step, "frame_step", 1), _count(length, "frame_length", 1)
    require(sizes.less_equal(length, x.shape[1]), "the signal ", x.shape, " is shorter than a frame of ", length)
    grid = (sizes.maximum(x.shape[1] - length, 0) // step + 1, length)
    frames = indexing.take(x, ew.add(ew.multiply(positions(grid, 0), scalar(step)), positions(grid, 1)), 1)
    if window is not None:
        require(sizes.equal(window.size, length), "the window ", window.shape, " does not fit a frame of ", length)
        frames = ew.multiply(frames, views.with_shape(window, (length, 1)))
    return dft(frames, opset=20, onesided=onesided)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    bands: Tensor, length: Tensor, rate: Tensor, lowest: Tensor, highest: Tensor, *, output_datatype: int = 1
) -> Tensor:
    """Triangles whose corners are evenly spaced in `log(1 + hertz / 700)`, and rounded down to whole bins."""
    count, points = _count(bands, "num_mel_bins"), _count(length, "dft_length")
    low, high = (ew.add(ew.cast(views.reshape(x, ()), float64), 700) for x in (lowest, highest))
    pitch = ew.divide(ew.log(ew.divide(high, low)), ew.cast(scalar(count + 2), float64))
    # As multiples of the first corner, which is then exact and cannot round down into the bin below.
    hertz = ew.subtract(ew.multiply(low, ew.exp(ew.multiply(positions([count + 2], 0, float64), pitch))), 700)
    scaled = ew.multiply(hertz, ew.cast(scalar(points + 1), float64))
    corners = ew.floor(ew.divide(scaled, ew.cast(scalar(_count(rate, "sample_rate", 1)), float64)))
    left, peak, right = (views.narrow(corners, 0, first, count) for first in range(3))
    at = positions([points // 2 + 1, 1], 0, float64)
    foot = ew.where(ew.less(at, peak), left, right)
    slope = ew.maximum(ew.divide(ew.subtract(at, foot), ew.subtract(peak, foot)), 0)
    weights = ew.where(ew.equal(at, peak), 1, ew.where(ew.equal(foot, peak), 0, slope))
    return ew.cast(weights, dtype_for(output_datatype))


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
