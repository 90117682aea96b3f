"""Converters that take numbers out of tensors, and for what a program asserts of them."""

import operator

from torch.fx import Node

from dynvm.frontend.torch import scalars
from dynvm.frontend.torch.registry import converts, name_of
from dynvm.frontend.torch.scalars import Operand, as_condition
from dynvm.ir import sizes
from dynvm.ir.sizes import MAX_VALUE, Size
from dynvm.ops.builder import Tensor, require

converts("item", "_local_scalar_dense")(scalars.item)


def _says_two_boxes_are_kept(condition: object) -> bool:
    """torchvision declares that `nms` keeps at least 2 boxes, which is untrue, and export asserts what is declared."""
    match condition:
        case Node(target=operator.ge, args=(Node(args=(Node() as measured, 0)), 2)):
            return name_of(measured.target) == "torchvision.nms.default"
    return False


@converts("_assert_scalar", "_assert_async", "_assert_async.msg")
def assert_(condition: Operand, message: str = "an assertion failed", *, node: Node) -> None:
    if not _says_two_boxes_are_kept(node.args[0]):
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
