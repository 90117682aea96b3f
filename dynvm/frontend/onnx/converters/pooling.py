"""Converters for pooling."""

import functools
import math
from typing import Any

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.frontend.onnx.windows import padding_for, per_axis
from dynvm.ops import elementwise as ew
from dynvm.ops import reductions
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.operands import positive
from dynvm.ops.pooling import LocatePeaks, Pool, image_pool
from dynvm.ops.primitive import common_dtype


def _spatial_axes(x: Tensor) -> range:
    if x.ndim < 3:
        raise ShapeError(
            f"pooling needs a batch, channels and at least one more axis, but the shape is {list(x.shape)}"
        )
    return range(2, x.ndim)


def _pool(
    statistic: str, x: Tensor, kernel_shape: Any, strides: Any, dilations: Any, auto_pad: str, pads: Any, ceil_mode: int
) -> Pool:
    rank = len(_spatial_axes(x))
    if not kernel_shape:
        raise ModelError("kernel_shape is empty")
    window, strides = per_axis(kernel_shape, rank, "kernel_shape"), per_axis(strides, rank, "strides")
    dilations = per_axis(dilations, rank, "dilations")
    padding = padding_for(x.shape[2:], window, strides, dilations, auto_pad, pads)
    lenient = not auto_pad.startswith("SAME")  # which pads a short axis to fit the window
    return image_pool(statistic, window, strides, dilations, padding, bool(ceil_mode), lenient)


@converts("MaxPool")
def max_pool(
    x: Tensor,
    *,
    outputs: int,
    kernel_shape: list[int],
    strides: Any = None,
    dilations: Any = None,
    auto_pad: str = "NOTSET",
    pads: Any = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Tensor]:
    pool = _pool("max", x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    locate, peaks = LocatePeaks(pool, bool(one_of(storage_order, "storage_order", 0, 1))), apply(pool, x)
    return [peaks, apply(locate, x, peaks)] if outputs > 1 else [peaks]


@converts("AveragePool")
def average_pool(
    x: Tensor,
    *,
    opset: int,
    kernel_shape: list[int],
    strides: Any = None,
    dilations: Any = None,
    auto_pad: str = "NOTSET",
    pads: Any = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    if count_include_pad and ceil_mode and max(dilations or [1]) > 1:
        raise UnsupportedError(
            "count_include_pad together with ceil_mode and dilations is not supported"
            "\n  hint: ONNX's tests and ONNX Runtime differ on what the last window divides by; pad explicitly"
        )
    settings = kernel_shape, strides, dilations, auto_pad, pads, ceil_mode
    if count_include_pad and not ceil_mode and opset < 19:
        # Until then, ONNX Runtime counts what a window overhangs of a short axis as padding too.
        common_dtype("AveragePool", x, kinds=ew.FLOATS)
        return ew.divide(apply(_pool("sum", x, *settings), x), math.prod(kernel_shape))
    return apply(_pool("padded_mean" if count_include_pad else "mean", x, *settings), x)


def _lp_norm(x: Tensor, p: int, total: Any) -> Tensor:
    positive(p, "p")
    summed = total(ew.power(ew.absolute(x), constant(p, common_dtype("an Lp pool", x, kinds=ew.FLOATS))))
    return ew.sqrt(summed) if p == 2 else ew.power(summed, constant(1 / p, x.dtype.wide))


@converts("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: Any = None,
    dilations: Any = None,
    auto_pad: str = "NOTSET",
    pads: Any = None,
    ceil_mode: int = 0,
    p: int = 2,
) -> Tensor:
    pool = _pool("sum", x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    return _lp_norm(x, p, functools.partial(apply, pool))


converts("GlobalAveragePool")(lambda x: reductions.mean(x, _spatial_axes(x), zero_if_empty=True))
converts("GlobalMaxPool")(lambda x: reductions.reduce("max", x, _spatial_axes(x)))


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _lp_norm(x, p, lambda powers: reductions.reduce("add", powers, _spatial_axes(x)))
