"""Converters for reductions and running totals."""

import functools
import math
from collections.abc import Callable
from typing import Any

from dynvm.frontend.onnx.registry import converts
from dynvm.frontend.onnx.shape_arguments import around, checked_axes, named, set_of_axes, without
from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import reductions, views
from dynvm.ops.builder import Tensor, apply, constant, only_element, scalar
from dynvm.ops.looping import FOREVER, Step, loop
from dynvm.ops.operands import in_floats, widened
from dynvm.ops.padding import pad
from dynvm.ops.primitive import axis_of
from dynvm.ops.running import CumProd, CumSum, Running


def _reduction(op_type: str, fold: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @converts(op_type)
    def convert(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen: Any = () if axes is None else set_of_axes(axes, x.ndim)
        if len(chosen) == x.ndim or not (chosen or noop_with_empty_axes):
            chosen = range(x.ndim)
        if all(isinstance(axis, int) for axis in chosen):
            return fold(x, list(chosen), bool(keepdims))
        # Each axis is viewed as two, one kept and one reduced, of which one has size 1.
        pairs = [
            (sizes.select(gone, 1, n), sizes.select(gone, n, 1)) for gone, n in zip(named(chosen, x.ndim), x.shape)
        ]
        folded = fold(views.with_shape(x, sum(pairs, ())), list(range(1, 2 * x.ndim, 2)), False)
        return folded if keepdims else views.with_shape(folded, without(x.shape, chosen))


_sum = functools.partial(reductions.reduce, "add")
_reduction("ReduceSum", _sum)
_reduction("ReduceProd", functools.partial(reductions.reduce, "mul"))
_reduction("ReduceMax", functools.partial(reductions.reduce, "max"))
_reduction("ReduceMin", functools.partial(reductions.reduce, "min"))
_reduction("ReduceMean", functools.partial(reductions.mean, zero_if_empty=True))
_reduction("ReduceL1", lambda x, *how: _sum(ew.absolute(x), *how))
_reduction("ReduceSumSquare", lambda x, *how: _sum(ew.multiply(x, x), *how))
_reduction("ReduceL2", in_floats(lambda x, *how: ew.sqrt(_sum(ew.multiply(x, x), *how))))
_reduction("ReduceLogSum", in_floats(lambda x, *how: ew.log(_sum(x, *how))))
_reduction("ReduceLogSumExp", in_floats(reductions.log_sum_exp))


def _arg_extreme(op_type: str, combine: str) -> None:
    @converts(op_type)
    def convert(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        return reductions.arg_extreme(combine, x, axis, bool(keepdims), bool(select_last_index))


_arg_extreme("ArgMax", "max")
_arg_extreme("ArgMin", "min")


def _running(op_type: str, scan: type[Running]) -> None:
    @converts(op_type)
    def convert(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        (along,) = checked_axes((only_element(axis),), x.ndim)
        if isinstance(along, int):
            return apply(scan(along, bool(exclusive), bool(reverse)), x)
        lines = views.with_shape(x, around(x.shape, along))
        return views.with_shape(apply(scan(1, bool(exclusive), bool(reverse)), lines), x.shape)


_running("CumSum", CumSum)
_running("CumProd", CumProd)


@converts("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    """Each round doubles how far back the sums reach, so rounding errors grow only with the logarithm of the length."""
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis]

    def doubling(_: Size, state: list[Tensor]) -> Step:
        sums, reach = state[0], sizes.minimum(sizes.maximum(only_element(state[1]), 0), length)
        before, nothing = [reach * (other == axis) for other in range(x.ndim)], constant(-math.inf, sums.dtype)
        earlier = pad(views.narrow(sums, axis, 0, length - reach), before, [0] * x.ndim, value=nothing)
        high, low = ew.maximum(sums, earlier), ew.minimum(sums, earlier)
        gap = ew.where(ew.equal(high, low), 0, ew.subtract(low, high))  # equal infinities would give NaN
        return Step([ew.add(high, ew.softplus(gap)), scalar(2 * reach)], [], sizes.less(2 * reach, length))

    return ew.cast(loop(FOREVER, [*widened(x), scalar(1)], doubling).state[0], x.dtype)
