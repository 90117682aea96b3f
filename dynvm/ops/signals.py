"""Signal processing: Fourier transforms of real and complex tensors, their windows, and mel filters.

A complex tensor has a last axis of size 2, for the real and the imaginary part. With size 1 there, it is real.
"""

import math
from collections.abc import Sequence

from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, float32, float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import fourier, indexing, views
from dynvm.ops.axes import around, checked_axes, with_entries
from dynvm.ops.builder import Tensor, constant, require, scalar
from dynvm.ops.conditions import between
from dynvm.ops.creation import positions
from dynvm.ops.operands import checked_count
from dynvm.ops.padding import pad
from dynvm.ops.primitive import common_dtype

# The weights of common windows, for `cosine_window`.
HANN = (0.5, -0.5)
BLACKMAN = (0.42, -0.5, 0.08)
_MEL_BREAK = 700  # hertz: by its definition, the mel scale is linear well below this and logarithmic well above


def _real(size: Size) -> Tensor:
    return ew.cast(scalar(size), float64)


def dft(x: Tensor, axis: Size, length: Size | None = None, inverse: bool = False, onesided: bool = False) -> Tensor:
    """The discrete Fourier transform along `axis`, which is first cut or padded with zeros to `length`.

    A `onesided` transform gives only the frequencies up to half of the length. Its inverse takes only those, and gives
    a real signal.
    """
    dtype = common_dtype("a Fourier transform", x, kinds=ew.FLOATS)
    require(int(x.ndim >= 2), "a signal needs an axis to transform and one for its parts, but its shape is ", x.shape)
    (axis,) = checked_axes((axis,), x.ndim)
    require(sizes.less(axis, x.ndim - 1), "the last axis holds real and imaginary parts, and cannot be transformed")
    outer, given, inner = around(x.shape[:-1], axis)
    parts = x.shape[-1]
    valid = between(1, parts, 2)
    require(valid, "the last axis must have size 1 or 2, for real or complex numbers, but the shape is ", x.shape)
    to_real = inverse and onesided
    if length is None:
        length = 2 * sizes.maximum(given - 1, 0) if to_real else given
    length = checked_count(length, "dft_length")
    points = sizes.maximum(length, 1)

    # `fourier.transform` takes the axes [part, time, batch].
    signal = views.transpose(views.with_shape(ew.cast(x, float64), (outer, given, inner, parts)), (3, 1, 0, 2))
    signal = views.with_shape(pad(signal, (0, 0, 0, 0), (2 - parts, points - given, 0, 0)), (2, points, outer * inner))
    if to_real:
        signal = _with_mirror_images(signal, points)
    y = views.with_shape(fourier.transform(signal, 1 if inverse else -1), (2, points, outer, inner))

    count = length // 2 + 1 if onesided and not inverse else length
    kept_parts = 1 if to_real else 2
    y = views.transpose(views.window(y, {0: (0, 1, kept_parts), 1: (0, 1, count)}), (2, 1, 3, 0))
    if inverse:
        y = ew.divide(y, _real(points))
    return views.with_shape(ew.cast(y, dtype), (*with_entries((axis,), (count,), x.shape[:-1]), kept_parts))


def _with_mirror_images(spectrum: Tensor, points: Size) -> Tensor:
    """Each frequency of the lower half also stands for its mirror image, which adds as much to the real part."""
    twice = ew.multiply(positions((1, points, 1), 1), 2)
    end = scalar(points)
    is_own_image = ew.bit_or(ew.equal(twice, 0), ew.equal(twice, end))
    return ew.where(ew.less(end, twice), 0, ew.where(is_own_image, spectrum, ew.multiply(spectrum, 2)))


def stft(x: Tensor, step: Size, length: Size, window: Tensor | None = None, onesided: bool = True) -> Tensor:
    """The transform of each frame of `x[batch, time, 1 or 2]`, as `[batch, frames, frequencies, 2]`."""
    step = checked_count(step, "frame_step", 1)
    length = checked_count(length, "frame_length", 1)
    require(sizes.less_equal(length, x.shape[1]), "the signal ", x.shape, " is shorter than a frame of ", length)
    grid = (sizes.maximum(x.shape[1] - length, 0) // step + 1, length)
    frames = indexing.take(x, ew.add(ew.multiply(positions(grid, 0), scalar(step)), positions(grid, 1)), 1)
    if window is not None:
        require(sizes.equal(window.size, length), "the window ", window.shape, " does not fit a frame of ", length)
        frames = ew.multiply(frames, views.with_shape(window, (length, 1)))
    return dft(frames, -2, onesided=onesided)


def mel_weights(bands: Size, length: Size, rate: Size, lowest: Tensor, highest: Tensor) -> Tensor:
    """The float64 matrix from the one-sided transform of `length` samples to `bands` between two frequencies.

    Its columns are triangles whose corners are evenly spaced in mels, and rounded down to whole bins.
    """
    bands = checked_count(bands, "num_mel_bins")
    length = checked_count(length, "dft_length")
    rate = checked_count(rate, "sample_rate", 1)
    low, high = (ew.add(ew.cast(views.reshape(x, ()), float64), _MEL_BREAK) for x in (lowest, highest))
    pitch = ew.divide(ew.log(ew.divide(high, low)), _real(bands + 2))
    # As multiples of the first corner, which is then exact and cannot round down into the bin below.
    hertz = ew.subtract(ew.multiply(low, ew.exp(ew.multiply(positions([bands + 2], 0, float64), pitch))), _MEL_BREAK)
    corners = ew.floor(ew.divide(ew.multiply(hertz, _real(length + 1)), _real(rate)))
    left, peak, right = (views.narrow(corners, 0, first, bands) for first in range(3))
    bins = positions([length // 2 + 1, 1], 0, float64)
    foot = ew.where(ew.less(bins, peak), left, right)
    slope = ew.maximum(ew.divide(ew.subtract(bins, foot), ew.subtract(peak, foot)), 0)
    return ew.where(ew.equal(bins, peak), 1, ew.where(ew.equal(foot, peak), 0, slope))


def cosine_window(count: Size, weights: Sequence[float], periodic: bool, dtype: DType) -> Tensor:
    """The sum over `k` of `weights[k] * cos(k * angle)`. The angle makes one turn, less a step if `periodic`."""
    require(sizes.less_equal(0, count), "a window cannot have the size ", count)
    period = _real(count if periodic else count - 1)
    angles = ew.divide(ew.multiply(ew.cast(positions((count,), 0), float64), math.tau), period)
    total = constant(weights[0], float64)
    for multiple, weight in enumerate(weights[1:], 1):
        total = ew.add(total, ew.multiply(ew.MATH["cos"](ew.multiply(angles, multiple)), weight))
    if not dtype.is_float:
        total = ew.cast(total, float32)  # Or else a peak of 1 - 1e-16 would be truncated to 0.
    return ew.cast(total, dtype)
