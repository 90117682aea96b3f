"""Long reductions to few results, done in two kernels so that the first has work for many blocks."""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.ops.reductions import Reduce
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets import reductions
from dynvm.te import compute as te

# These are estimates.
_CHUNK = 4096  # elements for one block, which is 16 for each of its threads
_FEW_RESULTS = 8  # which with a block each would leave nearly all of a GPU idle
_FEW_CHUNKS = 4  # which one block folds sooner than a second launch could start


@operator
class ReduceChunks(FormulaOp):
    """Fold each chunk of the last axis."""

    combine: str
    has_loops = True

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape[:-1] + (ceildiv(x.shape[-1], _CHUNK),)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            start = index[-1] * _CHUNK
            length = sizes.minimum(_CHUNK, x.shape[-1] - start)
            return te.reduce(self.combine, (length,), lambda r: x[*index[:-1], start + r])

        return element


def tune_reduce(node: Node[Reduce], constant: list[bool], machine: Gpu) -> list[Node]:
    op = node.op
    (x,) = node.inputs
    nodes = Replacement(node)
    has_few_rows = sizes.provably_le(node.outputs[0].size, _FEW_RESULTS) and op.axes == (x.ndim - 1,)
    if not has_few_rows or sizes.provably_le(x.shape[-1], _FEW_CHUNKS * _CHUNK):
        return reductions.tune_reduce(node, constant, machine)
    return nodes.finish(reductions.FinishReduce(op.combine, op.axes), nodes.add(ReduceChunks(op.combine), x))
