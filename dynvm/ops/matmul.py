"""The matrix product. Each target replaces it for floats."""

from dynvm.errors import ShapeError
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.elementwise import NUMBERS
from dynvm.ops.primitive import ElementAt, FormulaOp, common_dtype, operator
from dynvm.ops.views import squeeze, unsqueeze
from dynvm.shape_funcs.common import matmul_shape
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te import compute as te


@operator
class MatMul(FormulaOp):
    """Multiply stacks of matrices, broadcasting the axes before the last two."""

    has_loops = True

    @property
    def column_axis(self) -> int | None:
        return 1

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("matmul", *inputs, kinds=NUMBERS)

    @script
    def shape(self, a: Operand, b: Operand) -> Shape:
        return matmul_shape(a.shape, b.shape)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * out.size * inputs[0].shape[-1]

    def compute(self, out: TensorType, a: KernelTensor, b: KernelTensor) -> ElementAt:
        left, right = (te.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))

        def element(*index: Size) -> Expr:
            *batch, i, j = index
            return te.reduce("add", a.shape[-1:], lambda k: left[*batch, i, k] * right[*batch, k, j])

        return element


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """A vector `a` as a row and a vector `b` as a column, and the axes that this adds to their product."""
    added = []
    if a.ndim == 1:
        added.append(-2)
    if b.ndim == 1:
        added.append(-1)
    return unsqueeze(a, [0] if a.ndim == 1 else []), unsqueeze(b, [1] if b.ndim == 1 else []), added


def matmul(a: Tensor, b: Tensor, op: MatMul | None = None) -> Tensor:
    """As NumPy's: a vector counts as one row on the left, and as one column on the right."""
    if not a.ndim or not b.ndim:
        raise ShapeError(f"cannot multiply {list(a.shape)} by {list(b.shape)}: matmul needs at least rank 1")
    a, b, added = as_matrices(a, b)
    return squeeze(apply(op or MatMul(), a, b), added)
