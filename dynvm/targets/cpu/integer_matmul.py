"""The CPU's product of 8-bit matrices: the same tiles as for floats, on words along the inner axis.

A word holds four bytes if the processor can multiply those. Otherwise it holds two numbers, widened to 16 bits.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu import dot_product
from dynvm.cpu.processor import Processor
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, int16, int32
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.elementwise import Cast
from dynvm.ops.integer_matmul import ByteMatMul
from dynvm.ops.primitive import ElementAt, FormulaOp, Primitive, operator
from dynvm.ops.views import Transpose
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.matmul import multiply_tiled
from dynvm.targets.cpu.tile import tile_for

_WORD_BYTES = 4


@operator
class FillWords(FormulaOp):
    """Rows, padded with zeros to whole words."""

    @script
    def shape(self, x: Operand) -> Shape:
        words = ceildiv(x.shape[-1] * x.dtype.itemsize, _WORD_BYTES)
        return x.shape[:-1] + (words * _WORD_BYTES // x.dtype.itemsize,)

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            is_inside = sizes.less(index[-1], x.shape[-1])
            return exprs.choose(is_inside, lambda: x[index], lambda: exprs.cast(0, x.dtype))

        return element


@operator
class AsWords(Primitive):
    """Rows, viewed as rows of words."""

    def dtype(self, *inputs: HasDType) -> DType:
        return int32

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape[:-1] + (x.shape[-1] * x.dtype.itemsize // _WORD_BYTES,)

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        return 0


def tune_byte_matmul(node: Node[ByteMatMul], constant: list[bool], machine: Processor) -> list[Node]:
    a, b = node.inputs
    if 0 in b.shape:
        return [node]
    nodes = Replacement(node)
    multiplies_bytes = dot_product.has_instruction(machine.lanes, machine)

    def rows_as_words(x: Value) -> Value:
        if not multiplies_bytes:
            x = nodes.add(Cast(int16), x)
        if x.shape[-1] * x.dtype.itemsize % _WORD_BYTES != 0:
            x = nodes.add(FillWords(), x)
        return nodes.add(AsWords(), x)

    left = rows_as_words(a)
    # The right operand's inner axis runs down its columns.
    transpose = Transpose((*range(b.ndim - 2), b.ndim - 1, b.ndim - 2))
    right = nodes.add(transpose, rows_as_words(nodes.add(transpose, b)))
    tile = tile_for(b.shape[-1], int32.bits, machine, "dot4" if multiplies_bytes else "dot2")
    return multiply_tiled(nodes, tile, left, right, constant[1], machine.caches)
