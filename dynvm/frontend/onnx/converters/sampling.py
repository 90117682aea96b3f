"""Converters for operators that read or write images at computed places."""

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, converts_extension, one_of
from dynvm.frontend.onnx.shape_arguments import exactly, listed
from dynvm.frontend.onnx.windows import Integers, explicit_padding, per_axis
from dynvm.ir import sizes
from dynvm.ops import patches, regions, sampling
from dynvm.ops.builder import Tensor, current
from dynvm.ops.convolution import Geometry


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    rank = 3 if current().decide(sizes.equal(size.size, 5)) else 2
    batch, _, *image = exactly(size, "sizes", rank + 2)
    return sampling.affine_grid(theta, batch, tuple(image), bool(align_corners))


@converts("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, opset: int, align_corners: int = 0, mode: str = "", padding_mode: str = "zeros"
) -> Tensor:
    modes = ("bilinear", "nearest", "bicubic") if opset < 20 else ("linear", "nearest", "cubic")
    mode = one_of(mode or modes[0], "mode", *modes).removeprefix("bi")
    one_of(padding_mode, "padding_mode", "zeros", "border", "reflection")
    return sampling.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@converts_extension("com.microsoft.GridSample")
def grid_sample_before_opset_16(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Tensor:
    return grid_sample(x, grid, opset=16, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@converts_extension("com.microsoft.CropAndResize")
def crop_and_resize(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    crop_size: Tensor,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0,
) -> Tensor:
    is_linear = one_of(mode.lower(), "mode", "bilinear", "nearest") == "bilinear"
    size = exactly(crop_size, "sizes of the crop", 2)
    return regions.crop_and_resize(x, rois, batch_indices, size, is_linear, extrapolation_value)


@converts("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    one_of(coordinate_transformation_mode, "coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    half_pixel = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    peaks = one_of(mode, "mode", "avg", "max") == "max"
    bins = output_height, output_width
    return regions.roi_align(x, rois, batch_indices, bins, spatial_scale, sampling_ratio, half_pixel, peaks)


@converts("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Tensor:
    bins = per_axis(pooled_shape or [0], 2, "pooled_shape")  # An empty one is refused as too short.
    return regions.roi_pool(x, rois, bins, spatial_scale)


@converts("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Tensor:
    image = listed(image_shape, "sizes of the image")
    if x.ndim != 3 or not image:
        raise ShapeError(f"Col2Im needs the axes [batch, channels * block, blocks] and an image, not {list(x.shape)}")
    rank = len(image)
    block = exactly(block_shape, "sizes of the block", rank)
    before, after = explicit_padding(pads, rank)
    geometry = Geometry(per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations"), before, after)
    return patches.col2im(x, image, block, geometry)
