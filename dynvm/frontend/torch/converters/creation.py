"""Converters that make a tensor from numbers, or from another in a new dtype."""

from collections.abc import Sequence

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.arguments import promoted
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Operand, Scalar, as_size, as_tensor, own_dtype
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, float64
from dynvm.ir.sizes import Size
from dynvm.ops import creation, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, current, require, scalar
from dynvm.ops.operands import stretched


@converts("to.dtype", "to.device", "to.dtype_layout", "_to_copy", "to.other", "type_as")
def to(x: Tensor, other: Tensor | None = None, *, result: DType) -> Tensor:
    """A cast to a 16-bit float rounds, though arithmetic on them does not."""
    converted = as_tensor(x, result)
    return current().settle(converted) if result.is_half and x.dtype is not result else converted


@converts("copy")
def copy(x: Tensor, src: Operand) -> Tensor:
    return stretched(to(as_tensor(src), result=x.dtype), x.shape)


@converts("full")
def full(size: Sequence[Size], fill_value: Operand, *, result: DType) -> Tensor:
    return views.expand(as_tensor(fill_value, result), size)


@converts("full_like", "fill.Scalar", "fill.Tensor")
def full_like(x: Tensor, fill_value: Operand, *, result: DType) -> Tensor:
    return full(x.shape, fill_value, result=result)


@converts("new_full")
def new_full(x: Tensor, size: Sequence[Size], fill_value: Scalar, *, result: DType) -> Tensor:
    return full(size, fill_value, result=result)


@converts("scalar_tensor")
def scalar_tensor(value: Scalar, *, result: DType) -> Tensor:
    return as_tensor(value, result)


def _filled_with(value: int, name: str, overload: str = "default") -> None:
    @converts(f"{name}.{overload}")
    def of_size(size: Sequence[Size], *, result: DType) -> Tensor:
        return full(size, value, result=result)

    @converts(f"{name}_like")
    def like(x: Tensor, *, result: DType) -> Tensor:
        return full(x.shape, value, result=result)

    @converts(f"new_{name}")
    def new(x: Tensor, size: Sequence[Size], *, result: DType) -> Tensor:
        return full(size, value, result=result)


_filled_with(0, "zeros")
_filled_with(1, "ones")
_filled_with(0, "empty", "memory_format")


@converts("empty_strided", "empty_permuted")
def empty_strided(size: Sequence[Size], order: Sequence[Size], *, result: DType) -> Tensor:
    return full(size, 0, result=result)


@converts("arange")
def arange_to(end: Scalar, *, result: DType) -> Tensor:
    return arange(0, end, result=result)


@converts("arange.start", "arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar = 1, *, result: DType) -> Tensor:
    limits = [int(x) if isinstance(x, float) and x.is_integer() and abs(x) < 2**53 else x for x in (start, end, step)]
    if any(own_dtype(x).is_float for x in limits):
        if not result.is_float:
            raise UnsupportedError(f"a range of {result} needs limits that are integers")
        return ew.cast(creation.arange(*promoted(*limits, to=float64)), result)
    first, last, stride = map(as_size, limits)
    require(sizes.truth(stride), "the step of a range cannot be 0")
    count = sizes.maximum(-((first - last) // stride), 0)
    values = creation.positions([count], 0)
    values = values if stride == 1 else ew.multiply(values, scalar(stride))
    return ew.cast(values if first == 0 else ew.add(values, scalar(first)), result)


@converts("eye", "eye.m")
def eye(n: Size, m: Size | None = None, *, result: DType) -> Tensor:
    return creation.eye(n, n if m is None else m, result)


@converts("tril")
def tril(x: Tensor, diagonal: Size) -> Tensor:
    return creation.trilu(x, scalar(diagonal), upper=False)


@converts("triu")
def triu(x: Tensor, diagonal: Size) -> Tensor:
    return creation.trilu(x, scalar(diagonal), upper=True)
