"""Reductions over several axes, done in two kernels so that the larger one has rows to share among threads."""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Node, TensorType
from dynvm.ops.primitive import Access, operator
from dynvm.ops.reductions import Reduce

# Up to this many elements, threads would save less than a second kernel costs. It is an estimate.
_MOST_IN_ONE_KERNEL = 1 << 14


@operator
class FinishReduce(Reduce):
    """A reduction of partial results, which fusion must leave apart from the one that gives them."""

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED


def tune_reduce(node: Node[Reduce], constant: list[bool], machine: object) -> list[Node]:
    (x,) = node.inputs
    axes = [axis for axis in node.op.axes if x.shape[axis] != 1]
    is_small = isinstance(x.size, int) and x.size <= _MOST_IN_ONE_KERNEL
    if len(axes) < 2 or is_small:
        return [node]
    *outer_axes, last_axis = axes
    nodes = Replacement(node)
    partial = nodes.add(Reduce(node.op.combine, (last_axis,)), x)
    return nodes.finish(FinishReduce(node.op.combine, tuple(outer_axes)), partial)
