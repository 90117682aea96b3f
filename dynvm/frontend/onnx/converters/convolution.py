"""Converters for convolutions."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.fused_activations import fused_activation
from dynvm.frontend.onnx.registry import converts, converts_extension
from dynvm.frontend.onnx.shape_arguments import exactly
from dynvm.frontend.onnx.windows import Integers, pad_mode, padding_for, per_axis
from dynvm.ir import sizes
from dynvm.ir.sizes import Shape
from dynvm.ops import convolution, patches, quantised_products, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, require
from dynvm.ops.conditions import all_at_least, same_shape
from dynvm.ops.convolution import Geometry
from dynvm.ops.integer_conv import integer_conv
from dynvm.ops.operands import positive, shaped, spatial_rank
from dynvm.ops.padding import crop
from dynvm.ops.quantisation import Quantised
from dynvm.shape_funcs.windows import transposed_extent


class _Window(TypedDict, total=False):
    """The attributes of a convolution."""

    auto_pad: str
    dilations: Integers
    group: int
    kernel_shape: Integers
    pads: Integers
    strides: Integers


def _steps(x: Tensor, w: Tensor, window: _Window) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The strides and the dilations, once the input, the weights and the attributes are known to fit."""
    if x.ndim < 3 or w.ndim != x.ndim:
        raise ShapeError(f"cannot convolve {list(x.shape)} with {list(w.shape)}: they need one rank, of at least 3")
    positive(window.get("group", 1), "group")
    rank = x.ndim - 2
    own = w.shape[2:]
    stated = per_axis(window["kernel_shape"], rank, "kernel_shape") if window.get("kernel_shape") else own
    require(same_shape(own, stated), "the weights ", w.shape, " lack the window ", stated)
    require(all_at_least(1, own), "the weights ", w.shape, " have an empty window")
    return per_axis(window.get("strides"), rank, "strides"), per_axis(window.get("dilations"), rank, "dilations")


def _pad_mode(window: _Window) -> str:
    mode = pad_mode(window.get("auto_pad", "NOTSET"))
    pads = window.get("pads")
    if mode != "NOTSET" and any(pads or ()):
        raise ModelError(f"pads is {pads}, but auto_pad = {mode} decides the padding\n  hint: give only one")
    return mode


def _geometry(x: Tensor, w: Tensor, window: _Window) -> Geometry:
    strides, dilations = _steps(x, w, window)
    before, after = padding_for(x.shape[2:], w.shape[2:], strides, dilations, _pad_mode(window), window.get("pads"))
    return Geometry(strides, dilations, before, after, window.get("group", 1))


@converts("Conv", also=_Window.__annotations__)
def conv(x: Tensor, w: Tensor, bias: Tensor | None = None, **window: Unpack[_Window]) -> Tensor:
    return convolution.conv(x, w, bias, _geometry(x, w, window))


@converts("ConvInteger", also=_Window.__annotations__)
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Unpack[_Window]
) -> Tensor:
    return integer_conv(x, w, x_zero, w_zero, _geometry(x, w, window))


@converts("QLinearConv", also=_Window.__annotations__)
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
    **window: Unpack[_Window],
) -> Tensor:
    image = Quantised(x, x_scale, x_zero)
    weights = Quantised(w, w_scale, w_zero)
    return quantised_products.quantised_conv(image, weights, bias, scale, zero, _geometry(x, w, window))


@converts_extension("com.microsoft.QLinearConv", like="Conv")
def qlinear_conv_in_any_layout(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **window: Unpack[_Window],
) -> Tensor:
    """The weights keep their usual layout."""
    image = views.move_axis(x, -1, 1) if channels_last else x
    y = qlinear_conv(image, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias, **window)
    return views.move_axis(y, 1, -1) if channels_last else y


@converts("ConvTranspose", also=_Window.__annotations__)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    output_padding: Integers = None,
    output_shape: Integers = None,
    **window: Unpack[_Window],
) -> Tensor:
    """Here the padding is what is cut from the whole result. `output_shape` and the SAME modes decide it anew."""
    group = window.get("group", 1)
    strides, dilations = _steps(x, w, window)
    mode = _pad_mode(window)
    rank = len(strides)
    extras = per_axis(output_padding, rank, "output_padding", least=0)
    whole = [transposed_extent(*axis) for axis in zip(x.shape[2:], w.shape[2:], strides, dilations, extras)]
    extents: Shape
    if output_shape:
        if len(output_shape) == x.ndim:  # Some exporters begin it with the batch and the channels.
            output_shape = output_shape[2:]
        extents = per_axis(output_shape, rank, "output_shape")
    elif mode.startswith("SAME"):
        extents = tuple(sizes.minimum(size * stride, n) for size, stride, n in zip(x.shape[2:], strides, whole))
    else:
        before, after = padding_for(x.shape[2:], w.shape[2:], strides, dilations, mode, window.get("pads"))
        extents = tuple(n - first - last for n, first, last in zip(whole, before, after))
    if output_shape or mode.startswith("SAME"):
        spare = [sizes.maximum(n - wanted, 0) for n, wanted in zip(whole, extents)]
        before = tuple(n // 2 if mode == "SAME_UPPER" else n - n // 2 for n in spare)
    return convolution.conv_transpose(x, w, bias, strides, dilations, before, extents, group)


@converts("DeformConv", also=_Window.__annotations__)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int = 1,
    **window: Unpack[_Window],
) -> Tensor:
    return patches.deformable_conv(x, w, offset, bias, mask, _geometry(x, w, window), offset_group)


# ONNX Runtime's variants


@converts_extension("com.microsoft.FusedConv", like="Conv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Unpack[_Window],
) -> Tensor:
    y = conv(x, w, bias, **window)
    if residual is not None:
        y = ew.add(y, shaped(residual, "Z", *y.shape))
    return fused_activation(activation, activation_params)(y)


@converts_extension("com.microsoft.NhwcConv", like="Conv")
def channels_last_conv(x: Tensor, w: Tensor, bias: Tensor | None = None, **window: Unpack[_Window]) -> Tensor:
    """The weights have their channels last too."""
    return views.move_axis(conv(views.move_axis(x, -1, 1), views.move_axis(w, -1, 1), bias, **window), 1, -1)


@converts_extension("com.microsoft.ConvTransposeWithDynamicPads", like="Conv")
def conv_transpose_with_dynamic_pads(
    x: Tensor,
    w: Tensor,
    cuts: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    output_padding: Sequence[int] = (),
    **window: Unpack[_Window],
) -> Tensor:
    whole = conv_transpose(x, w, bias, output_padding=output_padding, **window)
    if cuts is None or _pad_mode(window) != "NOTSET":
        return whole
    rank = spatial_rank(x)
    counts = exactly(cuts, "pads", 2 * rank)
    axes = zip(range(2, x.ndim), counts[:rank], counts[rank:])
    return crop(whole, {axis: (before, whole.shape[axis] - before - after) for axis, before, after in axes})
