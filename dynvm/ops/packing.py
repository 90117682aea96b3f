"""Small unsigned codes, packed into words. The first code is always the lowest."""

import functools
from typing import NamedTuple

import numpy as np

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, int32, int64, uint8
from dynvm.ir.exprs import Expr
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant, require
from dynvm.ops.indexing import take
from dynvm.ops.padding import pad
from dynvm.ops.primitive import axis_of
from dynvm.ops.reductions import reduce


class Grouping(NamedTuple):
    """So many `codes` are the digits of one number in base `radix`, which takes as few bits as it can."""

    radix: int
    codes: int = 1

    @property
    def bits(self) -> int:
        return (self.radix**self.codes - 1).bit_length()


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


def bit_fields(packed: Tensor, bits: int) -> Tensor:
    """The codes in each row of a matrix of bytes, for a number of `bits` that divides 8."""
    fields = ew.shift_right(views.unsqueeze(packed, [2]), constant(range(0, 8, bits), uint8))
    return views.with_shape(ew.bit_and(fields, 2**bits - 1), (packed.shape[0], packed.shape[1] * (8 // bits)))


def bit_field(row: KernelTensor, position: Size, bits: int) -> Expr:
    """One element of a row of `bit_fields`, as int32, for a kernel."""
    per_byte = 8 // bits
    shift = exprs.cast(position % per_byte * bits, int32)
    return exprs.cast(row[position // per_byte], int32) >> shift & (1 << bits) - 1


def _joined(fields: list[Tensor], bits: int) -> Tensor:
    """Bytes, from a tensor for each of their fields. No step has more elements than the last, so constants fold."""
    return functools.reduce(ew.bit_or, (ew.shift_left(field, place * bits) for place, field in enumerate(fields)))


def pack_fields(codes: Tensor, bits: int, width: int) -> Tensor:
    """The inverse of `bit_fields`, padded with zeros to rows of `width` bytes."""
    per_byte = 8 // bits
    padded = pad(codes, [0, 0], [0, width * per_byte - codes.shape[1]])
    return _joined([views.window(padded, {1: (place, per_byte, width)}) for place in range(per_byte)], bits)


def take_fields(packed: Tensor, positions: np.ndarray, bits: int) -> Tensor:
    """The codes at some `positions` of each row of bytes, packed again."""
    per_byte = 8 // bits

    def picked(at: np.ndarray) -> Tensor:
        holders = take(packed, constant(at // per_byte, int64), 1)
        return ew.bit_and(ew.shift_right(holders, constant(at % per_byte * bits, uint8)), 2**bits - 1)

    whole = np.pad(positions, (0, -len(positions) % per_byte))
    return _joined([picked(whole[place::per_byte]) for place in range(per_byte)], bits)


def pack(codes: Tensor, grouping: Grouping, word: DType, axis: int = -1) -> Tensor:
    """The groups of `codes` along `axis` as one stream of bits, cut into words."""
    groups = from_digits(views.move_axis(codes, axis_of(axis, codes.ndim), -1), grouping.radix, grouping.codes)
    stream = _to_digits(groups, 2, grouping.bits)
    return views.move_axis(ew.cast(from_digits(stream, 2, word.bits), word), -1, axis)


def unpack(words: Tensor, grouping: Grouping, count: Size, axis: int = -1) -> Tensor:
    """The inverse of `pack`, for `count` codes. They are uint8."""
    last = words.ndim - 1
    words = views.move_axis(words, axis_of(axis, words.ndim), last)
    require(sizes.less_equal(0, count), "count is ", count, ", but cannot be negative")
    used_bits = sizes.ceildiv(count, grouping.codes) * grouping.bits
    have = words.shape[last]
    need = sizes.ceildiv(used_bits, words.dtype.bits)
    require(sizes.equal(have, need), "a count of ", count, " takes ", need, " words, but there are ", have)
    stream = views.narrow(_to_digits(words, 2, words.dtype.bits), last, 0, used_bits)
    groups = from_digits(stream, 2, grouping.bits)
    codes = views.narrow(_to_digits(groups, grouping.radix, grouping.codes), last, 0, count)
    return views.move_axis(ew.cast(codes, uint8), last, axis)
