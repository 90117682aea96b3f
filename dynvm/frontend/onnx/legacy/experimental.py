"""The experimental operators that ONNX has dropped. They mean what they mean in ONNX Runtime, or else in Caffe2."""

from collections.abc import Sequence

from dynvm.errors import ModelError
from dynvm.frontend.onnx.converters import normalisation, shapes
from dynvm.frontend.onnx.converters.activations import thresholded_relu
from dynvm.frontend.onnx.registry import converts_before, converts_extension, dtype_for
from dynvm.frontend.onnx.shape_arguments import listed
from dynvm.ir.dtypes import float32
from dynvm.ir.sizes import Shape
from dynvm.ops import activations, creation, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, constant, require
from dynvm.ops.conditions import all_at_least
from dynvm.ops.operands import shaped, spatial_rank
from dynvm.ops.padding import crop
from dynvm.ops.reductions import mean

converts_before(10, "ThresholdedRelu")(thresholded_relu)


@converts_extension("Affine")
def affine(x: Tensor, *, alpha: float = 1, beta: float = 0) -> Tensor:
    return activations.affine(x, slope=alpha, offset=beta)


@converts_extension("Scale")
def scale_(x: Tensor, *, scale: float = 1) -> Tensor:
    return ew.multiply(x, scale)


@converts_extension("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return activations.scaled_tanh(x, outer=alpha, inner=beta)


@converts_extension("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return activations.scaled_softplus(x, outer=alpha, inner=beta)


@converts_extension("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1, bias: Sequence[float] = ()) -> Tensor:
    spatial_rank(x, 2)
    scaled = ew.multiply(x, scale)
    if not bias:
        return scaled
    offsets = shaped(ew.cast(constant(list(bias), float32), x.dtype), "the bias", x.shape[1])
    return ew.add(scaled, views.unsqueeze(offsets, [1, 2]))


@converts_extension("Crop")
def crop_(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the height and width of the result, and takes the place of the borders at the bottom and right."""
    spatial_rank(x, 2)
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ModelError(f"border is {list(border)} and scale is {list(scale)}, but they need 4 and 2 entries")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return crop(x, {2: (top, height), 3: (left, width)})


@converts_extension("DynamicSlice")
def dynamic_slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None) -> Tensor:
    return shapes.slice_(x, starts, ends, axes)


@converts_before(9, "MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1) -> Tensor:
    spatial_rank(x, 2)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return normalisation.mean_variance_normalization(x, axes=axes)
    return ew.subtract(x, mean(x, axes))


def _filled_shape(like: Tensor | None, shape: Sequence[int], extra_shape: Sequence[int], input_as_shape: int) -> Shape:
    """The input, if there is one, either holds the first sizes or has them."""
    if like is None:
        leading: Shape = tuple(shape)
    else:
        leading = listed(like, "sizes") if input_as_shape else like.shape
    whole = (*leading, *extra_shape)
    require(all_at_least(0, whole), "cannot fill the shape ", whole, ": a size is negative")
    return whole


@converts_extension("ConstantFill")
def constant_fill(
    like: Tensor | None = None,
    *,
    value: float = 0,
    dtype: int = 1,
    shape: Sequence[int] = (),
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
) -> Tensor:
    filled = creation.full(_filled_shape(like, shape, extra_shape, input_as_shape), value, float32)
    return ew.cast(filled, dtype_for(dtype))


@converts_extension("GivenTensorFill")
def given_tensor_fill(
    like: Tensor | None = None,
    *,
    values: Sequence[float],
    shape: Sequence[int] = (),
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
) -> Tensor:
    return views.reshape(constant(list(values), float32), _filled_shape(like, shape, extra_shape, input_as_shape))
