"""Operators that make a tensor from a few numbers."""

from collections.abc import Sequence
from typing import Any

from dynvm.hybrid.intrinsics import cast, ceil
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, HasDType, dtype_of, float64, int64
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import MAX_DIM, MAX_VALUE, Shape, Size
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.primitive import ElementAt, FormulaOp, common_dtype, operator
from dynvm.ops.views import expand, reshape, with_shape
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
        assert max(abs(first), abs(last), abs(stride)) < MAX_VALUE, "the limits of a range must lie within ±2**61"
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

    def dtype(self) -> DType:
        return self.element

    @script
    def shape(self) -> Shape:
        return (self.count,)

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        return True

    def compute(self, out: TensorType) -> ElementAt:
        return lambda at: at


def full(shape: Sequence[Size], value: Any, dtype: DType) -> Tensor:
    return expand(constant(value, dtype), shape)
