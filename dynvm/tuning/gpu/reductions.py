"""Long reductions to few results, done in two kernels so that the first has work for many blocks."""

from typing import Any

from dynvm.hybrid import tensors
from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.sizes import Size, ceildiv
from dynvm.ops.primitive import Access, Primitive, operator
from dynvm.te import compute as te
from dynvm.tuning import reductions
from dynvm.tuning.nodes import Nodes

_CHUNK = 4096
_FEW = 8  # results


@operator
class ReduceChunks(Primitive):
    """Fold each chunk of the last axis."""

    combine: str
    has_loops = True

    @script
    def shape(self, x: Any) -> Any:
        return x.shape[:-1] + (ceildiv(x.shape[-1], _CHUNK),)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    def compute(self, out: TensorType, x: tensors.Tensor) -> Any:
        def element(*index: Size) -> Any:
            start = index[-1] * _CHUNK
            return te.reduce(
                self.combine, (sizes.minimum(_CHUNK, x.shape[-1] - start),), lambda r: x[*index[:-1], start + r]
            )

        return element


def tune_reduce(node: Node, constant: list[bool], target: Any) -> list[Node]:
    op, (x,), nodes = node.op, node.inputs, Nodes(node)
    lone = sizes.provably_le(node.outputs[0].type.size, _FEW) and op.axes == (x.type.ndim - 1,)
    if not lone or sizes.provably_le(x.type.shape[-1], 4 * _CHUNK):
        return reductions.tune_reduce(node, constant, target)
    return nodes.finish(reductions.FinishReduce(op.combine, op.axes), nodes.add(ReduceChunks(op.combine), x))
