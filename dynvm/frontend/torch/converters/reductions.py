"""Converters that fold axes, or run along one."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dynvm.frontend.torch.arguments import ordered, reduced_axes, takes_rank_0
from dynvm.frontend.torch.registry import Built, converts
from dynvm.frontend.torch.scalars import Scalar, as_tensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, statistics, views
from dynvm.ops.builder import Tensor, apply, require
from dynvm.ops.primitive import axis_of
from dynvm.ops.running import CumProd, CumSum, RunningPeak, log_cum_sum_exp, running_total

Dims: TypeAlias = int | Sequence[int] | None


@converts("sum", "sum.dim_IntList")
@takes_rank_0
def sum_(x: Tensor, dim: Dims = None, keepdim: bool = False, *, result: DType) -> Tensor:
    return reductions.reduce("max" if result is bool_ else "add", as_tensor(x, result), reduced_axes(x, dim), keepdim)


@converts("prod", "prod.dim_int")
@takes_rank_0
def prod(x: Tensor, dim: Dims = None, keepdim: bool = False, *, result: DType) -> Tensor:
    return reductions.reduce("min" if result is bool_ else "mul", as_tensor(x, result), reduced_axes(x, dim), keepdim)


@converts("mean", "mean.dim")
@takes_rank_0
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, result: DType) -> Tensor:
    return reductions.mean(as_tensor(x, result), reduced_axes(x, dim), keepdim)


@takes_rank_0
def _variance(x: Tensor, dim: Dims, correction: Scalar, keepdim: bool) -> Tensor:
    axes = reduced_axes(x, dim)
    count = as_tensor(sizes.product(x.shape[axis] for axis in axes), x.dtype)
    freedom = ew.maximum(ew.subtract(count, as_tensor(correction, x.dtype)), 0)
    return ew.divide(statistics.sum_of_squares(ew.subtract(x, reductions.mean(x, axes)), axes, keepdim), freedom)


def _spread(name: str, from_variance: Callable[[Tensor], Tensor], with_mean: bool) -> None:
    @converts(f"{name}.correction")
    def corrected(x: Tensor, dim: Dims, *, correction: Scalar | None, keepdim: bool) -> Built:
        spread = from_variance(_variance(x, dim, 1 if correction is None else correction, keepdim))
        return (spread, mean(x, dim, keepdim, result=x.dtype)) if with_mean else spread

    @converts(f"{name}.dim")
    def along(x: Tensor, dim: Dims, unbiased: bool, keepdim: bool) -> Built:
        return corrected(x, dim, correction=int(unbiased), keepdim=keepdim)

    @converts(name)
    def of_all(x: Tensor, unbiased: bool) -> Built:
        return along(x, None, unbiased, keepdim=False)


_spread("var", lambda variance: variance, with_mean=False)
_spread("var_mean", lambda variance: variance, with_mean=True)
_spread("std", ew.sqrt, with_mean=False)
_spread("std_mean", ew.sqrt, with_mean=True)


@converts("logsumexp")
@takes_rank_0
def logsumexp(x: Tensor, dim: Dims, keepdim: bool, *, result: DType) -> Tensor:
    return reductions.log_sum_exp(as_tensor(x, result), reduced_axes(x, dim), keepdim)


def _quantifier(name: str, combine: str) -> None:
    @converts(name, f"{name}.dim", f"{name}.dims")
    @takes_rank_0
    def convert(x: Tensor, dim: Dims = None, keepdim: bool = False, *, result: DType) -> Tensor:
        """Here alone, an empty list of dims means none."""
        axes = () if isinstance(dim, Sequence) and not dim else reduced_axes(x, dim)
        return ew.cast(reductions.reduce(combine, as_tensor(x, bool_), axes, keepdim), result)


def _extreme(combine: str) -> None:
    @converts(combine, f"a{combine}")
    @takes_rank_0
    def value(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        axes = reduced_axes(x, dim)
        for axis in axes:
            require(sizes.less(0, x.shape[axis]), f"an empty axis has no {combine}: axis {axis} of ", x.shape)
        return reductions.reduce(combine, x, axes, keepdim)

    @converts(f"arg{combine}")
    @takes_rank_0
    def place(x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        if dim is not None:
            return reductions.arg_extreme(combine, x, dim, keepdim)
        return views.with_shape(reductions.arg_extreme(combine, views.flat(x), 0), [1] * x.ndim if keepdim else [])

    @converts(f"{combine}.dim")
    def both(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        return value(x, dim, keepdim), place(x, dim, keepdim)

    @converts(f"cum{combine}")
    @takes_rank_0
    def running(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        places = apply(RunningPeak(axis_of(dim, x.ndim), largest=combine == "max"), ordered(x))
        return indexing.take_along(x, places, dim), places


_quantifier("any", "max")
_quantifier("all", "min")
_extreme("max")
_extreme("min")


@converts("cumsum")
@takes_rank_0
def cumsum(x: Tensor, dim: int, *, result: DType) -> Tensor:
    return running_total(CumSum, as_tensor(x, result), dim)


@converts("cumprod")
@takes_rank_0
def cumprod(x: Tensor, dim: int, *, result: DType) -> Tensor:
    return running_total(CumProd, as_tensor(x, result), dim)


converts("logcumsumexp", "_logcumsumexp")(takes_rank_0(log_cum_sum_exp))
