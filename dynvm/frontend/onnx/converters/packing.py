"""Converters for codes that are packed into words."""

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, dtype_for, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64, uint8, uint32
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant, only_element, require
from dynvm.ops.padding import pad
from dynvm.ops.primitive import axis_of
from dynvm.ops.reductions import reduce


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if radix is None and group_size is None and bits is not None and 1 <= bits <= 8:
        return 1 << bits, 1, bits
    if bits is None and radix and group_size and 2 <= radix <= 256 and 0 < group_size < 63:
        if radix**group_size < 1 << 63:
            return radix, group_size, (radix**group_size - 1).bit_length()
    raise ModelError("give either bits, from 1 to 8, or a radix from 2 to 256 and a group_size whose power fits int64")


def from_digits(digits: Tensor, radix: int, count: int) -> Tensor:
    """Each `count` digits along the last axis as one number. The first is the lowest, and missing ones are 0."""
    *rows, length = digits.shape
    whole = sizes.ceildiv(length, count)
    padded = pad(ew.cast(digits, int64), [0] * digits.ndim, [0] * len(rows) + [whole * count - length])
    worth = constant([radix**place for place in range(count)], int64)
    return reduce("add", ew.multiply(views.with_shape(padded, (*rows, whole, count)), worth), [-1], keep=False)


def _to_digits(numbers: Tensor, radix: int, count: int) -> Tensor:
    """The inverse of `from_digits`."""
    each = views.unsqueeze(ew.cast(numbers, int64), [-1])
    if radix == 2:
        digits = ew.bit_and(ew.shift_right(each, constant(range(count), int64)), 1)
    else:
        digits = ew.modulo(ew.divide(each, constant([radix**place for place in range(count)], int64)), radix)
    return views.with_shape(digits, (*numbers.shape[:-1], numbers.shape[-1] * count))


@converts("Pack")
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = uint8.code,
) -> Tensor:
    one_of(x.dtype, "the input's dtype", uint8)
    word = one_of(dtype_for(output_type), "output_type", uint8, uint32)
    radix, group_size, bits = _grouping(bits, radix, group_size)
    groups = from_digits(views.move_axis(x, axis_of(axis, x.ndim), -1), radix, group_size)
    return views.move_axis(ew.cast(from_digits(_to_digits(groups, 2, bits), 2, word.bits), word), -1, axis)


@converts("Unpack")
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    word = one_of(x.dtype, "the input's dtype", uint8, uint32)
    radix, group_size, bits = _grouping(bits, radix, group_size)
    words, codes, last = views.move_axis(x, axis_of(axis, x.ndim), -1), only_element(count), x.ndim - 1
    require(sizes.less_equal(0, codes), "count is ", codes, ", but cannot be negative")
    used = sizes.ceildiv(codes, group_size) * bits
    have, need = words.shape[-1], sizes.ceildiv(used, word.bits)
    require(sizes.equal(have, need), "a count of ", codes, " takes ", need, " words, but there are ", have)
    groups = from_digits(views.narrow(_to_digits(words, 2, word.bits), last, 0, used), 2, bits)
    return views.move_axis(
        ew.cast(views.narrow(_to_digits(groups, radix, group_size), last, 0, codes), uint8), -1, axis
    )
