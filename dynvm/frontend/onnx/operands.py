"""Checks and views of operands, for converters that compose an operator from many."""

from typing import Any

from dynvm.errors import ModelError, ShapeError
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, int64
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, only_element, require
from dynvm.ops.primitive import common_dtype
from dynvm.ops.reductions import reduce


def ranked(x: Tensor, what: str, *ranks: int) -> Shape:
    """The shape of `x`, which must have one of `ranks`."""
    if x.ndim not in ranks:
        raise ShapeError(f"{what} has shape {list(x.shape)}, but must have rank {' or '.join(map(str, ranks))}")
    return x.shape


def shaped(x: Tensor, what: str, *shape: Size | None) -> Tensor:
    """`x`, checked to have `shape`, in which None is any size."""
    wanted = tuple(own if size is None else size for own, size in zip(ranked(x, what, len(shape)), shape))
    require(
        sizes.minimum(1, *map(sizes.equal, x.shape, wanted)), f"{what} has shape ", x.shape, ", but must have ", wanted
    )
    return views.with_shape(x, wanted)


def stretchable(x: Tensor, what: str, *shape: Size) -> Tensor:
    """`x` in the rank of `shape`, checked to broadcast to it."""
    own = (1,) * (len(shape) - x.ndim) + x.shape
    fits = (sizes.maximum(sizes.equal(n, full), sizes.equal(n, 1)) for n, full in zip(own, shape))
    require(sizes.minimum(int(x.ndim <= len(shape)), *fits), f"{what} ", x.shape, " does not broadcast to ", shape)
    return views.with_shape(x, own)


def bounded(x: Tensor, what: str, highest: Size) -> Tensor:
    """`x` as int64, checked to lie from 0 to `highest`."""
    common_dtype(what, x, kinds="int uint")
    x = ew.cast(x, int64)
    least, most = (only_element(reduce(combine, x, range(x.ndim))) for combine in ("min", "max"))
    fits = sizes.minimum(sizes.less_equal(0, least), sizes.less_equal(most, highest))
    require(fits, f"{what} runs from ", least, " to ", most, ", but must lie between 0 and ", highest)
    return x


def positive(value: int, what: str) -> int:
    if value < 1:
        raise ModelError(f"{what} is {value}, but must be at least 1")
    return value


def widened(*inputs: Tensor | None) -> list[Any]:
    """Floats of one dtype in at least float32, so that a composed operator rounds only once. None stays None."""
    dtype = common_dtype("the operator", *filter(None, inputs), kinds=ew.FLOATS)
    return [x and ew.cast(x, float32 if dtype.bits < 32 else dtype) for x in inputs]


def plus(x: Tensor, bias: Tensor | None, what: str = "the bias") -> Tensor:
    """`x` with a vector, if there is one, added along its last axis."""
    return x if bias is None else ew.add(x, shaped(bias, what, *x.shape[-1:]))


def pick(x: Tensor, axis: int, at: Size) -> Tensor:
    return views.squeeze(views.narrow(x, axis, at, 1), [axis])
