"""Converters for convolutions."""

from collections.abc import Sequence

from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.windows import batched, fixed_per_axis, per_axis
from dynvm.ir.sizes import Size
from dynvm.ops import convolution, views
from dynvm.ops.builder import Tensor
from dynvm.ops.convolution import Geometry
from dynvm.shape_funcs.windows import transposed_extent


@converts("conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size] | str,
    dilation: Sequence[Size],
    groups: int,
) -> Tensor:
    """An odd one out of the "same" padding goes after the image."""
    rank = weight.ndim - 2
    strides = fixed_per_axis(stride, rank, "the stride")
    dilations = fixed_per_axis(dilation, rank, "the dilation")
    if padding == "same":
        totals = [step * (taps - 1) for step, taps in zip(dilations, weight.shape[2:])]
        before = tuple(total // 2 for total in totals)
        after = tuple(total - total // 2 for total in totals)
    else:
        before = after = per_axis([0] if isinstance(padding, str) else padding, rank, "the padding")
    geometry = Geometry(strides, dilations, before, after, *fixed_per_axis([groups], 1, "the number of groups"))
    return batched(x, rank, lambda images: convolution.conv(images, weight, bias, geometry))


@converts("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    output_padding: Sequence[Size],
    groups: int,
    dilation: Sequence[Size],
) -> Tensor:
    """The padding is cut from both ends of the whole result, and `output_padding` is then given back at the far end."""
    rank = weight.ndim - 2
    strides = fixed_per_axis(stride, rank, "the stride")
    dilations = fixed_per_axis(dilation, rank, "the dilation")
    (groups,) = fixed_per_axis([groups], 1, "the number of groups")
    cuts = per_axis(padding, rank, "the padding")
    extras = per_axis(output_padding, rank, "output_padding")
    whole = map(transposed_extent, x.shape[-rank:], weight.shape[2:], strides, dilations)
    extents = tuple(size - 2 * cut + extra for size, cut, extra in zip(whole, cuts, extras))
    return batched(
        x,
        rank,
        lambda images: convolution.conv_transpose(images, weight, bias, strides, dilations, cuts, extents, groups),
    )


@converts("convolution", "_convolution")
def any_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: int,
    *cudnn_settings: bool,
) -> Tensor:
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


@converts("conv_tbc")
def conv_time_first(x: Tensor, weight: Tensor, bias: Tensor, pad: int) -> Tensor:
    """Of `x[time, batch, channels]` with `weight[window, channels, filters]`."""
    y = conv(views.move_axis(x, 0, -1), views.transpose(weight, (2, 1, 0)), bias, [1], [pad], [1], 1)
    return views.move_axis(y, -1, 0)
