"""Splits each operator whose size depends on the data into steps whose sizes are all known before they run."""

from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.graph import Function, Node, Read, TensorType, Value, applies, map_sizes, rewrite_nodes
from dynvm.ops.primitive import Primitive, TwoPhaseOp
from dynvm.ops.views import Window
from dynvm.shape_funcs.symbolic import evaluate


def separate_counts(function: Function) -> Function:
    """Lower every `at_most`, of built-in operators and of users'. A node defines a symbol for each of its counts."""

    def separate(node: Node) -> list[Node]:
        if applies(node, TwoPhaseOp):
            return _count_then_fill(node)
        if node.defines and isinstance(node.op, Primitive):
            return _fill_then_cut(node)
        return [node]

    return rewrite_nodes(function, separate)


def _count_then_fill(node: Node[TwoPhaseOp]) -> list[Node]:
    """The output is allocated only once the count has been read."""
    types = [value.tensor_type for value in node.inputs]
    counter, filler = node.op.phases(node.outputs[0].tensor_type, *types)
    dtypes = counter.dtype(*types)
    assert isinstance(dtypes, tuple)
    shapes, _ = evaluate(counter.shape, *types)
    *carried, count = (Value(TensorType(dtype, shape), counter.title) for dtype, shape in zip(dtypes, shapes))
    return [
        Node(counter, node.inputs, (*carried, count), origin=node.origin),
        Node(Read(), (count,), (), node.defines, origin=node.origin),
        Node(filler, tuple(carried), node.outputs, origin=node.origin),
    ]


def _fill_then_cut(node: Node) -> list[Node]:
    """The kernel gets outputs as large as the bounds, and stores each count. Windows then keep what it has filled."""
    bounds = {symbol: symbol.upper for symbol in node.defines}
    filled: list[Value] = []
    cuts: list[Node] = []
    for output in node.outputs:
        bounded = map_sizes(output.tensor_type, lambda size: sizes.substitute(size, bounds))
        if bounded == output.type:
            filled.append(output)
            continue
        filled.append(Value(bounded, output.name))
        window = Window(starts=(0,) * output.ndim, steps=(1,) * output.ndim, extents=output.shape)
        cuts.append(Node(window, (filled[-1],), (output,), origin=node.origin))
    counts = [Value(TensorType(int64, ()), "count") for _ in node.defines]
    kernel = Node(node.op, node.inputs, (*filled, *counts), origin=node.origin)
    reads = [Node(Read(), (count,), (), (symbol,), origin=node.origin) for count, symbol in zip(counts, node.defines)]
    return [kernel, *reads, *cuts]
