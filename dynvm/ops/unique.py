"""The distinct entries of a tensor, found by sorting. NaN counts as the largest."""

from typing import NamedTuple

from dynvm.errors import UnsupportedError
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType, bool_, int64, string, uint8
from dynvm.ir.sizes import Shape, product
from dynvm.ops import elementwise as ew
from dynvm.ops import strings, views
from dynvm.ops.builder import Tensor, apply, scalar
from dynvm.ops.compaction import argwhere
from dynvm.ops.creation import full, positions
from dynvm.ops.indexing import ScatterAlong, take
from dynvm.ops.padding import pad
from dynvm.ops.primitive import ScriptOp, axis_of, common_dtype, operator
from dynvm.ops.reductions import reduce
from dynvm.ops.running import CumSum
from dynvm.ops.sorting import sort, sort_key
from dynvm.shape_funcs.symbolic import Operand


@script
def _precedes(rows: KernelTensor, a: int, b: int) -> bool:
    """Whether row `a` comes before row `b` in dictionary order."""
    earlier = False
    for column in range(rows.shape[1]):
        own, other = sort_key(rows[a, column]), sort_key(rows[b, column])
        if own != other:
            earlier = own < other
            break
    return earlier


@operator
class OrderRows(ScriptOp):
    """The indices of the rows of a matrix, in dictionary order. Equal rows keep theirs."""

    def dtype(self, *inputs: HasDType) -> DType:
        common_dtype(self.title, *inputs, kinds=ew.NUMBERS)
        return int64

    @script
    def shape(self, rows: Operand) -> Shape:
        return rows.shape[:1]

    @script
    def kernel(self, rows: KernelTensor, out: KernelTensor) -> None:
        """A merge sort, from runs of one up."""
        count = out.size
        order, side, run = allocate((2, count), int64), 0, 1
        for i in range(count):
            order[0, i] = i
        while run < count:
            for pair in range((count + 2 * run - 1) // (2 * run)):
                start = 2 * run * pair
                middle, stop = min(start + run, count), min(start + 2 * run, count)
                left, right = start, middle
                for i in range(start, stop):
                    from_right = left == middle
                    if left < middle and right < stop:
                        from_right = _precedes(rows, order[side, right], order[side, left])
                    order[1 - side, i] = order[side, right if from_right else left]
                    left, right = left + 1 - int(from_right), right + int(from_right)
            side, run = 1 - side, 2 * run
        for i in range(count):
            out[i] = order[side, i]


class Distinct(NamedTuple):
    values: Tensor
    firsts: Tensor  # where each value first occurs
    inverse: Tensor  # which value each entry of the input is
    counts: Tensor


def _placed(values: Tensor, places: Tensor) -> Tensor:
    """The vector that has `values[i]` at `places[i]`, which is a permutation."""
    return apply(ScatterAlong(0), full(places.shape, 0, int64), places, values)


def opens_run(rows: Tensor, equal_nan: bool = True) -> Tensor:
    """For each row, whether it is the first or differs from the one before."""
    previous = pad(rows, (1, 0), (-1, 0))
    same = ew.equal(rows, previous)
    if rows.dtype.is_float and equal_nan:
        same = ew.bit_or(same, ew.bit_and(ew.is_nan(rows), ew.is_nan(previous)))
    return ew.bit_or(reduce("max", ew.bit_not(same), [1], keep=False), ew.equal(positions(rows.shape[:1], 0), 0))


def _slices_as_rows(x: Tensor, axis: int) -> Tensor:
    moved = views.move_axis(x, axis, 0)
    return views.with_shape(moved, (moved.shape[0], product(moved.shape[1:])))


def _runs_of(rows: Tensor, equal_nan: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Where each run of equal rows starts, which run each row is in, and how long each run is."""
    opens = opens_run(rows, equal_nan)
    starts = views.flat(argwhere(opens))
    ends = pad(starts, [-1], [1], value=scalar(rows.shape[0]))
    return starts, ew.subtract(apply(CumSum(0), ew.cast(opens, int64)), 1), ew.subtract(ends, starts)


def _sortable(x: Tensor, ascending: bool) -> Tensor:
    """Numbers that are equal where the elements of `x` are, and if `ascending` also in their order."""
    if x.dtype is string and ascending:
        raise UnsupportedError("strings cannot be sorted\n  hint: Unique takes them with sorted = 0")
    if x.dtype is string:
        return strings.codes(x)
    return ew.cast(x, uint8) if x.dtype is bool_ else x


def unique(x: Tensor, axis: int | None = None, ascending: bool = True, equal_nan: bool = True) -> Distinct:
    """The distinct slices along `axis`, or else elements; if not `ascending`, in the order that they first occur.

    Unless `equal_nan`, each NaN is a value of its own.
    """
    x, axis = (views.flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))
    rows = _slices_as_rows(_sortable(x, ascending), axis)
    order = sort(views.flat(rows))[1] if x.ndim == 1 else apply(OrderRows(), rows)
    starts, runs, counts = _runs_of(take(rows, order, 0), equal_nan)
    firsts = take(order, starts, 0)
    if not ascending:
        firsts, by_first = sort(firsts)
        counts, runs = take(counts, by_first, 0), take(_placed(positions(starts.shape, 0), by_first), runs, 0)
    return Distinct(take(x, firsts, axis), firsts, _placed(runs, order), counts)


def unique_consecutive(x: Tensor, axis: int) -> Distinct:
    """One slice along `axis` for each run of equal ones. Each NaN is a value of its own."""
    starts, runs, counts = _runs_of(_slices_as_rows(x, axis), equal_nan=False)
    return Distinct(take(x, starts, axis), starts, runs, counts)
