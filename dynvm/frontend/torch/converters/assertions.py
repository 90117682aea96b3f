"""Converters that take numbers out of tensors, and for what a program asserts of them."""

from dynvm.frontend.torch import scalars
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Operand, as_condition
from dynvm.ir import sizes
from dynvm.ir.sizes import MAX_VALUE, Size
from dynvm.ops.builder import Tensor, require

converts("item", "_local_scalar_dense")(scalars.item)


@converts("_assert_scalar", "_assert_async", "_assert_async.msg")
def assert_(condition: Operand, message: str = "an assertion failed") -> None:
    require(as_condition(condition), message)


@converts("sym_constrain_range")
def constrain_range(size: Size, *, min: int | None, max: int | None) -> None:
    if min is not None and min > -MAX_VALUE:
        require(sizes.less_equal(min, size), size, f" must be at least {min}")
    if max is not None and max < MAX_VALUE:
        require(sizes.less_equal(size, max), size, f" must be at most {max}")


@converts("sym_constrain_range_for_size")
def constrain_size(size: Size, *, min: int | None, max: int | None) -> None:
    constrain_range(size, min=min or 0, max=max)


@converts("_assert_tensor_metadata")
def assert_metadata(x: Tensor, size: object, stride: object) -> None:
    """Export asserts a tensor's dtype and device before each cast. Dtypes are static here, and there is one device."""
