"""Converters for comparisons, for logic on bools and bits, and for choosing by a condition."""

import math
from collections.abc import Callable

from dynvm.frontend.torch.arguments import ordered, promoted
from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import Operand, as_tensor
from dynvm.ir.dtypes import DType, bool_
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor
from dynvm.ops.creation import full


def _comparison(name: str, compare: Callable[[Tensor, Tensor], Tensor]) -> None:
    @converts(f"{name}.Tensor", f"{name}.Scalar")
    def convert(x: Operand, other: Operand) -> Tensor:
        a, b = promoted(x, other)
        if a.dtype.is_narrow:  # A number is rounded as the tensor's elements were, or the two could never be equal.
            a, b = ew.rounded_to(a, a.dtype), ew.rounded_to(b, b.dtype)
        return compare(ordered(a), ordered(b))


def _bitwise(function: ew.Elementwise, name: str, operator: str) -> None:
    @converts(*(f"{each}.{overload}" for each in (name, operator) for overload in ("Tensor", "Scalar")))
    def convert(x: Operand, other: Operand, *, result: DType) -> Tensor:
        return function(*promoted(x, other, to=result))


def _logical(function: ew.Elementwise, name: str) -> None:
    @converts(name)
    def convert(*operands: Tensor) -> Tensor:
        return function(*promoted(*operands, to=bool_))


_comparison("eq", ew.equal)
_comparison("ne", lambda a, b: ew.bit_not(ew.equal(a, b)))
_comparison("lt", ew.less)
_comparison("le", ew.less_equal)
_comparison("gt", lambda a, b: ew.less(b, a))
_comparison("ge", lambda a, b: ew.less_equal(b, a))
_bitwise(ew.bit_and, "bitwise_and", "__and__")
_bitwise(ew.bit_or, "bitwise_or", "__or__")
_bitwise(ew.bit_xor, "bitwise_xor", "__xor__")
_logical(ew.bit_and, "logical_and")
_logical(ew.bit_or, "logical_or")
_logical(ew.bit_xor, "logical_xor")
_logical(ew.bit_not, "logical_not")
converts("bitwise_not")(ew.bit_not)


@converts("bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar", "__lshift__.Tensor", "__lshift__.Scalar")
def left_shift(x: Tensor, other: Operand, *, result: DType) -> Tensor:
    return ew.shift_left(*promoted(x, other, to=result))


@converts("bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar", "__rshift__.Tensor", "__rshift__.Scalar")
def right_shift(x: Tensor, other: Operand, *, result: DType) -> Tensor:
    return ew.shift_right(*promoted(x, other, to=result))


@converts("isnan")
def isnan(x: Tensor) -> Tensor:
    return ew.is_nan(x) if x.dtype.is_float else full(x.shape, False, bool_)


@converts("isinf")
def isinf(x: Tensor) -> Tensor:
    return ew.is_infinite(x) if x.dtype.is_float else full(x.shape, False, bool_)


@converts("isfinite")
def isfinite(x: Tensor) -> Tensor:
    return ew.less(ew.absolute(x), math.inf) if x.dtype.is_float else full(x.shape, True, bool_)


@converts("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(condition: Tensor, x: Operand, other: Operand, *, result: DType) -> Tensor:
    return ew.where(as_tensor(condition, bool_), *promoted(x, other, to=result))


@converts("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(mask, value, x, result=x.dtype)
