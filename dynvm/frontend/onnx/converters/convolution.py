"""Converters for convolutions."""

from typing import Any

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.converters.quantisation import requantise
from dynvm.frontend.onnx.registry import converts
from dynvm.frontend.onnx.windows import pad_mode, padding_for, per_axis
from dynvm.ir import sizes
from dynvm.ir.dtypes import int32
from dynvm.ops import convolution, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, require
from dynvm.ops.conditions import all_at_least, same_shape
from dynvm.ops.operands import positive, stretchable
from dynvm.shape_funcs.windows import transposed_extent

_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def geometry(x: Tensor, w: Tensor, kernel_shape: Any, strides: Any, dilations: Any, group: int) -> Any:
    """The strides and dilations, once all is known to fit."""
    if x.ndim < 3 or w.ndim != x.ndim:
        raise ShapeError(f"cannot convolve {list(x.shape)} with {list(w.shape)}: they need one rank, of at least 3")
    positive(group, "group")
    rank, window = x.ndim - 2, w.shape[2:]
    stated = per_axis(kernel_shape, rank, "kernel_shape") if kernel_shape else window
    require(same_shape(window, stated), "the weights ", w.shape, " lack the window ", stated)
    require(all_at_least(1, window), "the weights ", w.shape, " have an empty window")
    return per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")


def _refuse_unused_pads(auto_pad: str, pads: Any) -> None:
    if pad_mode(auto_pad) != "NOTSET" and any(pads or ()):
        raise ModelError(f"pads is {pads}, but auto_pad = {auto_pad} decides the padding\n  hint: give only one")


def _per_filter(given: Tensor, what: str, w: Tensor, rank: int) -> Tensor:
    """One number, or one for each filter of `w`, along the first of `rank` axes."""
    return views.unsqueeze(stretchable(views.flat(given), what, *w.shape[:1]), range(1, rank))


@converts("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    strides, dilations = geometry(x, w, kernel_shape, strides, dilations, group)
    _refuse_unused_pads(auto_pad, pads)
    padding = padding_for(x.shape[2:], w.shape[2:], strides, dilations, auto_pad, pads)
    return convolution.conv(x, w, bias, strides, dilations, padding, group)


@converts("ConvInteger", also=_WINDOW)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    """Only `QLinearConv` has a bias."""

    def centred(values: Tensor, zero: Tensor | None) -> Tensor:
        wide = ew.cast(values, int32)
        return wide if zero is None else ew.subtract(wide, ew.cast(zero, int32))

    x = centred(x, x_zero and views.reshape(x_zero, ()))
    w = centred(w, w_zero and _per_filter(w_zero, "the zero point of the weights", w, w.ndim))
    return conv(x, w, bias, **window)


@converts("QLinearConv", also=_WINDOW)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = conv_integer(x, w, x_zero, w_zero, bias, **window)
    w_scale = _per_filter(w_scale, "the scale of the weights", w, x.ndim - 1)
    factor = ew.divide(ew.multiply(views.reshape(x_scale, ()), w_scale), views.reshape(scale, ()))
    return requantise(sums, factor, views.reshape(zero, ()))


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    strides, dilations = geometry(x, w, kernel_shape, strides, dilations, group)
    _refuse_unused_pads(auto_pad, pads)
    mode, rank = pad_mode(auto_pad), len(strides)
    axes = zip(x.shape[2:], w.shape[2:], strides, dilations, per_axis(output_padding, rank, "output_padding", least=0))
    whole = [transposed_extent(*axis) for axis in axes]
    extents: Any
    if output_shape or mode.startswith("SAME"):
        if output_shape:  # which some exporters begin with the batch and channels
            extents = per_axis(output_shape[2:] if len(output_shape) == x.ndim else output_shape, rank, "output_shape")
        else:
            extents = tuple(sizes.minimum(size * stride, n) for size, stride, n in zip(x.shape[2:], strides, whole))
        spare = [sizes.maximum(n - wanted, 0) for n, wanted in zip(whole, extents)]
        before = tuple(n // 2 if mode == "SAME_UPPER" else n - n // 2 for n in spare)
    else:
        before, after = padding_for(x.shape[2:], w.shape[2:], strides, dilations, mode, pads)
        extents = tuple(n - a - b for n, a, b in zip(whole, before, after))
    return convolution.conv_transpose(x, w, bias, strides, dilations, before, extents, group)
