"""topk and sort. Equal elements keep their order, so ties go to the lower index, and NaN counts as the largest.

Elements are compared as signed integer keys, among which the largest always comes first.
"""

from dynvm.hybrid.intrinsics import allocate, bitcast, cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType, dtype_of, int32, int64
from dynvm.ir.exprs import Expr
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.elementwise import NUMBERS
from dynvm.ops.primitive import ScriptOp, axis_of, common_dtype, operator
from dynvm.ops.views import move_axis
from dynvm.shape_funcs.symbolic import Operand

# Up to this many keys, comparing every pair in vectors beats a radix sort.
_MOST_RANKED_BY_PAIRS = 192
DIGIT_BITS = 8
_DIGITS = 1 << DIGIT_BITS


def key_type(dtype: DType) -> DType:
    return int64 if dtype_of(dtype).bits > 32 else int32


@script
def sort_key(value: Expr, largest: bool = True) -> Expr:
    """A signed integer that is the larger, the earlier `value` comes."""
    dtype = dtype_of(value.dtype)
    keys = key_type(dtype)
    if dtype.is_float:
        # Adding zero makes the two zeros one. A negative float's bits grow as it falls, so all but the sign flip.
        bits = bitcast(value + 0.0, keys)
        key = keys.highest if value != value else bits ^ ((bits >> (keys.bits - 1)) & keys.highest)
    else:
        would_wrap = dtype.kind == "uint" and dtype.bits == keys.bits
        key = cast(value, keys) ^ (keys.lowest if would_wrap else 0)
    return key if largest else ~key


@script
def sort_descending(keys: KernelTensor, order: KernelTensor, count: Size) -> int:
    """Sort the first `count` of `order[0]` by falling `keys[0]`, stably.

    Both have a second row as scratch. The result says which row of `order` is the sorted one.
    """
    if count <= _MOST_RANKED_BY_PAIRS:
        _rank_by_pairs(keys, order, count)
        return 1
    return _radix_sort(keys, order, count)


@script
def _rank_by_pairs(keys: KernelTensor, order: KernelTensor, count: Size) -> None:
    """An element's place in `order[1]` is the number of those that come before it."""
    for i in vectorize(count):
        own = keys[0, i]
        rank = cast(0, int32)
        for j in range(count):
            other = keys[0, j]
            # It comes before if its key is larger, or if that is equal and its index is lower.
            rank += cast((other > own) | ((other == own) & (cast(j, int32) < cast(i, int32))), int32)
        order[1, rank] = order[0, i]


@script
def _radix_sort(keys: KernelTensor, order: KernelTensor, count: Size) -> int:
    """Sort by one digit at a time, the lowest first, from one row into the other. The result is the last row filled."""
    side = 0
    differing_bits = cast(0, keys.dtype)
    for i in vectorize(count):
        differing_bits |= keys[0, i] ^ keys[0, 0]
    # With all but the sign flipped, rising unsigned digits are falling signed keys.
    flip = dtype_of(keys.dtype).highest
    places = allocate((_DIGITS,), int64)
    for shift in range(0, dtype_of(keys.dtype).bits, DIGIT_BITS):
        # A digit on which all the keys agree would move nothing.
        if (differing_bits >> shift) & (_DIGITS - 1):
            for digit in vectorize(_DIGITS):
                places[digit] = 0
            for i in range(count):
                places[((keys[side, i] ^ flip) >> cast(shift, keys.dtype)) & (_DIGITS - 1)] += 1
            # The count of each digit becomes the place of its first key.
            total = 0
            for digit in range(_DIGITS):
                places[digit], total = total, total + places[digit]
            for i in range(count):
                key = keys[side, i]
                digit = ((key ^ flip) >> cast(shift, keys.dtype)) & (_DIGITS - 1)
                place = places[digit]
                places[digit] = place + 1
                keys[1 - side, place], order[1 - side, place] = key, order[side, i]
            side = 1 - side
    return side


@operator
class TopK(ScriptOp):
    """The `k` largest or smallest along the last axis, in order, and their indices."""

    k: Size
    largest: bool = True

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return common_dtype("topk", *inputs, kinds=NUMBERS), int64

    @script
    def shape(self, x: Operand) -> tuple[Shape, Shape]:
        assert 0 <= self.k <= x.shape[-1], f"topk cannot take k = {self.k} from an axis of size {x.shape[-1]}"
        return x.shape[:-1] + (self.k,), x.shape[:-1] + (self.k,)

    @script
    def kernel(self, x: KernelTensor, values: KernelTensor, indices: KernelTensor) -> None:
        """Sort each whole row, and keep its start."""
        if values.size == 0:
            return
        count = product(x.shape[:-1])
        length = x.shape[-1]
        rows = x.reshape(count, length)
        best = values.reshape(count, self.k)
        places = indices.reshape(count, self.k)
        for i in parallel(count):
            keys = allocate((2, length), key_type(x.dtype))
            order = allocate((2, length), int64)
            for j in range(length):
                keys[0, j] = sort_key(rows[i, j], self.largest)
                order[0, j] = j
            side = sort_descending(keys, order, length)
            for rank in range(self.k):
                index = order[side, rank]
                best[i, rank] = rows[i, index]
                places[i, rank] = index


def top_k(x: Tensor, k: Size, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    values, indices = apply(TopK(k, largest), move_axis(x, axis, -1))
    return move_axis(values, -1, axis), move_axis(indices, -1, axis)


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """A stable sort: the elements in order, and where each came from."""
    return top_k(x, x.shape[axis_of(axis, x.ndim)], axis, descending)
