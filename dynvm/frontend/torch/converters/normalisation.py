"""Converters for normalisations. Each computes in at least float32, and its weights may have another dtype."""

from collections.abc import Sequence

import numpy as np

from dynvm.errors import ModelError
from dynvm.frontend.torch.layers import affine, last_axes, layer_norm, widened
from dynvm.frontend.torch.registry import converts
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import normalisation, reductions, statistics, views
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.operands import shaped


def _by_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    """A vector in a shape that broadcasts along axis 1 of `x`."""
    if values is None:
        return None
    channels = ew.cast(shaped(values, "a vector for the channels", x.shape[1]), x.dtype.wide)
    return views.unsqueeze(channels, range(1, x.ndim - 1))


converts("layer_norm")(layer_norm)


@converts("native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    return layer_norm(x, shape, weight, bias, eps), *normalisation.statistics(x, last_axes(x, shape), eps)


@converts("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[Size], weight: Tensor | None, eps: float | None) -> Tensor:
    epsilon = float(np.finfo(x.dtype.wide.numpy).eps) if eps is None else eps
    return ew.cast(affine(normalisation.rms_normalise(widened(x), last_axes(x, shape), epsilon), weight, None), x.dtype)


@converts("group_norm")
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, cudnn_enabled: bool = True
) -> Tensor:
    y = views.with_shape(normalisation.standardise(normalisation.in_groups(widened(x), groups), [2], eps), x.shape)
    return ew.cast(affine(y, _by_channel(weight, x), _by_channel(bias, x)), x.dtype)


@converts("native_group_norm")
def native_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    saved = normalisation.statistics(normalisation.in_groups(x, groups), [2], eps)
    return group_norm(x, groups, weight, bias, eps), *(views.squeeze(each, [2]) for each in saved)


@converts("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Tensor:
    """A node that updates its running statistics is functionalised, and so never comes here."""
    if x.shape == (0,):  # PyTorch lets an empty input lack the channels.
        return x
    scale, shift, centre, variance = (_by_channel(each, x) for each in (weight, bias, running_mean, running_var))
    if training:
        y = normalisation.standardise(widened(x), [0, *range(2, x.ndim)], eps)
        return ew.cast(affine(y, scale, shift), x.dtype)
    if centre is None or variance is None:
        raise ModelError("outside training, batch normalisation needs running statistics")
    scale, shift = scale or constant(1, x.dtype.wide), shift or constant(0, x.dtype.wide)
    return ew.cast(normalisation.batch_normalise(widened(x), scale, shift, centre, variance, eps), x.dtype)


@converts("native_batch_norm")
def native_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """It also gives the batch's mean and inverse deviation, which outside training are empty."""
    y = batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    if not training:
        return y, constant([], x.dtype), constant([], x.dtype)
    return y, *map(views.flat, normalisation.statistics(x, [0, *range(2, x.ndim)], eps))


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return native_batch_norm(x, weight, bias, None, None, training, momentum, eps)


@converts("_native_batch_norm_legit_no_training")
def batch_norm_no_training(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@converts("_native_batch_norm_legit_functional")
def batch_norm_functional(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """The results of `native_batch_norm`, and then the new running statistics. The running variance is unbiased."""
    results = native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    if not training:
        return *results, mean, variance

    def updated(running: Tensor, own: Tensor) -> Tensor:
        own = ew.cast(views.flat(own), running.dtype)
        return ew.add(ew.multiply(running, 1 - momentum), ew.multiply(own, momentum))

    axes = [0, *range(2, x.ndim)]
    own_variance = statistics.variance(widened(x), axes, correction=1)
    return *results, updated(mean, reductions.mean(widened(x), axes)), updated(variance, own_variance)


@converts("instance_norm")
def instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps)
    y = normalisation.standardise(widened(x), range(2, x.ndim), eps)
    return ew.cast(affine(y, _by_channel(weight, x), _by_channel(bias, x)), x.dtype)
