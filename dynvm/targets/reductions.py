"""Reductions over several axes, done in two kernels so that the larger one has rows to share among threads."""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Node, TensorType
from dynvm.ops.primitive import Access, operator
from dynvm.ops.reductions import Reduce

_SMALL = 1 << 14  # elements


@operator
class FinishReduce(Reduce):
    """A reduction of partial results, which fusion must leave apart from the one that gives them."""

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED


def tune_reduce(node: Node, constant: list[bool], machine: object) -> list[Node]:
    op, (x,), nodes = node.op, node.inputs, Replacement(node)
    axes = [axis for axis in op.axes if x.shape[axis] != 1]
    if len(axes) < 2 or (isinstance(x.size, int) and x.size <= _SMALL):
        return [node]
    partial = nodes.add(Reduce(op.combine, tuple(axes[-1:])), x)
    return nodes.finish(FinishReduce(op.combine, tuple(axes[:-1])), partial)
