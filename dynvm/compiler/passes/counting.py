"""Splits each operator whose size depends on the data into steps whose sizes are all known before they run."""

from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.graph import Function, Node, Read, TensorType, Value, map_sizes, rewrite_nodes
from dynvm.ops.primitive import Primitive, TwoPhaseOp
from dynvm.ops.views import Window
from dynvm.shape_funcs.symbolic import evaluate


def separate_counts(function: Function) -> Function:
    """Count, read the count, then fill; or fill to the bound, read the count, and keep that many rows."""
    return rewrite_nodes(
        function, lambda node: _steps(node) if node.defines and isinstance(node.op, Primitive) else [node]
    )


def _steps(node: Node) -> list[Node]:
    (symbol,), origin = node.defines, node.origin
    types = [value.type for value in node.inputs]
    if isinstance(node.op, TwoPhaseOp):
        counter, filler = node.op.phases(node.outputs[0].type, *types)
        shapes, _ = evaluate(counter.shape, *types)
        *carried, count = (Value(TensorType(*kind), counter.title) for kind in zip(counter.dtype(*types), shapes))
        first = Node(counter, node.inputs, (*carried, count), origin=origin)
        last = [Node(filler, tuple(carried), node.outputs, origin=origin)]
    else:
        count, roomy, last = Value(TensorType(int64, ()), "count"), [], []
        for output in node.outputs:
            shape = output.shape
            assert symbol not in sizes.symbols_of(shape[1:]), "a kernel can report the length of the first axis only"
            kind = map_sizes(output.type, lambda size: sizes.substitute(size, {symbol: symbol.upper}))
            roomy.append(Value(kind, output.name))
            kept = Window((0,) * len(shape), (1,) * len(shape), shape)
            last.append(Node(kept, (roomy[-1],), (output,), origin=origin))
        first = Node(node.op, node.inputs, (*roomy, count), origin=origin)
    return [first, Node(Read(), (count,), (), (symbol,), origin=origin), *last]
