"""Reductions over several axes, done in two kernels so that the larger one has rows to share among threads."""

from dynvm.cpu.target import Target
from dynvm.ir.graph import Node, TensorType
from dynvm.ops.primitive import Access, operator
from dynvm.ops.reductions import Reduce
from dynvm.tuning.nodes import Nodes

_SMALL = 1 << 14  # elements


@operator
class FinishReduce(Reduce):
    """A reduction of partial results, which fusion must leave apart from the one that gives them."""

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED


def tune_reduce(node: Node, constant: list[bool], target: Target) -> list[Node]:
    op, (x,), nodes = node.op, node.inputs, Nodes(node)
    axes = [axis for axis in op.axes if x.type.shape[axis] != 1]
    if len(axes) < 2 or (isinstance(x.type.size, int) and x.type.size <= _SMALL):
        return [node]
    partial = nodes.add(Reduce(op.combine, tuple(axes[-1:])), x)
    return nodes.finish(FinishReduce(op.combine, tuple(axes[:-1])), partial)
