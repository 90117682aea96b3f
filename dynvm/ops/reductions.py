"""Reductions, and what is composed of them. Fusion makes each composition one kernel."""

from collections.abc import Sequence

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int32, int64, uint64
from dynvm.ir.exprs import Scalar
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, axes_of, axis_of, common_dtype, operator
from dynvm.ops.views import with_shape
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te import compute as te


@operator
class Reduce(FormulaOp):
    """Fold `axes`, which stay with size 1, with an associative operation. An empty axis gives its identity."""

    combine: str
    axes: tuple[int, ...]
    has_loops = True

    @property
    def title(self) -> str:
        return f"reduce_{self.combine}"

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype(self.title, *inputs, kinds=ew.NUMBERS if self.combine in ("add", "mul") else ew.ANY)

    @script
    def shape(self, x: Operand) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ROWS if self.axes == (out.ndim - 1,) else Access.ONCE

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        return Reduce(self.combine, tuple(sorted(map(order.index, self.axes))))

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Scalar:
            def term(*inner: Size) -> Scalar:
                moving = dict(zip(self.axes, inner))
                return x[tuple(moving.get(axis, at) for axis, at in enumerate(index))]

            return te.reduce(self.combine, tuple(x.shape[axis] for axis in self.axes), term)

        return element


def reduce(combine: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    axes, shape = tuple(sorted(axes_of(axes, x.ndim))), x.shape
    if axes:
        x = apply(Reduce(combine, axes), x)
    return with_shape(x, [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes])


def mean(x: Tensor, axes: Sequence[int], keep: bool = True, zero_if_empty: bool = False) -> Tensor:
    """Integers round toward zero."""
    count = product(x.shape[axis] for axis in axes_of(axes, x.ndim))
    wide = {"int": int64, "uint": uint64}.get(x.dtype.kind, x.dtype)  # a mean fits where the sum and count may not
    divisor = ew.cast(scalar(sizes.maximum(count, 1) if zero_if_empty else count), wide)
    if x.dtype in (int64, uint64):
        return _mean_of_64_bits(x, divisor, axes, keep)
    return ew.cast(ew.divide(reduce("add", ew.cast(x, wide), axes, keep), divisor), x.dtype)


def _mean_of_64_bits(x: Tensor, count: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    """No wider integer holds the sum, so the upper 32 bits of the terms give an estimate, which is then corrected.

    What the estimate leaves of the sum is below `count * 2**33`, so it comes out right even if the sum wraps.
    """
    upper = reduce("add", ew.divide(x, 1 << 32), axes, keep)
    estimate = ew.multiply(ew.divide(upper, count), 1 << 32)
    rest = ew.subtract(reduce("add", x, axes, keep), ew.multiply(estimate, count))
    below = ew.add(estimate, ew.floor_divide(rest, count))
    rounds_up = ew.bit_and(ew.less(below, 0), ew.less(0, ew.modulo(rest, count)))
    return ew.add(below, ew.cast(rounds_up, x.dtype))


def arg_extreme(combine: str, x: Tensor, axis: int, keep: bool = True, last: bool = False) -> Tensor:
    """Where the "max" or "min" is, the first such place unless `last`. As in NumPy, NaN beats every number."""
    axis = axis_of(axis, x.ndim)
    require(sizes.less(0, x.shape[axis]), f"an empty axis has no arg{combine}: axis {axis} of ", x.shape)
    return place_of_extreme(combine, x, axis, keep, last)


def place_of_extreme(combine: str, x: Tensor, axis: int, keep: bool = True, last: bool = False) -> Tensor:
    """`arg_extreme`, which for an empty axis is out of range."""
    found = ew.equal(x, reduce(combine, x, [axis]))
    found = ew.bit_or(found, ew.is_nan(x)) if x.dtype.is_float else found
    dtype = int32 if sizes.provably_le(x.shape[axis], int32.highest) else int64
    places = ew.where(found, positions(x.shape, axis, dtype), -1 if last else dtype.highest)
    return ew.cast(reduce("max" if last else "min", places, [axis], keep), int64)


def _below_peak(x: Tensor, axis: int) -> Tensor:
    # A NaN reaches the result through the subtraction, so the peak need not notice it.
    return ew.subtract(x, reduce("larger", x, [axis]))


def softmax(x: Tensor, axis: int) -> Tensor:
    weights = ew.exp(_below_peak(x, axis))
    return ew.multiply(weights, ew.divide(1, reduce("add", weights, [axis])))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _below_peak(x, axis)
    return ew.subtract(shifted, ew.log(reduce("add", ew.exp(shifted), [axis])))


def hardmax(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    return ew.cast(ew.equal(positions(x.shape, axis), place_of_extreme("max", x, axis)), x.dtype)


def log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    peak = reduce("max", x, axes)
    peak = ew.where(ew.less(ew.absolute(peak), float("inf")), peak, 0)
    total = reduce("add", ew.exp(ew.subtract(x, peak)), axes, keep)
    return ew.add(ew.log(total), with_shape(peak, total.shape))
