"""Layout propagation: carries channels-last from one convolution to the next, through the operators between them.

A convolution is built with channels last, between two transposes. This pass sinks each transpose back to channels
first below its readers, until it meets its inverse or a reader that has no form for another layout.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, applies, rewrite_nodes
from dynvm.ops.convolution import Conv
from dynvm.ops.integer_conv import ByteConv
from dynvm.ops.primitive import Access, Primitive, reordered
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose


def carry_layout(function: Function) -> Function:
    if not any(isinstance(node.op, Conv | ByteConv) for node in all_nodes(function.body)):
        return function
    return rewrite_nodes(function, _Propagation().rewrite)


def _to_channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _to_channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class _Propagation:
    """Each tensor is still defined with channels first as well. Where nothing reads that, it is dead code."""

    def __init__(self) -> None:
        self.channels_last: dict[Value, Value] = {}  # for a tensor with channels first, the same with channels last

    def rewrite(self, node: Node) -> list[Node]:
        if applies(node, Transpose):
            return self._merge_transposes(node)
        if applies(node, Primitive) and len(node.outputs) == 1:
            return self._sink_transpose(node)
        return [node]

    def _merge_transposes(self, node: Node[Transpose]) -> list[Node]:
        (source,), (output,) = node.inputs, node.outputs
        order, rank = node.op.order, output.ndim
        if source in self.channels_last:
            source = self.channels_last[source]
            order = reordered(_to_channels_first(rank), order)
        if rank > 2 and order == _to_channels_first(rank):
            self.channels_last[output] = source
        is_identity = order == tuple(range(rank))
        return Replacement(node).finish(Reshape(output.shape) if is_identity else Transpose(order), source)

    def _sink_transpose(self, node: Node[Primitive]) -> list[Node]:
        (output,) = node.outputs
        rank = output.ndim
        if not any(value in self.channels_last and value.ndim == rank for value in node.inputs):
            return [node]
        permuted = node.op.permuted(_to_channels_last(rank))
        if permuted is None:
            return [node]
        nodes = Replacement(node)
        inputs = [self._input(nodes, node, position) for position in range(len(node.inputs))]
        kind = TensorType(output.dtype, reordered(output.shape, _to_channels_last(rank)))
        self.channels_last[output] = nodes.add(permuted, *inputs, kind=kind)
        return nodes.finish(Transpose(_to_channels_first(rank)), self.channels_last[output])

    def _input(self, nodes: Replacement, node: Node[Primitive], position: int) -> Value:
        """An input as `Primitive.permuted` wants it."""
        value, rank = node.inputs[position], node.outputs[0].ndim
        if value.ndim == rank and value in self.channels_last:
            return self.channels_last[value]
        types = [each.tensor_type for each in node.outputs + node.inputs]
        if 0 < value.ndim < rank and node.op.access(position, *types) is Access.ELEMENTWISE:
            # Broadcasting would have added these axes.
            value = nodes.add(Reshape((1,) * (rank - value.ndim) + value.shape), value)
        return nodes.add(Transpose(_to_channels_last(rank)), value) if value.ndim == rank else value
