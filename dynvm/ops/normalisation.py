"""Normalisations. Layer, RMS, instance and group normalisation are all `Normalise` between views and an affine map."""

from collections.abc import Sequence
from typing import NamedTuple

from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, float32
from dynvm.ir.sizes import Shape
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant, require
from dynvm.ops.composite import CompositeOp
from dynvm.ops.pooling import Pool
from dynvm.ops.primitive import Primitive, axes_of, common_dtype, operator
from dynvm.ops.reductions import mean, reduce
from dynvm.shape_funcs.common import with_axis
from dynvm.shape_funcs.symbolic import Operand


@operator
class Normalise(CompositeOp):
    """Divide by the root of `epsilon` plus the mean square over `axes`. If `centres`, first subtract the mean."""

    axes: tuple[int, ...]
    epsilon: float
    centres: bool

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("normalisation", *inputs, kinds=ew.FLOATS)

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return Normalise(tuple(sorted(map(order.index, self.axes))), self.epsilon, self.centres)

    def decompose(self, x: Tensor) -> Tensor:
        if self.centres:
            x = ew.subtract(x, mean(x, self.axes))
        return ew.multiply(x, inverse_root_mean_square(x, self.axes, self.epsilon))


def standardise(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """`x` with mean 0 and variance 1 over `axes`."""
    return apply(Normalise(tuple(sorted(axes_of(axes, x.ndim))), epsilon, centres=True), x)


def rms_normalise(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """`x` with a mean square of 1 over `axes`."""
    return apply(Normalise(tuple(sorted(axes_of(axes, x.ndim))), epsilon, centres=False), x)


def in_groups(x: Tensor, groups: int) -> Tensor:
    """`x[batch, channels, ...]` as `[batch, groups, rest]`, where a group is a run of channels."""
    require(sizes.equal(x.shape[1] % groups, 0), "the channels of ", x.shape, f" do not make {groups} groups")
    return views.with_shape(x, (x.shape[0], groups, x.shape[1] // groups * sizes.product(x.shape[2:])))


def inverse_root_mean_square(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return ew.divide(1, ew.sqrt(ew.add(mean(ew.multiply(x, x), axes), epsilon)))


class Statistics(NamedTuple):
    mean: Tensor
    inverse_deviation: Tensor


def statistics(x: Tensor, axes: Sequence[int], epsilon: float) -> Statistics:
    """What `standardise` subtracts and multiplies by. These are the nodes that it expands to, so they are shared."""
    centre = mean(x, axes)
    return Statistics(centre, inverse_root_mean_square(ew.subtract(x, centre), axes, epsilon))


def mean_and_variance(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    centre = mean(x, axes)
    centred = ew.subtract(x, centre)
    return centre, mean(ew.multiply(centred, centred), axes)


def divide_by_deviation(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """As `standardise`, but `epsilon` is added to the deviation and not to the variance."""
    centre, variance = mean_and_variance(x, axes)
    return ew.divide(ew.subtract(x, centre), ew.add(ew.sqrt(variance), epsilon))


def batch_normalise(x: Tensor, scale: Tensor, bias: Tensor, centre: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """With given statistics it is one product and one sum, which a convolution before it can absorb."""
    factor = ew.divide(scale, ew.sqrt(ew.add(variance, epsilon)))
    return ew.add(ew.multiply(x, factor), ew.subtract(bias, ew.multiply(centre, factor)))


def lp_normalise(x: Tensor, axis: int, order: int) -> Tensor:
    """`x` with a norm of 1 along `axis`, or 0 where the norm is 0. The `order` is 1 or 2."""
    if order == 1:
        norm = reduce("add", ew.absolute(x), [axis])
    else:
        norm = ew.sqrt(reduce("add", ew.multiply(x, x), [axis]))
    return ew.where(ew.equal(norm, 0), 0, ew.divide(x, norm))


def local_response_normalise(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """Divide by `(bias + alpha * the mean square of size neighbouring channels) ** beta`. Channels are axis 1."""
    wide = x if x.dtype.bits >= 32 else ew.cast(x, float32)
    ones = (1,) * x.ndim
    zeros = (0,) * x.ndim
    # The padding makes one window too many, so that there is one even without channels.
    before = with_axis(zeros, 1, (size - 1) // 2)
    after = with_axis(zeros, 1, size // 2 + 1)
    sums = apply(Pool("sum", with_axis(ones, 1, size), ones, ones, before, after), ew.multiply(wide, wide))
    energy = ew.add(ew.multiply(views.narrow(sums, 1, 0, x.shape[1]), alpha / size), bias)
    if bias > 0 and alpha >= 0 and beta:  # The energy is positive, and a logarithm is quicker than a power.
        return ew.cast(ew.multiply(wide, ew.exp(ew.multiply(ew.log(energy), -beta))), x.dtype)
    return ew.cast(ew.divide(wide, ew.power(energy, constant(beta, wide.dtype))), x.dtype)
