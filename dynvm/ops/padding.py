"""Padding: each axis grows, or shrinks, at either end."""

import functools
from collections.abc import Sequence

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.exprs import Expr, as_expr
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import MAX_DIM, Shape, Size
from dynvm.ops.builder import Tensor, apply, constant, require
from dynvm.ops.conditions import all_at_least
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, common_dtype, operator, reordered
from dynvm.ops.views import narrow, window
from dynvm.shape_funcs.symbolic import Operand


def within(at: Size, extent: Size, may_precede: bool = True, may_follow: bool = True) -> Expr:
    """Whether `at` is in `range(extent)`, tested only at the ends that it may pass."""
    tests = []
    if may_precede:
        tests.append(as_expr(at) >= 0)
    if may_follow:
        tests.append(as_expr(at) < extent)
    return all_of(tests)


def all_of(conditions: Sequence[Expr]) -> Expr:
    undecided = [each for each in conditions if not (isinstance(each, exprs.Const) and each.value)]
    return functools.reduce(functools.partial(exprs.op, "and"), undecided or [as_expr(True)])


@operator
class Pad(FormulaOp):
    """Add `before` and `after` elements on each axis. A negative count removes elements first.

    In "constant" mode they are the second input, of rank 0. The other modes are NumPy's "edge", "reflect" and "wrap".
    """

    before: Shape
    after: Shape
    mode: str
    takes_narrow = True

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("pad", *inputs)

    @script
    def shape(self, x: Operand, *filler: Operand) -> Shape:
        for axis, (size, before, after) in enumerate(zip(x.shape, self.before, self.after)):
            problem = f"cannot pad axis {axis} of {x.shape} by {before} and {after}"
            total = size + before + after
            assert total >= 0, f"{problem}: that removes more than there is"
            assert max(before, after, -before, -after) <= MAX_DIM, f"{problem}: that is too many"
            assert self.mode == "constant" or size + min(before, 0) + min(after, 0) > 0 or total == 0, (
                f"{problem} in {self.mode} mode: it has no elements to repeat"
            )
        # The max changes no value, but keeps products of sizes from being multiplied out into hundreds of terms.
        return tuple(max(size + before + after, 0) for size, before, after in zip(x.shape, self.before, self.after))

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE if self.mode == "constant" and position == 0 else Access.REPEATED

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return Pad(reordered(self.before, order), reordered(self.after, order), self.mode)

    def compute(self, out: TensorType, x: KernelTensor, *filler: KernelTensor) -> ElementAt:
        grown = [(before != 0, after != 0) for before, after in zip(self.before, self.after)]

        def element(*index: Size) -> Expr:
            source = [at - before for at, before in zip(index, self.before)]
            inside = [within(at, size, *ends) for at, size, ends in zip(source, x.shape, grown)]
            if self.mode == "constant":
                return exprs.choose(all_of(inside), lambda: x[*source], lambda: filler[0][()])
            *row, last = (self._repeated(a, at, x.shape[a]) if any(grown[a]) else at for a, at in enumerate(source))
            # The middle of a row is read in whole vectors, and only its ends are gathered.
            return exprs.choose(inside[-1], lambda: x[*row, source[-1]], lambda: x[*row, last])

        return element

    def _repeated(self, axis: int, at: Size, size: Size) -> Expr:
        """The element that position `at` repeats."""
        start = sizes.maximum(-self.before[axis], 0)
        kept = size - start - sizes.maximum(-self.after[axis], 0)
        offset = as_expr(at - start)
        if self.mode == "edge":
            return exprs.op("min", exprs.op("max", offset, 0), kept - 1) + start
        if self.mode == "wrap":
            return offset % kept + start
        period = as_expr(sizes.maximum(2 * kept - 2, 1))
        phase = offset % period
        return exprs.op("min", phase, period - phase) + start


def pad(
    x: Tensor, before: Sequence[Size], after: Sequence[Size], mode: str = "constant", value: Tensor | None = None
) -> Tensor:
    if all(count == 0 for count in (*before, *after)):
        return x
    filler = [value or constant(0, x.dtype)] if mode == "constant" else []
    return apply(Pad(tuple(before), tuple(after), mode), x, *filler)


def centre_crop_or_pad(x: Tensor, wanted: dict[int, Size]) -> Tensor:
    """Bring each axis in `wanted` to its size, by cutting or adding zeros at both ends. An odd one goes last."""
    spans: dict[int, tuple[Size, Size, Size]] = {}
    before: list[Size] = [0] * x.ndim
    after: list[Size] = [0] * x.ndim
    for axis, size in wanted.items():
        require(sizes.less_equal(0, size), "cannot crop to the size ", size)
        kept = sizes.minimum(x.shape[axis], size)
        spans[axis] = (x.shape[axis] - kept) // 2, 1, kept
        before[axis] = (size - kept) // 2
        after[axis] = size - kept - before[axis]
    return pad(window(x, spans), before, after)


def crop(x: Tensor, spans: dict[int, tuple[Size, Size]]) -> Tensor:
    """For each axis in `spans`, the elements at a (start, count), which must lie within it."""
    for axis, (start, count) in spans.items():
        fits = all_at_least(0, [start, count, x.shape[axis] - start - count])
        require(fits, "cannot take ", count, " elements from ", start, f" on along axis {axis} of ", x.shape)
        x = narrow(x, axis, start, sizes.maximum(count, 0))
    return x
