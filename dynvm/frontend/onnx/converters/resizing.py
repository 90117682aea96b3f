"""Converters for resizing."""

import attrs

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.frontend.onnx.shape_arguments import sizes_from
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32
from dynvm.ops import elementwise as ew
from dynvm.ops import resampling, stretching
from dynvm.ops.builder import Tensor, constant, require
from dynvm.ops.operands import entry, vector
from dynvm.ops.primitive import axes_of

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)


@converts("Upsample")
def upsample(x: Tensor, scales: Tensor | list[float], *, mode: str = "nearest") -> Tensor:
    stretches = stretching.by_scales(
        x, range(x.ndim), scales if isinstance(scales, Tensor) else constant(scales, float32)
    )
    if one_of(mode, "mode", "nearest", "linear") == "nearest":
        return resampling.resize_nearest(x, stretches, "asymmetric", "by_direction")
    return resampling.resize_smoothly(x, stretches, "asymmetric")


@converts("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    counts: Tensor | None = None,
    *,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    if opset < 11:
        assert roi is not None  # The second input is then the scales, which are required.
        return upsample(x, roi, mode=mode)
    transform = one_of(coordinate_transformation_mode, "coordinate_transformation_mode", *_TRANSFORMS)
    policy = one_of(keep_aspect_ratio_policy, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    chosen = axes_of(axes or range(x.ndim), x.ndim)
    if counts is not None and counts.size != 0:
        if scales is not None:
            require(sizes.equal(scales.size, 0), "Resize takes either scales or sizes, but has both")
        stretches = stretching.by_counts(x, chosen, sizes_from(vector(counts, len(chosen), "sizes")), policy)
    elif scales is not None and scales.size != 0:
        stretches = stretching.by_scales(x, chosen, scales)
    else:
        raise ModelError("Resize needs either scales or sizes, but has neither")
    if crops := transform == "tf_crop_and_resize":
        if roi is None:
            raise ModelError("tf_crop_and_resize needs the input roi")
        roi = vector(roi, 2 * len(chosen), "roi")
        ends = [ew.cast(entry(roi, i), float32) for i in range(2 * len(chosen))]
        regions = zip(ends[: len(chosen)], ends[len(chosen) :])
        stretches = [attrs.evolve(each, region=region) for each, region in zip(stretches, regions)]
    if one_of(mode, "mode", "nearest", "linear", "cubic") == "nearest":
        one_of(antialias, "in nearest mode, antialias", 0)
        rounding = one_of(nearest_mode, "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        y = resampling.resize_nearest(x, stretches, transform, rounding)
    else:
        cubic = cubic_coeff_a if mode == "cubic" else None
        y = resampling.resize_smoothly(x, stretches, transform, cubic, bool(exclude_outside), bool(antialias))
    return resampling.extrapolate(y, stretches, extrapolation_value) if crops else y
