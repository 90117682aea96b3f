"""The layers of neural networks, with PyTorch's layouts and argument names."""

from __future__ import annotations

from typing import TypeAlias

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.python.arrays import Array, ArrayLike, as_tensor, floating, promoted
from dynvm.frontend.python.integers import described, fixed
from dynvm.frontend.python.tracing import library
from dynvm.ir import sizes
from dynvm.ir.sizes import Shape
from dynvm.ops import activations, convolution, pooling, reductions, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.conditions import all_at_least, same_shape
from dynvm.ops.gelu import gelu as gelu_of
from dynvm.ops.normalisation import standardise
from dynvm.shape_funcs.windows import same_padding, transposed_extent

Pair: TypeAlias = "int | tuple[int, int]"


@library
def relu(x: ArrayLike) -> Array:
    """`maximum(x, 0)`."""
    return Array(activations.relu(as_tensor(x)))


@library
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    return Array(activations.leaky_relu(*promoted(x, negative_slope)))


@library
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    return Array(ew.sigmoid(floating(x)))


@library
def erf(x: ArrayLike) -> Array:
    """The error function."""
    return Array(ew.erf(floating(x)))


@library
def gelu(x: ArrayLike, approximate: str = "none") -> Array:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with `approximate="tanh"` its usual approximation."""
    if approximate not in ("none", "tanh"):
        raise ModelError(f'approximate must be "none" or "tanh", not {described(approximate)}')
    return Array(gelu_of(floating(x), approximate == "tanh"))


@library
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`exp(x)`, scaled to sum to 1 along `axis`. Large inputs do not overflow."""
    return Array(reductions.softmax(floating(x), fixed(axis, "axis")))


@library
def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """The logarithm of `softmax`, accurate where that is tiny."""
    return Array(reductions.log_softmax(floating(x), fixed(axis, "axis")))


@library
def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Array:
    """Give the last axis mean 0 and variance 1, then multiply by `weight` and add `bias`."""
    if (not isinstance(eps, (int, float)) and getattr(eps, "shape", None) != ()) or not float(eps) >= 0:
        raise ModelError(f"eps must be a number that is at least 0, not {described(eps)}")
    y = standardise(floating(x), [-1], float(eps))
    for name, combine, term in ("weight", ew.multiply, weight), ("bias", ew.add, bias):
        if term is not None:
            y, other = promoted(Array(y), term)
            fits = same_shape(other.shape, y.shape[-1:])
            require(fits, f"the {name} has shape ", other.shape, ", but the last axis has size ", y.shape[-1])
            y = combine(y, other)
    return Array(y)


def _per_axis(given: Pair, rank: int, name: str, least: int, hint: str = "") -> tuple[int, ...]:
    values = tuple(fixed(each, name) for each in (given if isinstance(given, (tuple, list)) else [given] * rank))
    if len(values) != rank:
        raise ModelError(f"{name} must be one integer, or one for each of the {rank} spatial axes, not {given}")
    if min(values) < least:
        problem = f"{name} must be at least {least}, not {given}"
        raise ModelError(f"{problem}\n  hint: {hint}" if hint else problem)
    return values


def _geometry(rank: int, stride: Pair, dilation: Pair) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (
        _per_axis(stride, rank, "stride", 1, "a stride of 1 visits every place"),
        _per_axis(dilation, rank, "dilation", 1, "a dilation of 1 leaves no gaps in the window"),
    )


def _batched(x: Tensor, rank: int) -> Tensor:
    if x.ndim not in (rank + 1, rank + 2):
        axes = "channels, " + ("length" if rank == 1 else "height, width")
        raise ShapeError(f"the input must be [batch, {axes}] or [{axes}], not {list(x.shape)}")
    return views.unsqueeze(x, [0] if x.ndim == rank + 1 else [])


def _like(y: Tensor, x: ArrayLike) -> Array:
    """The result, with a batch axis only if `x` has one."""
    return Array(views.squeeze(y, [0] if as_tensor(x).ndim < y.ndim else []))


def _filter_operands(
    rank: int, x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    image, filters, *offsets = promoted(x, weight, *([] if bias is None else [bias]))
    if filters.ndim != rank + 2:
        raise ShapeError(f"the weight must have {rank + 2} axes, but its shape is {list(filters.shape)}")
    require(all_at_least(1, filters.shape[2:]), "the window is empty: ", filters.shape[2:])
    return _batched(image, rank), filters, offsets[0] if offsets else None


def _conv(
    rank: int,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
) -> Array:
    strides, dilations = _geometry(rank, stride, dilation)
    (count,) = _per_axis(fixed(groups, "groups"), 1, "groups", 1)
    image, filters, offsets = _filter_operands(rank, x, weight, bias)
    before: Shape
    after: Shape
    if not isinstance(padding, str) or padding == "valid":
        before = after = _per_axis(0 if isinstance(padding, str) else padding, rank, "padding", 0)
    elif padding != "same":
        raise ModelError(f'padding must be integers, "valid" or "same", not {padding!r}')
    elif max(strides) > 1:
        raise ModelError(f'padding="same" needs a stride of 1, not {stride}')
    else:
        axes = zip(filters.shape[2:], strides, dilations)
        before, after = zip(*(current().infer(same_padding, 1, *axis, True) for axis in axes))
    geometry = convolution.Geometry(strides, dilations, before, after, count)
    return _like(convolution.conv(image, filters, offsets, geometry), x)


@library
def conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: int = 1,
    padding: int | str = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Array:
    """Convolve `x[batch, channels, length]` with `weight[filters, channels // groups, window]`."""
    return _conv(1, x, weight, bias, stride, padding, dilation, groups)


@library
def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Array:
    """Convolve `x[batch, channels, height, width]` with `weight[filters, channels // groups, *window]`.

    The batch axis may be left out. `padding` may also be "valid" or "same".
    """
    return _conv(2, x, weight, bias, stride, padding, dilation, groups)


@library
def conv_transpose2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Array:
    """The transpose of `conv2d`, with `weight[channels, filters // groups, *window]`."""
    strides, dilations = _geometry(2, stride, dilation)
    margins, extras = _per_axis(padding, 2, "padding", 0), _per_axis(output_padding, 2, "output_padding", 0)
    (count,) = _per_axis(fixed(groups, "groups"), 1, "groups", 1)
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations)):
        raise ModelError(f"output_padding must be less than the stride or the dilation, not {output_padding}")
    image, filters, offsets = _filter_operands(2, x, weight, bias)
    channels = image.shape[1], filters.shape[0]
    require(sizes.equal(*channels), "the input has ", channels[0], " channels, but the weight is for ", channels[1])
    axes = zip(image.shape[2:], filters.shape[2:], strides, dilations, extras)
    extents = tuple(transposed_extent(*axis) - 2 * margin for axis, margin in zip(axes, margins))
    return _like(convolution.conv_transpose(image, filters, offsets, strides, dilations, margins, extents, count), x)


def _windows(kernel_size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil: bool) -> pooling.Windows:
    window = _per_axis(kernel_size, 2, "kernel_size", 1)
    margins = _per_axis(padding, 2, "padding", 0)
    strides, dilations = _geometry(2, kernel_size if stride is None else stride, dilation)
    if any(2 * margin > size for margin, size in zip(margins, window)):
        raise ModelError(f"padding must be at most half of kernel_size, but they are {padding} and {kernel_size}")
    return pooling.Windows(window, strides, dilations, margins, margins, bool(ceil))


@library
def max_pool2d(
    x: ArrayLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest element in each window of `x[batch, channels, height, width]`. The stride defaults to the window."""
    image = as_tensor(x)
    windows = _windows(kernel_size, stride, padding, dilation, ceil_mode)
    return _like(pooling.max_pool(_batched(image, 2), windows), Array(image))


@library
def avg_pool2d(
    x: ArrayLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window of `x[batch, channels, height, width]`. The stride defaults to the window."""
    image = floating(x)
    windows = _windows(kernel_size, stride, padding, 1, ceil_mode)
    return _like(pooling.average_pool(_batched(image, 2), windows, bool(count_include_pad)), Array(image))
