"""Checks and views of operands, which composed operators and front ends share. `what` names the operand in errors."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVarTuple, cast

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.ir import sizes
from dynvm.ir.dtypes import bfloat16, float16, float32, float64, int64
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant, current, only_element, require
from dynvm.ops.conditions import between, broadcastable, broadcasts_to, same_shape
from dynvm.ops.primitive import axis_of, common_dtype
from dynvm.ops.reductions import reduce

Rest = ParamSpec("Rest")
Operands = TypeVarTuple("Operands")  # each a tensor, or None

LARGEST = {  # the largest finite number of each float that operators compute on
    float16: (2 - 2**-10) * 2.0**15,
    bfloat16: (2 - 2**-7) * 2.0**127,
    float32: (2 - 2**-23) * 2.0**127,
    float64: (2 - 2**-52) * 2.0**1023,
}


def ranked(x: Tensor, what: str, *ranks: int) -> Shape:
    """The shape of `x`, which must have one of `ranks`."""
    if x.ndim not in ranks:
        raise ShapeError(f"{what} has shape {list(x.shape)}, but must have rank {' or '.join(map(str, ranks))}")
    return x.shape


def shaped(x: Tensor, what: str, *shape: Size | None) -> Tensor:
    """`x`, checked to have `shape`, in which None is any size."""
    wanted = tuple(own if size is None else size for own, size in zip(ranked(x, what, len(shape)), shape))
    require(same_shape(x.shape, wanted), f"{what} has shape ", x.shape, ", but must have ", wanted)
    return views.with_shape(x, wanted)


def stretchable(x: Tensor, what: str, *shape: Size) -> Tensor:
    """`x` in the rank of `shape`, checked to broadcast to it."""
    require(broadcasts_to(x.shape, shape), f"{what} ", x.shape, " does not broadcast to ", shape)
    return views.with_shape(x, (1,) * (len(shape) - x.ndim) + x.shape)


def stretched(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to exactly `shape`."""
    return views.with_shape(views.expand(broadcastable(x, shape), current().facts.simplify_shape(shape)), shape)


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


def widened(*inputs: *Operands) -> tuple[*Operands]:
    """Floats of one dtype in at least float32, so that a composed operator rounds only once. None stays None."""
    dtype = common_dtype("the operator", *(x for x in inputs if isinstance(x, Tensor)), kinds=ew.FLOATS)
    wide = float32 if dtype.bits < 32 else dtype
    return cast(tuple[*Operands], tuple(ew.cast(x, wide) if isinstance(x, Tensor) else x for x in inputs))


def plus(x: Tensor, bias: Tensor | None, what: str = "the bias") -> Tensor:
    """`x` with a vector, if there is one, added along its last axis."""
    return x if bias is None else ew.add(x, shaped(bias, what, *x.shape[-1:]))


def vector(x: Tensor, length: int, what: str) -> Tensor:
    """`x`, of any rank, as a vector that must have this `length`."""
    require(sizes.equal(x.size, length), f"{what} must have {length} entries, but its shape is ", x.shape)
    return views.with_shape(x, (length,))


def entry(x: Tensor, position: int) -> Tensor:
    """One element of a vector, as a constant if it is one: exporters often join constants to computed numbers."""
    if x.data is not None:
        return constant(x.data[position], x.dtype)
    if isinstance(x.op, views.Concat):
        rest = position
        for part in x.inputs:
            if not isinstance(length := part.size, int):
                break
            if rest < length:
                return entry(part, rest)
            rest -= length
    return views.with_shape(views.narrow(x, 0, position, 1), ())


def in_floats(function: Callable[Concatenate[Tensor, Rest], Tensor]) -> Callable[Concatenate[Tensor, Rest], Tensor]:
    """`function`, which for integers computes in float64 and truncates its result."""

    def computed(x: Tensor, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Tensor:
        if x.dtype.is_float:
            return function(x, *args, **kwargs)
        return ew.cast(function(ew.cast(x, float64), *args, **kwargs), x.dtype)

    return computed


def as_rows(x: Tensor, axis: int) -> Tensor:
    """`x` with the axes from `axis` on made one."""
    axis = axis_of(axis, x.ndim)
    return views.with_shape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))


def refuse_inputs(**inputs: Tensor | None) -> None:
    for name, given in inputs.items():
        if given:
            raise UnsupportedError(f"the input {name} is not supported")


def checked_count(count: Size, what: str, least: int = 0) -> Size:
    """`count`, checked to be a size of at least `least`, and in a form whose bounds say so."""
    require(between(least, count, sizes.MAX_DIM), f"{what} cannot be ", count)
    return sizes.minimum(sizes.maximum(count, least), sizes.MAX_DIM)


def spatial_rank(x: Tensor, wanted: int | None = None) -> int:
    """How many axes follow the batch and the channels: at least one, or exactly `wanted`."""
    rank = x.ndim - 2
    if rank < 1 or wanted not in (None, rank):
        raise ShapeError(
            f"expected a batch, channels and {wanted or 'some'} more axes, but the shape is {list(x.shape)}"
        )
    return rank
