"""Pooling: a window slides along every axis. On those of the batch and the channels, it has size 1."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import attrs

from dynvm.errors import ModelError, ShapeError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import as_index, ravel, unravel
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant, require
from dynvm.ops.conditions import all_at_least
from dynvm.ops.creation import full
from dynvm.ops.elementwise import FLOATS, NUMBERS
from dynvm.ops.indexing import scatter_nd
from dynvm.ops.operands import shaped
from dynvm.ops.padding import all_of, within
from dynvm.ops.primitive import ElementAt, FormulaOp, Primitive, common_dtype, operator, reordered
from dynvm.ops.reductions import reduce
from dynvm.shape_funcs.symbolic import Operand
from dynvm.shape_funcs.windows import lenient_window_count, window_count
from dynvm.te import compute as te

# A window of up to so many elements is written out without a loop. That covers 2 by 2 and 3 by 3, the common ones.
_UNROLLED = 9
# A window with more taps along one axis skips its padding, which costs index arithmetic. The limit is an estimate.
_LONG = 256


@operator
class Pool(FormulaOp):
    """The "max", "sum" or "mean" of each window, leaving out the padding; a "padded_mean" counts it as zeros.

    With `ceil` the last window may overhang the padding, and if `lenient` so may the only one, on an axis that is
    shorter than the window. What it overhangs is never counted.
    """

    statistic: str
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    ceil: bool = False
    lenient: bool = False
    has_loops = True

    @property
    def title(self) -> str:
        return f"{self.statistic}_pool"

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype(self.title, *inputs, kinds=NUMBERS if self.statistic in ("max", "sum") else FLOATS)

    def geometry(self, axis: int) -> tuple[int, int, int, Size, Size]:
        return self.window[axis], self.strides[axis], self.dilations[axis], self.before[axis], self.after[axis]

    def slides(self, axis: int) -> bool:
        """False for an axis that is passed through, which may then be empty."""
        return self.geometry(axis) != (1, 1, self.dilations[axis], 0, 0)

    def may_be_short(self, axis: int) -> bool:
        """Whether an axis that is not empty may be shorter than the window, even with its padding."""
        window, _, dilation, before, after = self.geometry(axis)
        return self.lenient and not sizes.provably_le(dilation * (window - 1), before + after)

    @script
    def places(self, axis: int, size: Size) -> Size:
        if self.may_be_short(axis):
            return lenient_window_count(size, *self.geometry(axis), self.ceil)
        return window_count(size, *self.geometry(axis), self.ceil) if self.slides(axis) else size

    @script
    def shape(self, x: Operand) -> Shape:
        return tuple(self.places(axis, size) for axis, size in enumerate(x.shape))

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        window, strides, dilations = (reordered(each, order) for each in (self.window, self.strides, self.dilations))
        before, after = reordered(self.before, order), reordered(self.after, order)
        return Pool(self.statistic, window, strides, dilations, before, after, self.ceil, self.lenient)

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            total = self.fold("max" if self.statistic == "max" else "add", out.dtype, x.shape, index, x.__getitem__)
            if self.statistic in ("max", "sum"):
                return total
            counts = (exprs.as_expr(self._count(axis, at, x.shape[axis])) for axis, at in enumerate(index))
            return total / exprs.cast(math.prod(counts), out.dtype)

        return element

    def fold(self, combine: str, dtype: DType, shape: Shape, index: Shape, term: Callable[[Shape], Expr]) -> Expr:
        """Combine `term(at)` for each `at` of the window for `index` that lies inside `shape`."""

        # A long window may be nearly all padding, so it is walked only from where it enters the data.
        long = [axis for axis, window in enumerate(self.window) if window > _LONG]

        def tap(*walked: Size) -> Expr:
            offsets = [k + self._skipped(axis, index[axis]) if axis in long else k for axis, k in enumerate(walked)]
            steps = zip(index, self.strides, offsets, self.dilations, self.before)
            source = tuple(at * stride + offset * dilation - before for at, stride, offset, dilation, before in steps)
            inside = [
                within(at, shape[axis])
                if axis in long
                else within(at, shape[axis], not sizes.provably_le(0, at), self._may_overhang(axis))
                for axis, at in enumerate(source)
            ]
            inside += [within(offsets[axis], self.window[axis], False, True) for axis in long]
            inside += [self._meets_short_axis(axis, offset, shape[axis]) for axis, offset in enumerate(offsets)]
            return exprs.choose(all_of(inside), lambda: term(source), lambda: exprs.identity(combine, dtype))

        if math.prod(self.window) > _UNROLLED:
            extents = (sizes.minimum(n, shape[axis]) if axis in long else n for axis, n in enumerate(self.window))
            return te.reduce(combine, tuple(extents), tap)
        taps = itertools.starmap(tap, itertools.product(*map(range, self.window)))
        return functools.reduce(functools.partial(exprs.op, combine), taps)

    def _skipped(self, axis: int, at: Size) -> Size:
        """How many taps of a window lie before the data."""
        dilation = self.dilations[axis]
        return sizes.maximum((self.before[axis] - at * self.strides[axis] + dilation - 1) // dilation, 0)

    def _may_overhang(self, axis: int) -> bool:
        return self.after[axis] != 0 or (self.ceil and self.strides[axis] > 1)

    def _meets_short_axis(self, axis: int, offset: Size, size: Size) -> Expr:
        """Whether a tap of the first window comes before the end of the data.

        Only that window can overhang a short axis, so the test is the same at every place, and is made once.
        """
        window, stride, dilation, before, _ = self.geometry(axis)
        is_covered = sizes.provably_le(offset * dilation + stride, dilation * (window - 1) + 1)
        may_miss = self.may_be_short(axis) and not self._may_overhang(axis) and not is_covered
        return within(offset * dilation - before, size, False, may_miss)

    def _count(self, axis: int, at: Size, size: Size) -> Size:
        """What a mean divides by, along one axis. It is 1 for a window that meets nothing."""
        window, stride, dilation, before, after = self.geometry(axis)
        start = at * stride - before
        # The taps from `first` up to `stop` fall between `low` and `high`, and count.
        low, high = (-before, size + after) if self.statistic == "padded_mean" else (0, size)
        first = sizes.maximum(sizes.ceildiv(low - start, dilation), 0)
        stop: Size = window
        if self._may_overhang(axis):
            stop = sizes.minimum(sizes.ceildiv(high - start, dilation), window)
        elif self.may_be_short(axis):
            stop = sizes.minimum(sizes.ceildiv(high + before, dilation), window)
        return sizes.maximum(stop - first, 1)


@operator
class LocatePeaks(FormulaOp):
    """Where in the flattened input each result of a max `pool` is first found, or -1 if its window is all padding.

    With `column_major`, the axes after the first two are flattened in reverse order.
    """

    pool: Pool
    column_major: bool
    has_loops = True

    def dtype(self, *inputs: HasDType) -> DType:
        return int64

    @script
    def shape(self, x: Operand, peaks: Operand) -> Shape:
        fits = all(given == wanted for given, wanted in zip(peaks.shape, self.pool.shape(x)))
        assert fits, f"{peaks.shape} are not the peaks of {x.shape}"
        return peaks.shape

    def compute(self, out: TensorType, x: KernelTensor, peaks: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            def place(at: Shape) -> Expr:
                is_peak = (x[at] == peaks[index]) | (x[at] != x[at])
                return exprs.select(is_peak, exprs.cast(ravel(at, x.shape), int64), int64.highest)

            first = self.pool.fold("min", int64, x.shape, index, place)
            found: Expr | Size = first
            if self.column_major:
                order = (0, 1, *range(x.ndim - 1, 1, -1))
                found = ravel(reordered(unravel(as_index(first, x.size), x.shape), order), reordered(x.shape, order))
            return exprs.select(first == int64.highest, -1, found)

        return element


@attrs.frozen
class Windows:
    """How a window slides over `[batch, channels, *image]`: the settings of a `Pool`, for the image's axes alone."""

    size: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Shape
    after: Shape
    ceil: bool = False
    lenient: bool = False

    def pool(self, statistic: str) -> Pool:
        size, strides, dilations = ((1, 1, *each) for each in (self.size, self.strides, self.dilations))
        before, after = (0, 0, *self.before), (0, 0, *self.after)
        return Pool(statistic, size, strides, dilations, before, after, self.ceil, self.lenient)


def spatial_axes(x: Tensor) -> range:
    if x.ndim < 3:
        raise ShapeError(
            f"pooling needs a batch, channels and at least one more axis, but the shape is {list(x.shape)}"
        )
    return range(2, x.ndim)


def max_pool(x: Tensor, windows: Windows) -> Tensor:
    return apply(windows.pool("max"), x)


def locate_peaks(x: Tensor, peaks: Tensor, windows: Windows, column_major: bool = False) -> Tensor:
    """Where in the flattened `x` each of the `peaks` that `max_pool` gave is first found."""
    return apply(LocatePeaks(windows.pool("max"), column_major), x, peaks)


def average_pool(x: Tensor, windows: Windows, count_padding: bool = False) -> Tensor:
    return apply(windows.pool("padded_mean" if count_padding else "mean"), x)


def sum_pool(x: Tensor, windows: Windows) -> Tensor:
    return apply(windows.pool("sum"), x)


def lp_pool(x: Tensor, p: float, windows: Windows | None = None) -> Tensor:
    """The p-norm of each window, or without `windows` of each whole image."""
    if not p > 0:
        raise ModelError(f"p is {p}, but must be positive")
    powers = ew.power(ew.absolute(x), constant(p, common_dtype("an Lp pool", x, kinds=FLOATS)))
    total = reduce("add", powers, spatial_axes(x)) if windows is None else sum_pool(powers, windows)
    return ew.sqrt(total) if p == 2 else ew.power(total, constant(1 / p, x.dtype.wide))


def max_unpool(x: Tensor, indices: Tensor, shape: Shape) -> Tensor:
    """Zeros of this `shape`, with each element of `x` at its index into the flattened result."""
    require(all_at_least(0, shape), "cannot unpool to ", shape, ": a size is negative")
    shape = tuple(sizes.maximum(size, 0) for size in shape)
    places = views.with_shape(shaped(indices, "indices", *x.shape), (x.size, 1))
    zeros = views.flat(full(shape, 0, x.dtype))
    return views.with_shape(scatter_nd(zeros, places, views.flat(x)), shape)
