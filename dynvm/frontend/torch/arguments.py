"""PyTorch's conventions for arguments, which the converters share: type promotion, dims and indices."""

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar, cast

import torch

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.scalars import Operand, as_tensor, own_dtype
from dynvm.frontend.torch.tensors import dtype_for, torch_dtype
from dynvm.ir.dtypes import DType, bool_, float32, uint8
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor
from dynvm.ops.primitive import axes_of

Rest = ParamSpec("Rest")
Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype is not bool_)


def _promote(a: DType, b: DType) -> DType:
    return a if a is b else dtype_for(torch.promote_types(torch_dtype(a), torch_dtype(b)))


def common_type(*operands: Operand) -> DType:
    """As `torch.result_type`: tensors of rank 0, and after them numbers, count only if their category is higher."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    numbers = [own_dtype(x) for x in operands if not isinstance(x, Tensor)]
    tiers = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [float32 if dtype.is_float else dtype for dtype in numbers],
    )
    return max((functools.reduce(_promote, tier) for tier in tiers if tier), key=_category)


def promoted(*operands: Operand, to: DType | None = None) -> list[Tensor]:
    """The operands in one dtype, by default their common one."""
    dtype = to or common_type(*operands)
    return [as_tensor(x, dtype) for x in operands]


def ordered(x: Tensor) -> Tensor:
    """`x`, with bools as numbers that can be compared and sorted."""
    return ew.cast(x, uint8) if x.dtype is bool_ else x


def reduced_axes(x: Tensor, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """No dims means all."""
    dims = [dim] if isinstance(dim, int) else dim
    return axes_of(dims or range(x.ndim), x.ndim)


def only_first_result(node: torch.fx.Node) -> None:
    """For an operator whose other results serve only its gradient."""
    if any(user.args[1] != 0 and user.users for user in node.users):
        raise UnsupportedError(f"only the first result of {node.target} is supported")


def takes_rank_0(converter: Callable[Concatenate[Tensor, Rest], Result]) -> Callable[Concatenate[Tensor, Rest], Result]:
    """PyTorch lets the dims 0 and -1 name an axis of size 1 in a tensor that has none. The results have none either."""

    @functools.wraps(converter)
    def convert(x: Tensor, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        if x.ndim:
            return converter(x, *args, **kwargs)
        results = converter(views.flat(x), *args, **kwargs)
        if isinstance(results, Tensor):
            return cast(Result, views.reshape(results, ()))
        return cast(Result, tuple(views.reshape(each, ()) for each in results))

    return convert
