"""Converters for the normalisations."""

from collections.abc import Sequence

from dynvm.errors import ShapeError, UnsupportedError
from dynvm.frontend.onnx.registry import converts, converts_extension, dtype_for, one_of
from dynvm.ir.dtypes import bfloat16, float16, float32, float64
from dynvm.ir.sizes import Shape
from dynvm.ops import elementwise as ew
from dynvm.ops import normalisation, views
from dynvm.ops.builder import Tensor, require
from dynvm.ops.conditions import (
    broadcastable,
    same_shape,
)
from dynvm.ops.operands import (
    as_rows,
    positive,
    widened,
)
from dynvm.ops.primitive import axis_of, common_dtype


def _parameter(what: str, given: Tensor, shape: Shape, x: Tensor) -> Tensor:
    """`given`, which must have `shape`, lined up with the axes of `x` from the second on."""
    require(
        same_shape(given.shape, shape), f"the {what} is ", given.shape, ", but an input of ", x.shape, " needs ", shape
    )
    return views.with_shape(ew.cast(given, x.dtype), (*shape, *[1] * (x.ndim - 1 - len(shape))))


def _check_channels(x: Tensor, least: int = 2) -> None:
    common_dtype("normalisation", x, kinds=ew.FLOATS)
    if x.ndim < least:
        raise ShapeError(f"the input needs at least {least} axes, but its shape is {list(x.shape)}")


@converts("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    _check_channels(x, 1)
    if outputs > 1 and not training_mode:
        raise UnsupportedError(
            "the outputs of BatchNormalization after the first need training_mode = 1, and so opset 14 or later"
        )
    shape = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)  # A vector has one channel.
    running = mean, variance
    named = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    scale, bias, mean, variance = (_parameter(what, given, shape, x) for what, given in named.items())
    updated = []
    if training_mode:
        others = [axis for axis in range(x.ndim) if axis != 1]
        mean, variance = normalisation.mean_and_variance(x, others)
        for old, new in zip(running, (mean, variance)):
            new = ew.cast(views.with_shape(new, shape), old.dtype)
            updated.append(ew.add(ew.multiply(old, momentum), ew.multiply(new, 1 - momentum)))
    return [normalisation.batch_normalise(x, scale, bias, mean, variance, epsilon), *updated]


def _affine(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    scale, bias = _parameter("scale", scale, x.shape[1:2], x), _parameter("bias", bias, x.shape[1:2], x)
    return ew.add(ew.multiply(x, scale), bias)


@converts("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    _check_channels(x, 3)
    return _affine(normalisation.standardise(x, range(2, x.ndim), epsilon), scale, bias)


@converts("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, opset: int, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21, the scale and bias are per group. `stash_type` is the least precision of the statistics."""
    _check_channels(x)
    groups = normalisation.in_groups(x, positive(num_groups, "num_groups"))
    stashed = dtype_for(one_of(stash_type, "stash_type", float32.code, float16.code, float64.code, bfloat16.code))
    wide = max(x.dtype, stashed.wide, key=lambda dtype: dtype.bits)
    normal = ew.cast(normalisation.standardise(ew.cast(groups, wide), [2], epsilon), x.dtype)
    if opset < 21:
        return views.with_shape(_affine(normal, scale, bias), x.shape)
    return _affine(views.with_shape(normal, x.shape), scale, bias)


@converts("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    _check_channels(x, 1)
    return normalisation.lp_normalise(x, axis, one_of(p, "p", 1, 2))


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in the precision that statistics are to have at least."""
    wanted = dtype_for(one_of(stash_type, "stash_type", float32.code, float64.code, float16.code, bfloat16.code))
    return ew.cast(x, max(x.dtype, wanted, key=lambda dtype: dtype.bits))


@converts("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    rows = _stashed(as_rows(x, axis), stash_type)
    normal = views.with_shape(normalisation.standardise(rows, [-1], epsilon), x.shape)
    y = ew.multiply(ew.cast(normal, x.dtype), broadcastable(scale, x.shape))
    if bias is not None:
        y = ew.add(y, broadcastable(bias, x.shape))
    reduced_shape = rows.shape[:-1] + (1,) * (x.ndim - rows.ndim + 1)
    statistics = normalisation.statistics(rows, [-1], epsilon)
    return [y, *(ew.cast(views.with_shape(each, reduced_shape), dtype_for(stash_type)) for each in statistics)]


@converts("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    rows = _stashed(as_rows(x, axis), stash_type)
    normal = views.with_shape(normalisation.rms_normalise(rows, [-1], epsilon), x.shape)
    return ew.multiply(ew.cast(normal, scale.dtype), broadcastable(scale, x.shape))


@converts_extension("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    """ONNX Runtime puts this one in the standard domain."""
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=one_of(stash_type, "stash_type", 1))
    inverse = normalisation.inverse_root_mean_square(widened(x)[0], range(axis_of(axis, x.ndim), x.ndim), epsilon)
    return [y, ew.cast(inverse, float32)]


@converts("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    (wide,) = widened(x)
    distinct_axes = sorted({axis_of(axis, x.ndim) for axis in axes or range(x.ndim)})
    return ew.cast(normalisation.divide_by_deviation(wide, distinct_axes, epsilon), x.dtype)


@converts("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if x.ndim < 2 or size < 1:
        raise ShapeError(f"LRN needs channels and a positive size, but the shape is {list(x.shape)} and size is {size}")
    common_dtype("LRN", x, kinds=ew.FLOATS)
    return normalisation.local_response_normalise(x, size, alpha, beta, bias)
