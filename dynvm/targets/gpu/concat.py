"""A concat of many parts, done in stages, since a GPU's kernel takes a limited number of parameters."""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir.graph import Node, TensorType
from dynvm.ops.primitive import Access, operator
from dynvm.ops.views import Concat

# OpenCL promises only 128 parameters of 8 bytes. This leaves each part about five, for its buffer and its sizes.
_MOST_PARTS = 24


@operator
class FinishConcat(Concat):
    """A concat of concats, which fusion must leave apart."""

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED


def tune_concat(node: Node[Concat], constant: list[bool], machine: Gpu) -> list[Node]:
    op = node.op
    parts = node.inputs
    nodes = Replacement(node)
    while len(parts) > _MOST_PARTS:
        parts = tuple(nodes.add(op, *parts[at : at + _MOST_PARTS]) for at in range(0, len(parts), _MOST_PARTS))
        op = FinishConcat(op.axis)
    return nodes.finish(op, *parts)
