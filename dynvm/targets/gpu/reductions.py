"""Long reductions to few results, done in two kernels so that the first has work for many blocks."""

from typing import Any

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets import reductions
from dynvm.te import compute as te

_CHUNK = 4096
_FEW = 8  # results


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
        def element(*index: Size) -> Any:
            start = index[-1] * _CHUNK
            return te.reduce(
                self.combine, (sizes.minimum(_CHUNK, x.shape[-1] - start),), lambda r: x[*index[:-1], start + r]
            )

        return element


def tune_reduce(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    op, (x,), nodes = node.op, node.inputs, Replacement(node)
    lone = sizes.provably_le(node.outputs[0].size, _FEW) and op.axes == (x.ndim - 1,)
    if not lone or sizes.provably_le(x.shape[-1], 4 * _CHUNK):
        return reductions.tune_reduce(node, constant, machine)
    return nodes.finish(reductions.FinishReduce(op.combine, op.axes), nodes.add(ReduceChunks(op.combine), x))
