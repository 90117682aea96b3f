"""Operators that make a tensor from a few numbers, or from the positions of its elements."""

from collections.abc import Sequence

from dynvm.errors import ShapeError
from dynvm.hybrid.intrinsics import cast, ceil
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, HasDType, dtype_of, float64, int64
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import MAX_DIM, MAX_VALUE, Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, constant, scalar
from dynvm.ops.primitive import ElementAt, FormulaOp, axis_of, common_dtype, operator
from dynvm.ops.views import expand, reshape, unsqueeze, with_shape
from dynvm.shape_funcs.symbolic import Operand


@operator
class Range(FormulaOp):
    """From `start` up to but excluding `stop`, by `step`. All three have rank 0."""

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("range", *inputs, kinds="int uint float")

    @script
    def shape(self, start: Operand, stop: Operand, step: Operand) -> Shape:
        first, last, stride = start[()], stop[()], step[()]
        assert stride != 0, "the step of a range cannot be 0"
        if dtype_of(start.dtype).is_float:
            count = ceil(cast(cast(last - first, start.dtype), float64) / cast(stride, float64))
            assert count <= MAX_DIM, "the length of a range is infinite, not a number, or too large"
            return (int(max(count, 0)),)
        magnitude = max(first, -first, last, -last, stride, -stride)
        assert magnitude < MAX_VALUE, "the limits of a range must lie within ±2**61"
        return (max(-((first - last) // stride), 0),)

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        return True

    def compute(self, out: TensorType, start: KernelTensor, stop: KernelTensor, step: KernelTensor) -> ElementAt:
        return lambda at: start[()] + exprs.cast(at, out.dtype) * step[()]


def arange(start: Tensor, stop: Tensor, step: Tensor) -> Tensor:
    return apply(Range(), *(reshape(x, ()) for x in (start, stop, step)))


def positions(shape: Sequence[Size], axis: int, dtype: DType = int64) -> Tensor:
    """The index along `axis`, in a shape that broadcasts against `shape`."""
    counting = apply(Iota(shape[axis], dtype))
    return with_shape(counting, [size if other == axis else 1 for other, size in enumerate(shape)])


@operator
class Iota(FormulaOp):
    """0, 1, 2, and so on."""

    count: Size
    element: DType

    def dtype(self, *inputs: HasDType) -> DType:
        return self.element

    @script
    def shape(self) -> Shape:
        return (self.count,)

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        return True

    def compute(self, out: TensorType) -> ElementAt:
        return lambda at: at


def full(shape: Sequence[Size], value: float, dtype: DType) -> Tensor:
    return expand(constant(value, dtype), shape)


def _diagonals(shape: Sequence[Size]) -> Tensor:
    """For each place in a matrix, which diagonal it lies on: 0 is the main one, and those above it are positive."""
    return ew.subtract(positions(shape, 1), positions(shape, 0))


def eye(rows: Size, columns: Size, dtype: DType, diagonal: int = 0) -> Tensor:
    """Ones on one diagonal, and zeros elsewhere."""
    return ew.cast(ew.equal(_diagonals((rows, columns)), diagonal), dtype)


def trilu(x: Tensor, diagonal: Tensor | int = 0, upper: bool = True) -> Tensor:
    """Of each matrix in the last two axes, the triangle from `diagonal` up, or else down. The rest becomes zeros."""
    if x.ndim < 2:
        raise ShapeError(f"a triangle needs a matrix, but the shape is {list(x.shape)}")
    diagonals = _diagonals(x.shape[-2:])
    limit = reshape(diagonal, ()) if isinstance(diagonal, Tensor) else constant(diagonal, int64)
    is_kept = ew.less_equal(limit, diagonals) if upper else ew.less_equal(diagonals, limit)
    return ew.where(is_kept, x, 0)


def one_hot(indices: Tensor, classes: Size, axis: int = -1) -> Tensor:
    """Bools with a new `axis` of size `classes`, along which only the entry that an index names is true.

    A negative index counts from the end, and one that is out of range names no entry.
    """
    axis = axis_of(axis, indices.ndim + 1)
    hot = ew.cast(unsqueeze(indices, [axis]), int64)
    hot = ew.where(ew.less(hot, 0), ew.add(hot, scalar(classes)), hot)
    return ew.equal(hot, positions([classes] * hot.ndim, axis))
