"""The CPU's scatter of rows that are wide enough to share among threads, as the pooled regions of a detector are.

Each task applies all the updates, in order, to its own columns. So updates that meet need no sorting.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import parallel
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.graph import Node
from dynvm.ir.sizes import ceildiv, product
from dynvm.ops.indexing import ScatterND
from dynvm.ops.primitive import operator

# A task takes so many elements of each row, which is enough for the processor to prefetch them.
_COLUMNS = 512
# Narrower rows would give too few tasks.
_NARROWEST = 4 * _COLUMNS


@operator
class ScatterWideRows(ScatterND):
    @script
    def kernel(self, x: KernelTensor, indices: KernelTensor, updates: KernelTensor, out: KernelTensor) -> None:
        width = product(x.shape[self.depth :])
        for task in parallel(ceildiv(width, _COLUMNS)):
            first = task * _COLUMNS
            self.update_columns(indices, updates, out, first, min(_COLUMNS, width - first))


def tune_scatter(node: Node[ScatterND], constant: list[bool], machine: Processor) -> list[Node]:
    if not sizes.provably_le(_NARROWEST, product(node.inputs[0].shape[node.op.depth :])):
        return [node]
    return Replacement(node).finish(ScatterWideRows(node.op.depth, node.op.combine), *node.inputs)
