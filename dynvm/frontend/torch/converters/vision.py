"""Converters for torchvision's operators. A region is an index into the batch, and then (left, top, right, bottom)."""

import numpy as np
import torch

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.arguments import only_first_result
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import fixed
from dynvm.frontend.torch.windows import fixed_per_axis
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import patches, regions, views
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.convolution import Geometry
from dynvm.ops.detection import non_max_suppression
from dynvm.ops.operands import shaped


@converts("nms", namespace="torchvision")
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    if fixed(iou_threshold, "iou_threshold") < 0:
        raise UnsupportedError(f"iou_threshold is {iou_threshold}, but cannot be negative")
    dtype = boxes.dtype.wide
    (count,) = shaped(scores, "scores", None).shape
    starts, ends = views.split(ew.cast(shaped(boxes, "boxes", count, 4), dtype), 1, [2, 2])
    # A box that ends before it starts overlaps nothing, like one without area.
    corners = views.with_shape(views.concat([starts, ew.maximum(starts, ends)], 1), (1, count, 4))
    # torchvision compares in float64. Rounding the threshold down gives the same answers in a narrower float.
    threshold = np.array(min(iou_threshold, 1), dtype.numpy)
    if threshold.item() > iou_threshold:
        threshold = np.nextafter(threshold, np.zeros_like(threshold))
    scores = views.with_shape(ew.cast(scores, dtype), (1, 1, count))
    return views.pick(non_max_suppression(corners, scores, count, constant(threshold, dtype)), 1, 2)


@converts("roi_align", namespace="torchvision")
def roi_align(x: Tensor, rois: Tensor, scale: float, height: Size, width: Size, samples: int, aligned: bool) -> Tensor:
    rows, columns = fixed_per_axis([height, width], 2, "output_size")
    images, boxes = views.split(shaped(rois, "rois", None, 5), 1, [1, 4])
    scale = fixed(scale, "spatial_scale")
    return regions.roi_align(
        x, boxes, ew.cast(views.flat(images), int64), (rows, columns), scale, max(samples, 0), aligned
    )


@converts("roi_pool", namespace="torchvision")
def roi_pool(x: Tensor, rois: Tensor, scale: float, height: Size, width: Size, *, node: torch.fx.Node) -> list[Tensor]:
    only_first_result(node)
    return [regions.roi_pool(x, rois, fixed_per_axis([height, width], 2, "output_size"), fixed(scale, "spatial_scale"))]


@converts("deform_conv2d", namespace="torchvision")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: Size,
    stride_w: Size,
    pad_h: Size,
    pad_w: Size,
    dilation_h: Size,
    dilation_w: Size,
    groups: Size,
    offset_groups: Size,
    use_mask: bool,
) -> Tensor:
    strides = fixed_per_axis([stride_h, stride_w], 2, "the stride")
    dilations = fixed_per_axis([dilation_h, dilation_w], 2, "the dilation")
    of_weights, of_offsets = fixed_per_axis([groups, offset_groups], 2, "the number of groups")
    geometry = Geometry(strides, dilations, (pad_h, pad_w), (pad_h, pad_w), of_weights)
    return patches.deformable_conv(x, weight, offset, bias, mask if use_mask else None, geometry, of_offsets)
