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
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.elementwise import Cast
from dynvm.ops.primitive import ElementAt, FormulaOp, Primitive, operator
from dynvm.ops.views import Transpose
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.matmul import multiply_tiled
from dynvm.targets.cpu.tile import tile_for


@operator
class FillWords(FormulaOp):
    """Rows, padded with zeros to whole words."""

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape[:-1] + (ceildiv(x.shape[-1] * x.dtype.itemsize, 4) * 4 // x.dtype.itemsize,)

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *at: exprs.choose(sizes.less(at[-1], x.shape[-1]), lambda: x[at], lambda: exprs.cast(0, x.dtype))


@operator
class AsWords(Primitive):
    """Rows, viewed as rows of words."""

    def dtype(self, *inputs: HasDType) -> DType:
        return int32

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape[:-1] + (x.shape[-1] * x.dtype.itemsize // 4,)

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        return 0


def tune_byte_matmul(node: Node, constant: list[bool], machine: Processor) -> list[Node]:
    (a, b), nodes = node.inputs, Replacement(node)
    if 0 in b.shape:
        return [node]

    of_bytes = dot_product.has_instruction(machine.lanes, machine)

    def words(x: Value) -> Value:
        x = x if of_bytes else nodes.add(Cast(int16), x)
        return nodes.add(AsWords(), x if x.shape[-1] * x.dtype.itemsize % 4 == 0 else nodes.add(FillWords(), x))

    flip = Transpose((*range(b.ndim - 2), b.ndim - 1, b.ndim - 2))
    tile = tile_for(b.shape[-1], 32, machine, "dot4" if of_bytes else "dot2")
    return multiply_tiled(nodes, tile, words(a), nodes.add(flip, words(nodes.add(flip, b))), constant[1])
