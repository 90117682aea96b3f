"""The exact product of 8-bit matrices, in int32."""

from dynvm.errors import ModelError
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, HasDType, int8, int32, uint8
from dynvm.ir.graph import TensorType
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.matmul import MatMul, as_matrices, matmul
from dynvm.ops.primitive import ElementAt, operator
from dynvm.ops.quantisation import BYTES, uniform, with_sign_of
from dynvm.ops.reductions import reduce


@operator
class ByteMatMul(MatMul):
    """uint8 times int8, the pair that processors have instructions for."""

    @property
    def column_axis(self) -> int | None:
        """How its weights are packed depends on their values, which joining them could make worse."""
        return None

    def dtype(self, *inputs: HasDType) -> DType:
        return int32

    def compute(self, out: TensorType, a: KernelTensor, b: KernelTensor) -> ElementAt:
        def widened(x: KernelTensor) -> KernelTensor:
            return KernelTensor(x.shape, int32, lambda *index: exprs.cast(x[index], int32))

        return MatMul().compute(out, widened(a), widened(b))


def _as(dtype: DType, x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The same differences from the zero point, in `dtype`. The zero point is int32, or None if it is 0."""
    if x.dtype not in BYTES or (zero is not None and zero.dtype is not x.dtype):
        raise ModelError(f"an integer matmul takes int8 or uint8, with zero points of the same type, not {x.dtype}")
    zero = with_sign_of(dtype, constant(0, x.dtype) if zero is None else uniform(zero))
    is_zero = zero.data is not None and not zero.data.any()
    return with_sign_of(dtype, x), None if is_zero else ew.cast(zero, int32)


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)`. Each zero point broadcasts, and does not vary along the summed axis."""
    a, a_zero = _as(uint8, a, a_zero)
    b, b_zero = _as(int8, b, b_zero)
    a, b, added = as_matrices(a, b)
    result = matmul(a, b, ByteMatMul())
    # The differences need more than 8 bits, so the zero points are taken out afterwards, by sums of rows and columns.
    wide = ew.cast(b, int32)
    if b_zero is not None:
        result = ew.subtract(result, ew.multiply(reduce("add", ew.cast(a, int32), [-1]), b_zero))
        wide = ew.subtract(wide, b_zero)
    if a_zero is not None:
        result = ew.subtract(result, ew.multiply(a_zero, reduce("add", wide, [-2])))
    return views.squeeze(result, added)
