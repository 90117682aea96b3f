"""Layout propagation: carries channels-last from one convolution to the next, through the operators between them.

A convolution is built with channels last, between two transposes. This pass sinks each transpose back to channels
first below its readers, until it meets its inverse or a reader that has no form for another layout. A product with
constant weights can take flattened images in either layout, since the rows of its weights can be reordered.
"""

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import behind_views
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, applies, rewrite_nodes
from dynvm.ir.sizes import product
from dynvm.ops.convolution import Conv
from dynvm.ops.integer_conv import ByteConv
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Access, Primitive, reordered
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose


def carry_layout(function: Function) -> Function:
    if not any(isinstance(node.op, Conv | ByteConv) for node in all_nodes(function.body)):
        return function
    return rewrite_nodes(function, _Propagation(DefUse(function)).rewrite)


def _to_channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _to_channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class _Propagation:
    """Each tensor is still defined with channels first as well. Where nothing reads that, it is dead code."""

    def __init__(self, graph: DefUse) -> None:
        self.graph = graph
        self.channels_last: dict[Value, Value] = {}  # for a tensor with channels first, the same with channels last

    def rewrite(self, node: Node) -> list[Node]:
        if applies(node, Transpose):
            return self._merge_transposes(node)
        if applies(node, MatMul):
            return self._reorder_weights(node)
        if applies(node, Primitive) and len(node.outputs) == 1:
            return self._sink_transpose(node)
        return [node]

    def _merge_transposes(self, node: Node[Transpose]) -> list[Node]:
        (source,), (output,) = node.inputs, node.outputs
        order, rank = node.op.order, output.ndim
        nodes = Replacement(node)
        if regrouped := self._regrouped(nodes, source):
            source, to_channels_first = regrouped
            order = reordered(to_channels_first, order)
        elif source in self.channels_last:
            source = self.channels_last[source]
            order = reordered(_to_channels_first(rank), order)
        if rank > 2 and order == _to_channels_first(rank):
            self.channels_last[output] = source
        is_identity = order == tuple(range(rank))
        return nodes.finish(Reshape(output.shape) if is_identity else Transpose(order), source)

    def _regrouped(self, nodes: Replacement, value: Value) -> tuple[Value, tuple[int, ...]] | None:
        """`value` with channels last, and the order that moves them back, if it is such a reshape as a head makes.

        That splits an image's channels, say into anchors and classes, or joins its pixels, but does not mix the two.
        """
        reshaping = self.graph.producer(value)
        if value in self.channels_last or not applies(reshaping, Reshape):
            return None
        (images,) = reshaping.inputs
        if images not in self.channels_last or value.shape[:1] != images.shape[:1]:
            return None
        for cut in range(2, value.ndim):
            channels, pixels = value.shape[1:cut], value.shape[cut:]
            if product(channels) == images.shape[1] or product(pixels) == product(images.shape[2:]):
                moved = nodes.add(Reshape((value.shape[0], *pixels, *channels)), self.channels_last[images])
                first_channel = 1 + len(pixels)
                return moved, (0, *range(first_channel, value.ndim), *range(1, first_channel))
        return None

    def _reorder_weights(self, node: Node[MatMul]) -> list[Node]:
        rows, weights = node.inputs
        flattening = self.graph.source(rows)
        if not applies(flattening, Reshape) or flattening.inputs[0] not in self.channels_last:
            return [node]
        (images,) = flattening.inputs
        channels, pixels = images.shape[1], product(images.shape[2:])
        is_constant = weights.ndim == 2 and self.graph.is_constant(behind_views(weights, self.graph)[0])
        if not is_constant or pixels == 1 or not weights.shape[0] == rows.shape[-1] == channels * pixels:
            return [node]
        nodes = Replacement(node)
        by_channel = nodes.add(Reshape((channels, pixels, weights.shape[1])), weights)
        by_pixel = nodes.add(Reshape(weights.shape), nodes.add(Transpose((1, 0, 2)), by_channel))
        return nodes.finish(node.op, nodes.add(Reshape(rows.shape), self.channels_last[images]), by_pixel)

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
