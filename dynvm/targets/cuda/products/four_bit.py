"""Products with 4-bit weights, which stay packed in memory and are widened in registers.

A weight is `(level - zero) * scale`, with a zero point and a scale for each block of a column. For tensor cores it
is then rounded to the 16-bit type of the other operand.
"""

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.intrinsics import bitcast, cast, const_range
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, HasDType, float32, int32, int64, uint16, uint32
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import as_index
from dynvm.ir.sizes import Shape, ceildiv, product
from dynvm.ops.block_weights import BlockFormat
from dynvm.ops.matmul import MatMul
from dynvm.ops.packing import bit_field
from dynvm.ops.primitive import Access, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.matmul import GpuProduct
from dynvm.targets.gpu.products.kernel import multiply
from dynvm.targets.gpu.products.operands import Arithmetic, Line, OperandLoader

CHUNK = 16  # levels that one thread loads together. They share a block, since no format has a smaller one
_PER_BYTE = 2
_PER_UNIT = 4  # levels in a uint16
_FRACTION_BITS = 23  # of a float32
_EXPONENT_BIAS = 127


class NibbleLoader(OperandLoader):
    """A run is loaded as three words, for its levels, scale and zero point. `finish` turns those into weights."""

    is_vectorised = False
    lies_along_depth = True

    def __init__(self, weights: tuple[KernelTensor, ...], form: BlockFormat, arithmetic: Arithmetic) -> None:
        self.packed, self.scales, *self.zeros = weights
        self.form = form
        columns, width = self.packed.shape
        super().__init__(KernelTensor((1, columns, width * _PER_BYTE), arithmetic.operand, None), arithmetic)
        self.runs_in_block = form.block // arithmetic.per_run
        self.span = CHUNK // arithmetic.per_run

    def zero(self, column: Integer, block: Integer) -> Expr:
        if self.zeros:
            return bit_field(self.zeros[0][column], as_index(block, self.form.blocks), self.form.bits)
        return exprs.cast(self.form.middle, int32)

    @script
    def load(self, words: KernelTensor, line: Line, first: Integer, step: int, span: int) -> None:
        column = line[1]
        bits = 4 * self.arithmetic.per_run
        for chunk in range(words.shape[0] // span):
            wanted = cast(first + chunk * step, int64)
            run = min(wanted, self.runs - span)  # Beyond the depth, the last chunk is read again with a scale of 0.
            at = (column, run * (self.arithmetic.per_run // _PER_BYTE))
            block = run // self.runs_in_block
            levels = cuda.load_vector(
                self.packed, at, uint16 if bits * span == 16 else uint32, ceildiv(bits * span, 32)
            )
            scale = self.scales[column, block]
            zero = self.zero(column, block)
            scale_word = cast(scale, uint32) if self.arithmetic.on_tensor_cores else self.form.widen(scale)
            for n in const_range(span):
                run_levels = cast(levels[n * bits // 32], uint32) >> (n * bits % 32)
                words[chunk * span + n, 0] = bitcast(run_levels, words.dtype)
                words[chunk * span + n, 1] = scale_word if wanted == run else 0
                words[chunk * span + n, 2] = bitcast(zero, words.dtype)

    @script
    def finish(self, words: KernelTensor) -> None:
        half = self.arithmetic.operand
        for n in range(words.shape[0]):
            levels = bitcast(words[n, 0], uint32)
            zero = cast(bitcast(words[n, 2], int32), float32)
            if self.arithmetic.on_tensor_cores:
                scale = cuda.widen(words[n, 1], half)
                for unit in range(2):
                    a, b, c, d = _weights(levels >> cast(16 * unit, uint32), zero, scale)
                    words[n, 2 * unit], words[n, 2 * unit + 1] = cuda.pack(a, b, half), cuda.pack(c, d, half)
            else:
                words[n, 0], words[n, 1], words[n, 2], words[n, 3] = _weights(levels, zero, words[n, 1])


def _weights(levels: Expr, zero: Expr, scale: Expr) -> tuple[Expr, ...]:
    """The weights for the four lowest levels of a word.

    Converting an integer is slow. So each level stays where it is, and gets the exponent at which its place is worth 1:
    that makes it a float, plus a power of two that is easily taken off.
    """

    def weight(n: int) -> Expr:
        power = _FRACTION_BITS - 4 * n
        mask = 0xF << (4 * n)
        exponent = (_EXPONENT_BIAS + power) << _FRACTION_BITS
        raised = exprs.bitcast((levels & mask) | exponent, float32)
        return (raised - (zero + 2.0**power)) * scale

    return tuple(map(weight, range(_PER_UNIT)))


@operator
class NibbleMatMul(GpuProduct):
    """`BlockQuantisedMatMul` for levels of 4 bits, whose zero points are not floats."""

    arithmetic: Arithmetic
    format: BlockFormat
    flops = MatMul.flops

    @property
    def column_axis(self) -> int | None:
        return 0

    def dtype(self, *inputs: HasDType) -> DType:
        return float32

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED if position == 1 else Access.REPEATED

    @script
    def shape(self, a: Operand, packed: Operand, *parameters: Operand) -> Shape:
        return (*a.shape[:-1], packed.shape[0])

    @script
    def kernel(self, a: KernelTensor, *others: KernelTensor) -> None:
        out = others[-1]
        rows = product(a.shape[:-1])
        left = OperandLoader(a.reshape(1, rows, a.shape[-1]), self.arithmetic)
        right = NibbleLoader(others[:-1], self.format, self.arithmetic)
        multiply(left, right, out.reshape(1, rows, out.shape[-1]))
