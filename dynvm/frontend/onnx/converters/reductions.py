"""Converters for reductions and running totals."""

import functools

from dynvm.frontend.onnx.registry import converts
from dynvm.frontend.onnx.shape_arguments import ListArgument, set_of_axes
from dynvm.ops import reductions, running, statistics
from dynvm.ops.builder import Tensor, only_element
from dynvm.ops.operands import in_floats
from dynvm.ops.running import CumProd, CumSum, Running
from dynvm.ops.statistics import Fold


def _reduction(op_type: str, fold: Fold) -> None:
    @converts(op_type)
    def convert(
        x: Tensor, axes: ListArgument | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = () if axes is None else set_of_axes(axes, x.ndim)
        if len(chosen) == x.ndim or not (chosen or noop_with_empty_axes):
            chosen = tuple(range(x.ndim))
        return statistics.over_axes(fold, x, chosen, bool(keepdims))


_reduction("ReduceSum", functools.partial(reductions.reduce, "add"))
_reduction("ReduceProd", functools.partial(reductions.reduce, "mul"))
_reduction("ReduceMax", functools.partial(reductions.reduce, "max"))
_reduction("ReduceMin", functools.partial(reductions.reduce, "min"))
_reduction("ReduceMean", functools.partial(reductions.mean, zero_if_empty=True))
_reduction("ReduceL1", statistics.l1_norm)
_reduction("ReduceSumSquare", statistics.sum_of_squares)
_reduction("ReduceL2", in_floats(statistics.l2_norm))
_reduction("ReduceLogSum", in_floats(statistics.log_sum))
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
        return running.running_total(scan, x, only_element(axis), bool(exclusive), bool(reverse))


_running("CumSum", CumSum)
_running("CumProd", CumProd)


@converts("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return running.log_cum_sum_exp(x, axis)
