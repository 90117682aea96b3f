"""topk and sort. Equal elements keep their order, so ties go to the lower index, and NaN counts as the largest.

Elements are compared as signed integer keys, among which the largest always comes first.
"""

from typing import Any

from dynvm.hybrid.intrinsics import allocate, bitcast, cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType, dtype_of, int32, int64
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.elementwise import NUMBERS
from dynvm.ops.primitive import ScriptOp, axis_of, common_dtype, operator
from dynvm.ops.views import move_axis
from dynvm.shape_funcs.symbolic import Operand

_FEW = 192  # keys, up to which comparing every pair in vectors beats a radix sort
_LOW = (1 << 31) - 1


def key_type(dtype: Any) -> DType:
    return int64 if dtype_of(dtype).bits > 32 else int32


@script
def sort_key(value: Any, largest: bool = True) -> Any:
    dtype, keys = dtype_of(value.dtype), key_type(value.dtype)
    if dtype.is_float:
        bits = bitcast(value + 0.0, keys)  # which makes the two zeros one
        key = keys.highest if value != value else bits ^ (bits >> keys.bits - 1 & keys.highest)
    else:
        key = cast(value, keys) ^ (keys.lowest if dtype.kind == "uint" and dtype.bits == keys.bits else 0)
    return key if largest else ~key


@script
def sort_descending(keys: Any, order: Any, count: Any) -> Any:
    """Sort the first `count` of `keys[0]`, and `order[0]` with them. Tells which row of `order` has the result."""
    if count <= _FEW:
        for i in vectorize(count):
            own, rank = keys[0, i], cast(0, int32)
            for j in range(count):
                other = keys[0, j]
                rank += cast((other > own) | (other == own) & (cast(j, int32) < cast(i, int32)), int32)
            order[1, rank] = order[0, i]
        return 1
    side, differing = 0, cast(0, keys.dtype)
    for i in vectorize(count):
        differing |= keys[0, i] ^ keys[0, 0]
    flip, places = dtype_of(keys.dtype).highest, allocate((256,), int64)
    for shift in range(0, dtype_of(keys.dtype).bits, 8):
        if differing >> shift & 255:
            for digit in vectorize(256):
                places[digit] = 0
            for i in range(count):
                places[(keys[side, i] ^ flip) >> cast(shift, keys.dtype) & 255] += 1
            total = 0
            for digit in range(256):
                places[digit], total = total, total + places[digit]
            for i in range(count):
                key = keys[side, i]
                digit = (key ^ flip) >> cast(shift, keys.dtype) & 255
                place = places[digit]
                places[digit] = place + 1
                keys[1 - side, place], order[1 - side, place] = key, order[side, i]
            side = 1 - side
    return side


@script
def _threshold(row: Any, k: Any, groups: Any, largest: bool, tops: Any) -> Any:
    """A key that at least `k` elements reach, and usually few more: about the kth of the peaks of `groups` groups.

    Each stretch of the row has one element of each group. Its largest key is put in `tops`.
    """
    dtype = key_type(row.dtype)
    peaks = allocate((groups,), dtype)
    for j in vectorize(groups):
        peaks[j] = dtype.lowest
    for stretch in range(tops.size):
        top = cast(dtype.lowest, dtype)
        for j in vectorize(min(groups, row.size - stretch * groups)):
            key = sort_key(row[stretch * groups + j], largest)
            peaks[j] = max(peaks[j], key)
            top = max(top, key)
        tops[stretch] = top
    low, high = peaks[0], peaks[0]
    for j in vectorize(groups):
        low = min(low, peaks[j])
        high = max(high, peaks[j])
    while low < high:
        middle, reached = (low | high) - ((low ^ high) >> 1), 0
        for j in vectorize(groups):
            reached += int(peaks[j] >= middle)
        if reached < k:
            high = middle - 1
        else:
            low = middle
            if reached <= k + k // 16:
                break
    return low


@operator
class TopK(ScriptOp):
    """The `k` largest or smallest along the last axis, in order, and their indices."""

    k: Size
    largest: bool = True

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return common_dtype("topk", *inputs, kinds=NUMBERS), int64

    @script
    def shape(self, x: Operand) -> Shape:
        assert 0 <= self.k <= x.shape[-1], f"topk cannot take k = {self.k} from an axis of size {x.shape[-1]}"
        return x.shape[:-1] + (self.k,), x.shape[:-1] + (self.k,)

    @script
    def kernel(self, x: KernelTensor, values: KernelTensor, indices: KernelTensor) -> None:
        if values.size == 0:
            return
        count, n, k = product(x.shape[:-1]), x.shape[-1], self.k
        rows, best, places = x.reshape(count, n), values.reshape(count, k), indices.reshape(count, k)
        if key_type(x.dtype) is int32 and k * (n + 64) <= 2048:
            for i in parallel(count, cost=k * (n // 4 + 30)):
                self.extract(rows[i], best[i], places[i])
        else:
            for i in parallel(count, cost=n // 2 + 50 * k + 500):
                self.filter_and_sort(rows[i], best[i], places[i])

    @script
    def extract(self, row: Any, best: Any, places: Any) -> None:
        """For few elements: find the maximum `k` times, among words that hold the key above the index."""
        words, ceiling = allocate((row.size,), int64), int64.highest
        for j in vectorize(row.size):
            words[j] = int(sort_key(row[j], self.largest)) << 32 | _LOW - j
        for rank in range(self.k):
            peak = int64.lowest
            for j in vectorize(row.size):
                word = words[j]
                peak = max(peak, word if word < ceiling else int64.lowest)
            ceiling, at = peak, _LOW - (peak & _LOW)
            best[rank], places[rank] = row[at], at

    @script
    def filter_and_sort(self, row: Any, best: Any, places: Any) -> None:
        dtype, groups = key_type(row.dtype), 64 * ceildiv(2 * self.k, 64)
        tops, is_long = allocate((ceildiv(row.size, groups),), dtype), row.size >= 2 * groups
        floor = _threshold(row, self.k, groups, self.largest, tops) if is_long else dtype.lowest
        keys, order, count = allocate((2, row.size), dtype), allocate((2, row.size), int64), 0
        for stretch in range(tops.size):
            if not is_long or tops[stretch] >= floor:  # so most of a long row is read only once
                for j in vectorize(min(groups, row.size - stretch * groups)):
                    at = stretch * groups + j
                    if sort_key(row[at], self.largest) >= floor:
                        keys[0, count], order[0, count] = sort_key(row[at], self.largest), at
                        count += 1
        side = sort_descending(keys, order, count)
        for rank in range(self.k):
            best[rank], places[rank] = row[order[side, rank]], order[side, rank]


def top_k(x: Tensor, k: Size, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    values, indices = apply(TopK(k, largest), move_axis(x, axis, -1))
    return move_axis(values, -1, axis), move_axis(indices, -1, axis)


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """A stable sort: the elements in order, and where each came from."""
    return top_k(x, x.shape[axis_of(axis, x.ndim)], axis, descending)
