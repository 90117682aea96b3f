"""Convolution and transposed convolution, in any number of dimensions.

The primitive keeps channels last, where they vectorize whatever the image's size or the stride. The functions take
channels first and transpose; between two convolutions those transposes cancel.
"""

from collections.abc import Sequence
from typing import Any

from dynvm.hybrid import tensors
from dynvm.hybrid.script import script
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, current, require
from dynvm.ops.conditions import (
    all_at_least,
    same_shape,
)
from dynvm.ops.padding import all_of, within
from dynvm.ops.primitive import Primitive, common_dtype, operator
from dynvm.shape_funcs.windows import window_count
from dynvm.te import compute as te


@operator
class Conv(Primitive):
    """Of `x[batch, *image, channels]` with `weights[*window, channels // groups, filters]`.

    The output has `extents` places, the first of which starts `before` the image. Outside the image are zeros.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    extents: Shape
    groups: int = 1
    has_loops = True

    def dtype(self, *inputs: Any) -> DType:
        return common_dtype("convolution", *inputs, kinds=ew.NUMBERS)

    @script
    def shape(self, x: Any, weights: Any) -> Any:
        channels, (each, filters) = x.shape[-1], weights.shape[-2:]
        assert channels == each * self.groups, (
            f"the input has {channels} channels, but the weights are for {each} in each of {self.groups} groups"
        )
        assert filters % self.groups == 0, f"{filters} filters cannot be shared among {self.groups} groups"
        return (x.shape[0], *self.extents, filters)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * out.size * product(inputs[1].shape[:-1])

    def source(self, place: Sequence[Any], tap: Sequence[Any]) -> Any:
        """Where in the image a tap of the window is, at one place of the output."""
        axes = zip(place, tap, self.strides, self.dilations, self.before)
        return tuple(at * stride + step * dilation - before for at, step, stride, dilation, before in axes)

    def compute(self, out: TensorType, x: tensors.Tensor, weights: tensors.Tensor) -> Any:
        each, filters = weights.shape[-2:]

        def element(batch: Size, *index: Size) -> Any:
            *place, own = index
            first = 0 if self.groups == 1 else own // (filters // self.groups) * each

            def tap(*step: Size) -> Any:
                at = self.source(place, step)
                return exprs.choose(
                    all_of(list(map(within, at, x.shape[1:]))),
                    lambda: te.reduce("add", (each,), lambda c: x[batch, *at, first + c] * weights[*step, c, own]),
                    lambda: exprs.cast(0, out.dtype),
                )

            return te.reduce("add", weights.shape[:-2], tap)

        return element


@operator
class PhaseWeights(Primitive):
    """The weights `[channels, filters // groups, *window]` of a transposed convolution, as those of a `Conv`.

    The outputs at one offset within the stride, a *phase*, are a plain convolution with some of the taps, reversed.
    The result is `[*taps, channels // groups, groups, *phases, filters // groups]`. A phase with fewer taps than
    the others gets zeros for the rest, so an infinite input gives NaN a little beyond its window.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    @script
    def shape(self, weights: Any) -> Any:
        channels, each, *window = weights.shape
        assert channels % self.groups == 0, f"{channels} channels cannot be shared among {self.groups} groups"
        taps = tuple(ceildiv(d * (size - 1) + 1, s) for size, s, d in zip(window, self.strides, self.dilations))
        return (*taps, channels // self.groups, self.groups, *self.strides, each)

    def compute(self, out: TensorType, weights: tensors.Tensor) -> Any:
        rank = len(self.strides)

        def element(*index: Size) -> Any:
            taps, (channel, group), (*phases, own) = index[:rank], index[rank : rank + 2], index[rank + 2 :]
            offsets = [(n - 1 - tap) * s + phase for n, tap, s, phase in zip(out.shape, taps, self.strides, phases)]
            at = [offset // dilation for offset, dilation in zip(offsets, self.dilations)]
            on_tap = (sizes.equal(offset % dilation, 0) for offset, dilation in zip(offsets, self.dilations))
            return exprs.choose(
                sizes.minimum(*on_tap, *map(sizes.less, at, weights.shape[2:])),
                lambda: weights[group * out.shape[rank] + channel, own, *at],
                lambda: exprs.cast(0, out.dtype),
            )

        return element


def _checked_bias(bias: Tensor, filters: Size) -> Tensor:
    require(
        same_shape(bias.shape, [filters]), "the bias has shape ", bias.shape, ", but there are ", filters, " filters"
    )
    return bias


def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    padding: tuple[Shape, Shape],
    groups: int = 1,
) -> Tensor:
    """Of `x[batch, channels, *image]` with `weights[filters, channels // groups, *window]`."""
    axes = zip(x.shape[2:], weights.shape[2:], strides, dilations, *padding)
    extents = tuple(current().infer(window_count, *axis) for axis in axes)
    arranged = views.transpose(weights, (*range(2, x.ndim), 1, 0))
    y = apply(Conv(strides, dilations, padding[0], extents, groups), views.move_axis(x, 1, -1), arranged)
    return views.move_axis(y if bias is None else ew.add(y, _checked_bias(bias, y.shape[-1])), -1, 1)


def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    before: Shape,
    extents: Shape,
    groups: int = 1,
) -> Tensor:
    """With `weights[channels, filters // groups, *window]`: `extents` places of the result, leaving out `before`."""
    rank, each, ones = len(strides), weights.shape[1], (1,) * len(strides)
    require(all_at_least(1, extents), "the output would have the sizes ", extents)
    phased = apply(PhaseWeights(strides, dilations, groups), weights)
    taps, by_phase = phased.shape[:rank], phased.shape[rank + 1 :]
    firsts = [skipped // stride for skipped, stride in zip(before, strides)]
    places = tuple(ceildiv(b + n, stride) - first for b, n, stride, first in zip(before, extents, strides, firsts))
    op = Conv(ones, ones, tuple(n - 1 - first for n, first in zip(taps, firsts)), places, groups)
    y = apply(op, views.move_axis(x, 1, -1), views.with_shape(phased, (*phased.shape[: rank + 1], product(by_phase))))
    if bias is not None:
        spread = views.expand(views.with_shape(_checked_bias(bias, groups * each), (groups, *ones, each)), by_phase)
        y = ew.add(y, views.with_shape(spread, y.shape[-1:]))
    # Interleave the phases with the places, then keep what was asked for.
    y, batch = views.with_shape(y, y.shape[:-1] + by_phase), y.shape[0]
    y = views.transpose(y, (0, *(axis for n in range(1, rank + 1) for axis in (n, n + rank + 1)), rank + 1, -1))
    y = views.with_shape(y, (batch, *(n * stride for n, stride in zip(places, strides)), groups * each))
    y = views.window(y, {n + 1: (before[n] % strides[n], 1, extents[n]) for n in range(rank)})
    return views.move_axis(y, -1, 1)
