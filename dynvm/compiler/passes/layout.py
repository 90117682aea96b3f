"""Carries the channels-last layout from one convolution to the next, through the operators between them."""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, rewrite_nodes
from dynvm.ops.convolution import Conv
from dynvm.ops.primitive import Access, Primitive, reordered
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose


def _to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def carry_layout(function: Function) -> Function:
    """Move each transpose to channels first past its readers, until it meets its inverse or one that needs it."""
    if not any(isinstance(node.op, Conv) for node in all_nodes(function.body)):
        return function
    last: dict[Value, Value] = {}  # for a tensor with channels first, the same one with channels last

    def rule(node: Node) -> list[Node]:
        op, nodes = node.op, Replacement(node)
        if not isinstance(op, Primitive) or len(node.outputs) != 1:
            return [node]
        (output,), rank = node.outputs, node.outputs[0].ndim
        if isinstance(op, Transpose):
            (source,), order = node.inputs, op.order
            if source in last:
                source, order = last[source], reordered(_to_first(rank), order)
            if rank > 2 and order == _to_first(rank):
                last[output] = source
            return nodes.finish(Reshape(output.shape) if order == tuple(range(rank)) else Transpose(order), source)
        follows = any(value in last and value.ndim == rank for value in node.inputs)
        if not follows or (moved := op.permuted(_to_last(rank))) is None:
            return [node]

        def operand(position: int, value: Value) -> Value:
            shape = value.shape
            if len(shape) == rank and value in last:
                return last[value]
            if (
                0 < len(shape) < rank
                and op.access(position, output.type, *(x.type for x in node.inputs)) is Access.ELEMENTWISE
            ):
                value = nodes.add(Reshape((1,) * (rank - len(shape)) + shape), value)
            return nodes.add(Transpose(_to_last(rank)), value) if value.ndim == rank else value

        kind = TensorType(output.dtype, reordered(output.shape, _to_last(rank)))
        last[output] = nodes.add(moved, *(operand(*pair) for pair in enumerate(node.inputs)), kind=kind)
        return nodes.finish(Transpose(_to_first(rank)), last[output])

    return rewrite_nodes(function, rule)
