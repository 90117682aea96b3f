"""Convolution and transposed convolution, in any number of dimensions.

The primitive keeps channels last, where they vectorize whatever the image's size or the stride. The functions take
channels first and transpose; between two convolutions those transposes cancel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, current, require
from dynvm.ops.conditions import all_at_least, same_shape
from dynvm.ops.padding import all_of, within
from dynvm.ops.primitive import ElementAt, FormulaOp, common_dtype, operator
from dynvm.shape_funcs.common import with_axis
from dynvm.shape_funcs.symbolic import Operand
from dynvm.shape_funcs.windows import window_count
from dynvm.te import compute as te


class Geometry(NamedTuple):
    """How a window moves over an image, with an entry for each spatial axis. `before` and `after` are the padding."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int = 1


@operator
class Conv(FormulaOp):
    """Of `x[batch, *image, channels]` with `weights[*window, channels // groups, filters]`.

    The output has `extents` places, the first of which starts `before` the image. Outside the image are zeros.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    extents: Shape
    groups: int = 1
    has_loops = True

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("convolution", *inputs, kinds=ew.NUMBERS)

    @script
    def shape(self, x: Operand, weights: Operand) -> Shape:
        channels = x.shape[-1]
        each, filters = weights.shape[-2:]
        assert channels == each * self.groups, (
            f"the input has {channels} channels, but the weights are for {each} in each of {self.groups} groups"
        )
        assert filters % self.groups == 0, f"{filters} filters cannot be shared among {self.groups} groups"
        return (x.shape[0], *self.extents, filters)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * out.size * product(inputs[1].shape[:-1])

    def is_pointwise(self, x: Shape, weights: Shape) -> bool:
        """Whether, for inputs of these shapes, each place of the output reads all channels of just the same place."""
        is_unpadded = set(self.before) == {0} and self.extents == x[1:-1]
        return self.groups == 1 and set(weights[:-2]) == {1} and set(self.strides) == {1} and is_unpadded

    def source(self, place: Sequence[Size], tap: Sequence[Size]) -> Shape:
        """Where in the image a tap of the window is, at one place of the output."""
        axes = zip(place, tap, self.strides, self.dilations, self.before)
        return tuple(at * stride + step * dilation - before for at, step, stride, dilation, before in axes)

    def compute(self, out: TensorType, x: KernelTensor, weights: KernelTensor) -> ElementAt:
        each, filters = weights.shape[-2:]

        def element(batch: Size, *index: Size) -> exprs.Expr:
            *place, own = index
            # The filter `own` reads the channels of its group, from `first` on.
            first = 0 if self.groups == 1 else own // (filters // self.groups) * each

            def tap(*step: Size) -> exprs.Expr:
                at = self.source(place, step)
                return exprs.choose(
                    all_of(list(map(within, at, x.shape[1:]))),
                    lambda: te.reduce("add", (each,), lambda c: x[batch, *at, first + c] * weights[*step, c, own]),
                    lambda: exprs.cast(0, out.dtype),
                )

            return te.reduce("add", weights.shape[:-2], tap)

        return element


@operator
class PhaseWeights(FormulaOp):
    """Some of the weights `[channels, filters // groups, *window]` of a transposed convolution, as those of a `Conv`.

    The outputs at one offset within the stride, a *phase*, are a plain convolution with some of the taps, reversed.
    Along each axis, so many `phases` in a row each have so many `taps`, which lie `steps` apart. Those of the first
    phase start at `firsts`. The result is `[*taps, channels // groups, groups, *phases, filters // groups]`.
    """

    phases: Shape
    taps: Shape
    firsts: Shape
    steps: tuple[int, ...]
    groups: int

    @script
    def shape(self, weights: Operand) -> Shape:
        channels, each = weights.shape[:2]
        assert channels % self.groups == 0, f"{channels} channels cannot be shared among {self.groups} groups"
        return (*self.taps, channels // self.groups, self.groups, *self.phases, each)

    def compute(self, out: TensorType, weights: KernelTensor) -> ElementAt:
        rank = len(self.steps)

        def element(*index: Size) -> exprs.Expr:
            taps = index[:rank]
            channel, group, *phases, own = index[rank:]
            axes = zip(self.firsts, phases, self.taps, taps, self.steps)
            at = (first + phase + (count - 1 - tap) * step for first, phase, count, tap, step in axes)
            return weights[group * out.shape[rank] + channel, own, *at]

        return element


class _Run(NamedTuple):
    """Neighbouring phases along one axis of a transposed convolution, which read the same places of the image."""

    phases: Size
    taps: Size
    first: Size  # the first phase's first tap
    step: int  # between the taps of a phase
    spacing: int  # between the places that they read
    lag: int  # how far back the first tap reads


def _runs(window: Size, stride: int, dilation: int) -> list[_Run]:
    """All the phases, in order. Filling up the shorter ones with zero weights would turn an infinity into NaN."""
    if dilation == 1:
        taps = window // stride
        longer = window % stride  # how many phases have one tap more
        runs = [_Run(longer, taps + 1, 0, stride, 1, 0), _Run(stride - longer, taps, longer, stride, 1, 0)]
        return [run for run in runs if run.phases != 0]
    common = math.gcd(stride, dilation)
    step = stride // common
    spacing = dilation // common
    runs = []
    for phase in range(0, stride, common):
        # Tap `t` reaches the phase `t * dilation % stride`. The modular inverse solves that for the first such tap.
        first = phase // common * pow(spacing, -1, step) % step
        taps = ceildiv(sizes.maximum(window - first, 0), step)
        runs.append(_Run(1, taps, first, step, spacing, first * dilation // stride))
        if common > 1:  # no tap reaches the phases between
            runs.append(_Run(common - 1, 0, 0, step, spacing, 0))
    return runs


def checked_bias(bias: Tensor, filters: Size) -> Tensor:
    require(
        same_shape(bias.shape, [filters]), "the bias has shape ", bias.shape, ", but there are ", filters, " filters"
    )
    return bias


def conv_for(x: Tensor, weights: Tensor, geometry: Geometry) -> Conv:
    """The operator for operands whose channels are still first."""
    strides, dilations, before, after, groups = geometry
    axes = zip(x.shape[2:], weights.shape[2:], strides, dilations, before, after)
    extents = tuple(current().infer(window_count, *axis) for axis in axes)
    return Conv(strides, dilations, before, extents, groups)


def filters_last(weights: Tensor) -> Tensor:
    """`weights[filters, channels, *window]` as `Conv` takes them."""
    return views.transpose(weights, (*range(2, weights.ndim), 1, 0))


def conv(x: Tensor, weights: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """Of `x[batch, channels, *image]` with `weights[filters, channels // groups, *window]`."""
    op = conv_for(x, weights, geometry)
    arranged = filters_last(weights)
    channels = weights.shape[1] * geometry.groups
    if isinstance(channels, int) and not isinstance(x.value.shape[1], int):
        # The weights fix the number of channels, which the tuned kernels need to know.
        current().infer(op.shape, views.move_axis(x, 1, -1).value.tensor_type, arranged.value.tensor_type)
        x = views.with_shape(x, with_axis(x.shape, 1, channels))
    y = apply(op, views.move_axis(x, 1, -1), arranged)
    if bias is not None:
        y = ew.add(y, checked_bias(bias, y.shape[-1]))
    return views.move_axis(y, -1, 1)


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
    rank = len(strides)
    each = weights.shape[1]  # filters in a group
    ones = (1,) * rank
    require(all_at_least(1, extents), "the output would have the sizes ", extents)
    # Each phase is computed at so many `places`, from `firsts` on, which together cover what is asked for.
    firsts = [skipped // stride for skipped, stride in zip(before, strides)]
    places = tuple(ceildiv(b + n, stride) - first for b, n, stride, first in zip(before, extents, strides, firsts))
    image = views.move_axis(x, 1, -1)
    if bias is not None:
        bias = views.with_shape(checked_bias(bias, groups * each), (groups, *ones, each))

    def convolve(*runs: _Run) -> Tensor:
        """`[batch, *places, groups, *phases, each]`, for one run along each of the first axes and all of the others."""
        if (axis := len(runs)) < rank:
            parts = [convolve(*runs, run) for run in _runs(weights.shape[2 + axis], strides[axis], dilations[axis])]
            return views.concat(parts, rank + 2 + axis) if len(parts) > 1 else parts[0]
        phases, taps, first_taps, steps, spacings, _ = zip(*runs)
        phased = apply(PhaseWeights(phases, taps, first_taps, steps, groups), weights)
        by_phase = phased.shape[rank + 1 :]
        reach = tuple(run.lag + (run.taps - 1) * run.spacing - first for run, first in zip(runs, firsts))
        filters = views.with_shape(phased, (*phased.shape[: rank + 1], product(by_phase)))
        y = apply(Conv(ones, spacings, reach, places, groups), image, filters)
        if bias is not None:
            y = ew.add(y, views.with_shape(views.expand(bias, by_phase), y.shape[-1:]))
        return views.with_shape(y, y.shape[:-1] + by_phase)

    # Interleave the phases with the places, then keep what was asked for.
    y = convolve()
    interleaved = [axis for place in range(1, rank + 1) for axis in (place, place + rank + 1)]
    y = views.transpose(y, (0, *interleaved, rank + 1, -1))
    y = views.with_shape(y, (x.shape[0], *(n * stride for n, stride in zip(places, strides)), groups * each))
    y = views.window(y, {n + 1: (before[n] % strides[n], 1, extents[n]) for n in range(rank)})
    return views.move_axis(y, -1, 1)
