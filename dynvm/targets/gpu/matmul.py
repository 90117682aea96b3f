"""The operators for matrix products and convolutions on a GPU, whose kernels are in `products`.

A convolution is an implicit GEMM: the same product, with a left operand that finds each element in the image as it is
loaded.
"""

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType, bool_
from dynvm.ir.exprs import Scalar
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.padding import all_of, within
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.shape_funcs.common import matmul_shape
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.products.kernel import multiply
from dynvm.targets.gpu.products.operands import Arithmetic, OperandLoader, lines_of
from dynvm.te.compute import broadcast_to


class GpuProduct(ScriptOp):
    """An operator whose kernel is `multiply`."""

    takes_epilogue = True
    runs_on_host = False


@operator
class BlockMatMul(GpuProduct):
    """`MatMul` or `ByteMatMul`. If `transposed`, the last two axes of `b` are the columns and then the depth."""

    arithmetic: Arithmetic
    transposed: bool
    flops = MatMul.flops

    @property
    def column_axis(self) -> int | None:
        return 0 if self.transposed else None

    def dtype(self, *inputs: HasDType) -> DType:
        return self.arithmetic.sums

    @script
    def shape(self, a: Operand, b: Operand) -> Shape:
        return matmul_shape(a.shape, (*b.shape[:-2], b.shape[-1], b.shape[-2]) if self.transposed else b.shape)

    @script
    def kernel(self, a: KernelTensor, b: KernelTensor, out: KernelTensor) -> None:
        *batch, rows, columns = out.shape
        if b.ndim == 2:  # All of `a` meets one matrix, so its batch is just more rows.
            stack: Size = 1
            rows *= product(batch)
        else:
            stack = product(batch)
        left = broadcast_to(a, (*batch, *a.shape[-2:])).reshape(stack, rows, a.shape[-1])
        right = broadcast_to(b, b.shape if b.ndim == 2 else (*batch, *b.shape[-2:])).reshape(stack, *b.shape[-2:])
        operands = (
            OperandLoader(left, self.arithmetic),
            OperandLoader(lines_of(right, self.transposed), self.arithmetic),
        )
        multiply(*operands, out.reshape(stack, rows, columns))


@operator
class DenseProduct(BlockMatMul):
    """A product that a BLAS could do instead: `a` and `b` are plain matrices of one float type.

    That is `arithmetic.operand`, which may be float16 or bfloat16. The result is float32, or float64 for float64.
    """

    @property
    def title(self) -> str:
        return "block_mat_mul"


class _Windows(OperandLoader):
    """The left operand of a convolution: the matrix that im2col would make, which is never stored."""

    def __init__(self, values: KernelTensor, arithmetic: Arithmetic, inside: KernelTensor, channels: Size) -> None:
        super().__init__(values, arithmetic, inside)
        if channels % arithmetic.per_run != 0:  # A run could then cross the edge of the image.
            self.is_vectorised = False


@operator
class ImplicitConv(GpuProduct):
    """`conv`, with its weights as `[filters, *window, channels]`."""

    arithmetic: Arithmetic
    conv: Conv

    def dtype(self, *inputs: HasDType) -> DType:
        return self.arithmetic.sums

    @script
    def shape(self, x: Operand, weights: Operand) -> Shape:
        return (x.shape[0], *self.conv.extents, weights.shape[0])

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * out.size * product(inputs[1].shape[1:])

    def windows(self, x: KernelTensor, weights: KernelTensor, out: KernelTensor) -> OperandLoader:
        """For each group and each place of the output, the elements under the window."""
        window = weights.shape[1:]
        channels = weights.shape[-1]
        shape = (self.conv.groups, *out.shape[:-1], product(window))

        def source(index: Shape) -> Shape:
            group, batch, *place, k = index
            *tap, channel = unravel(k, window)
            return batch, *self.conv.source(place, tap), group * channels + channel

        def is_inside(*index: Size) -> Scalar:
            place = source(index)[1:-1]
            return all_of([within(at, extent) for at, extent in zip(place, x.shape[1:])])

        inside = KernelTensor(shape, bool_, is_inside)
        return _Windows(x.view(shape, source), self.arithmetic, inside, channels)

    def by_group(self, out: KernelTensor) -> KernelTensor:
        """The output as `[group, place, filter]`."""
        flat = out.reshape(product(out.shape[:-1]), out.shape[-1])
        per_group = out.shape[-1] // self.conv.groups
        return flat.view((self.conv.groups, flat.shape[0], per_group), lambda at: (at[1], at[0] * per_group + at[2]))

    @script
    def kernel(self, x: KernelTensor, weights: KernelTensor, out: KernelTensor) -> None:
        result = self.by_group(out)
        flat = weights.reshape(weights.shape[0], product(weights.shape[1:]))
        filters = OperandLoader(_grouped(flat, self.conv.groups), self.arithmetic)
        # An image seldom has few places, and a network has many convolutions to compile.
        multiply(self.windows(x, weights, out), filters, result, may_vary=False)


def _grouped(filters: KernelTensor, groups: int) -> KernelTensor:
    """A matrix with a row for each filter, as `[group, filter, depth]`."""
    per_group = filters.shape[0] // groups
    return filters.view((groups, per_group, filters.shape[1]), lambda at: (at[0] * per_group + at[1], at[2]))
