"""Converters that pad images, sample them, and move between them and their patches."""

from collections.abc import Sequence

from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Scalar, as_tensor
from dynvm.frontend.torch.windows import batched, fixed_per_axis, per_axis
from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops import padding, patches, sampling, views
from dynvm.ops.builder import Tensor, require
from dynvm.ops.convolution import Geometry

Ints = Sequence[int]


def _margins(x: Tensor, pad: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """What goes before and after each axis. `pad` has a pair for each of the last axes, from the last one backward."""
    unpadded = [0] * (x.ndim - len(pad) // 2)
    return [*unpadded, *reversed(pad[::2])], [*unpadded, *reversed(pad[1::2])]


def _grown_then_cut(x: Tensor, pad: Sequence[Size], mode: str) -> Tensor:
    """What a negative count removes at one end is still repeated at the other."""
    grown = padding.pad(x, *_margins(x, [sizes.maximum(count, 0) for count in pad]), mode)
    return padding.pad(grown, *_margins(x, [sizes.minimum(count, 0) for count in pad]))


@converts("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Tensor, pad: Sequence[Size]) -> Tensor:
    for count, size in zip(pad, (size for size in reversed(x.shape) for _ in range(2))):
        require(sizes.less(count, size), "cannot reflect ", count, " elements of an axis of size ", size)
    return _grown_then_cut(x, pad, "reflect")


@converts("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Tensor, pad: Sequence[Size]) -> Tensor:
    return _grown_then_cut(x, pad, "edge")


@converts("_pad_circular")
def circular_pad(x: Tensor, pad: Sequence[Size]) -> Tensor:
    return padding.pad(x, *_margins(x, pad), "wrap")


@converts("constant_pad_nd")
def constant_pad_nd(x: Tensor, pad: Sequence[Size], value: Scalar) -> Tensor:
    """`pad` has a pair for each of the last axes, from the last one backward."""
    unpadded = [0] * (x.ndim - len(pad) // 2)
    before, after = ([*unpadded, *reversed(pad[side::2])] for side in (0, 1))
    return padding.pad(x, before, after, value=as_tensor(value, x.dtype))


@converts("pad")
def pad_(x: Tensor, pad: Sequence[Size], mode: str, value: Scalar | None) -> Tensor:
    if mode == "constant":
        return constant_pad_nd(x, pad, 0 if value is None else value)
    return {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}[mode](x, pad)


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    outside = ("zeros", "border", "reflection")[padding_mode]
    return sampling.grid_sample(x, grid, mode, outside, align_corners, reflects_places=mode == "nearest")


@converts("affine_grid_generator")
def affine_grid(theta: Tensor, size: Sequence[Size], align_corners: bool) -> Tensor:
    return sampling.affine_grid(theta, size[0], tuple(size[2:]), align_corners)


def _geometry(dilation: Ints, pad: Ints, stride: Ints) -> Geometry:
    margins = per_axis(pad, 2, "the padding")
    return Geometry(
        fixed_per_axis(stride, 2, "the stride"), fixed_per_axis(dilation, 2, "the dilation"), margins, margins
    )


@converts("im2col")
def im2col(x: Tensor, kernel_size: Ints, dilation: Ints, pad: Ints, stride: Ints) -> Tensor:
    block = per_axis(kernel_size, 2, "kernel_size")
    return batched(x, 2, lambda images: patches.im2col(images, block, _geometry(dilation, pad, stride)))


@converts("col2im")
def col2im(
    x: Tensor, output_size: Sequence[Size], kernel_size: Ints, dilation: Ints, pad: Ints, stride: Ints
) -> Tensor:
    image = per_axis(output_size, 2, "output_size")
    block = per_axis(kernel_size, 2, "kernel_size")
    return batched(x, 1, lambda columns: patches.col2im(columns, image, block, _geometry(dilation, pad, stride)))


def _with_one_batch_axis(x: Tensor) -> Tensor:
    return views.with_shape(x, (sizes.product(x.shape[:-3]), *x.shape[-3:]))


@converts("pixel_shuffle")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    y = patches.depth_to_space(_with_one_batch_axis(x), factor)
    return views.with_shape(y, x.shape[:-3] + y.shape[1:])


@converts("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    y = patches.space_to_depth(_with_one_batch_axis(x), factor)
    return views.with_shape(y, x.shape[:-3] + y.shape[1:])
