"""Converters for pooling."""

import math
from typing import Required, TypedDict, Unpack

from dynvm.errors import ModelError, UnsupportedError
from dynvm.frontend.onnx.registry import converts, converts_extension, one_of
from dynvm.frontend.onnx.shape_arguments import exactly
from dynvm.frontend.onnx.windows import Integers, explicit_padding, padding_for, per_axis
from dynvm.ops import elementwise as ew
from dynvm.ops import pooling, reductions, views
from dynvm.ops.builder import Tensor
from dynvm.ops.operands import spatial_rank
from dynvm.ops.pooling import Windows, spatial_axes
from dynvm.ops.primitive import common_dtype
from dynvm.ops.quantisation import per_tensor, quantise_like
from dynvm.shape_funcs.windows import transposed_extent


class PoolAttributes(TypedDict, total=False):
    """Those that all pools with a window have."""

    auto_pad: str
    ceil_mode: int
    dilations: Integers
    kernel_shape: Required[list[int]]
    pads: Integers
    strides: Integers


class _AverageAttributes(PoolAttributes, total=False):
    count_include_pad: int


class _MaxAttributes(PoolAttributes, total=False):
    storage_order: int


def _windows(x: Tensor, attributes: PoolAttributes) -> Windows:
    rank = len(spatial_axes(x))
    if not attributes["kernel_shape"]:
        raise ModelError("kernel_shape is empty")
    size = per_axis(attributes["kernel_shape"], rank, "kernel_shape")
    strides = per_axis(attributes.get("strides"), rank, "strides")
    dilations = per_axis(attributes.get("dilations"), rank, "dilations")
    auto_pad = attributes.get("auto_pad", "NOTSET")
    before, after = padding_for(x.shape[2:], size, strides, dilations, auto_pad, attributes.get("pads"))
    lenient = not auto_pad.startswith("SAME")  # Those modes pad a short axis to fit the window.
    return Windows(size, strides, dilations, before, after, bool(attributes.get("ceil_mode")), lenient)


@converts("MaxPool", also=PoolAttributes.__annotations__)
def max_pool(x: Tensor, *, outputs: int, storage_order: int = 0, **attributes: Unpack[PoolAttributes]) -> list[Tensor]:
    windows = _windows(x, attributes)
    column_major = one_of(storage_order, "storage_order", 0, 1) == 1
    peaks = pooling.max_pool(x, windows)
    return [peaks, pooling.locate_peaks(x, peaks, windows, column_major)] if outputs > 1 else [peaks]


@converts("AveragePool", also=PoolAttributes.__annotations__)
def average_pool(x: Tensor, *, opset: int, count_include_pad: int = 0, **attributes: Unpack[PoolAttributes]) -> Tensor:
    windows = _windows(x, attributes)
    if count_include_pad and windows.ceil and max(windows.dilations) > 1:
        raise UnsupportedError(
            "count_include_pad together with ceil_mode and dilations is not supported"
            "\n  hint: ONNX's tests and ONNX Runtime differ on what the last window divides by; pad explicitly"
        )
    if count_include_pad and not windows.ceil and opset < 19:
        # Until then, ONNX Runtime counts what a window overhangs of a short axis as padding too.
        common_dtype("AveragePool", x, kinds=ew.FLOATS)
        return ew.divide(pooling.sum_pool(x, windows), math.prod(windows.size))
    return pooling.average_pool(x, windows, bool(count_include_pad))


@converts_extension("com.microsoft.QLinearAveragePool", like="AveragePool")
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Unpack[_AverageAttributes],
) -> Tensor:
    """It averages as AveragePool did before opset 19."""
    image = per_tensor(views.move_axis(x, -1, 1) if channels_last else x, x_scale, x_zero)
    means = average_pool(image, opset=18, **attributes)
    return quantise_like(x, views.move_axis(means, 1, -1) if channels_last else means, scale, zero)


@converts_extension("com.microsoft.NhwcMaxPool", like="MaxPool")
def channels_last_max_pool(x: Tensor, **attributes: Unpack[_MaxAttributes]) -> Tensor:
    (peaks,) = max_pool(views.move_axis(x, -1, 1), outputs=1, **attributes)
    return views.move_axis(peaks, 1, -1)


@converts("LpPool", also=PoolAttributes.__annotations__)
def lp_pool(x: Tensor, *, p: float = 2, **attributes: Unpack[PoolAttributes]) -> Tensor:
    return pooling.lp_pool(x, p, _windows(x, attributes))


converts("GlobalAveragePool")(lambda x: reductions.mean(x, spatial_axes(x), zero_if_empty=True))
converts("GlobalMaxPool")(lambda x: reductions.reduce("max", x, spatial_axes(x)))


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return pooling.lp_pool(x, p)


@converts("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: Tensor | None = None,
    *,
    kernel_shape: list[int],
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    rank = spatial_rank(x)
    window = per_axis(kernel_shape or [0] * rank, rank, "kernel_shape")  # An empty one is refused as too small.
    axes = zip(x.shape[2:], window, per_axis(strides, rank, "strides"), *explicit_padding(pads, rank))
    image = tuple(transposed_extent(size, taps, stride) - before - after for size, taps, stride, before, after in axes)
    whole = x.shape[:2] + image if shape is None else exactly(shape, "sizes of the output", x.ndim)
    return pooling.max_unpool(x, indices, whole)
