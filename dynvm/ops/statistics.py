"""Norms and moments, which are sums of a function of each element; and reducing axes that only the run knows."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dynvm.ir import sizes
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.axes import named, without
from dynvm.ops.builder import Tensor, scalar
from dynvm.ops.reductions import mean, reduce

Fold: TypeAlias = Callable[[Tensor, Sequence[int], bool], Tensor]  # takes the axes, and whether they stay with size 1


def sum_of_squares(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return reduce("add", ew.multiply(x, x), axes, keep)


def l1_norm(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return reduce("add", ew.absolute(x), axes, keep)


def l2_norm(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return ew.sqrt(sum_of_squares(x, axes, keep))


def log_sum(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return ew.log(reduce("add", x, axes, keep))


def variance(x: Tensor, axes: Sequence[int], keep: bool = True, correction: Size = 0) -> Tensor:
    """The sum of squared deviations, divided by their count less `correction`."""
    centred = ew.subtract(x, mean(x, axes))
    count = sizes.maximum(sizes.product(x.shape[axis] for axis in axes) - correction, 0)
    return ew.divide(sum_of_squares(centred, axes, keep), ew.cast(scalar(count), x.dtype))


def over_axes(fold: Fold, x: Tensor, axes: Shape, keep: bool) -> Tensor:
    """Apply `fold` over `axes`, which `checked_axes` gave and which need not be constant."""
    fixed = [axis for axis in axes if isinstance(axis, int)]
    if len(fixed) == len(axes):
        return fold(x, fixed, keep)
    # Each axis is viewed as two, one kept and one reduced, of which one has size 1.
    paired = []
    for is_reduced, size in zip(named(axes, x.ndim), x.shape):
        paired += [sizes.select(is_reduced, 1, size), sizes.select(is_reduced, size, 1)]
    folded = fold(views.with_shape(x, paired), range(1, 2 * x.ndim, 2), False)
    return folded if keep else views.with_shape(folded, without(x.shape, axes))
