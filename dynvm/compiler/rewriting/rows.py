"""Which operators treat each row along an axis by itself, for the passes that compute only some rows.

Axes count from the end, so that operands which broadcast against each other agree on them.
"""

from collections.abc import Iterable

from dynvm.ir import sizes
from dynvm.ir.graph import Node, Operator, Value, applies, evolved
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.attention import Attention
from dynvm.ops.elementwise import Map
from dynvm.ops.gelu import Gelu
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Conversion
from dynvm.ops.normalisation import Normalise
from dynvm.ops.primitive import Primitive
from dynvm.ops.quantisation import Dequantise, Quantise
from dynvm.ops.reductions import Reduce
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Expand, Transpose, Window


def is_product(node: Node) -> bool:
    return applies(node, MatMul) or (applies(node, Primitive) and node.op.column_axis is not None)


def is_elementwise(node: Node) -> bool:
    """Those that check their operands do not count, since a row that is left out would go unchecked."""
    if applies(node, Map):
        return not node.op.may_fail(node.inputs[0].dtype)
    return isinstance(node.op, Conversion | Gelu | Quantise | Dequantise)


def stride_of(shape: Shape, axis: int) -> Size:
    return sizes.product(shape[len(shape) + axis + 1 :])


def find_axis(shape: Shape, size: Size, stride: Size) -> int | None:
    """The axis of `shape` that has this size and this stride."""
    matches = (axis for axis in range(-len(shape), 0) if shape[axis] == size and stride_of(shape, axis) == stride)
    return next(matches, None)


def input_axes(node: Node, axis: int) -> dict[int, int] | None:
    """By position, the axis of each input whose rows give the output's rows along `axis`, one for one.

    The other inputs are the same for every row. An input that broadcasts may still turn out to have only one row.
    It is None if a row of the output depends on others, or if the operator is not known to keep them apart.
    """
    if len(node.outputs) != 1 or not applies(node, Primitive):
        return None
    shape = node.outputs[0].shape
    if is_product(node):
        return {0: axis} if axis != -1 and node.inputs[1].ndim == 2 else None
    if is_elementwise(node) or isinstance(node.op, Expand):
        return _varying(enumerate(node.inputs), axis)
    match node.op:
        case Normalise(axes=axes) | Reduce(axes=axes) if len(shape) + axis not in axes:
            return {0: axis}
        case Transpose(order):
            return {0: order[axis] - len(shape)}
        case Reshape():
            found = find_axis(node.inputs[0].shape, shape[axis], stride_of(shape, axis))
            return None if found is None else {0: found}
        case Window(starts, steps) if (starts[axis], steps[axis], shape[axis]) == (0, 1, node.inputs[0].shape[axis]):
            return {0: axis}
        case Concat(joined) if joined != len(shape) + axis:
            return dict.fromkeys(range(len(node.inputs)), axis)
        case Attention() if axis == -2:
            q, _, _, *extras = enumerate(node.inputs)
            return _varying([q, *extras], axis)
    return None


def _varying(inputs: Iterable[tuple[int, Value]], axis: int) -> dict[int, int]:
    return {position: axis for position, x in inputs if x.ndim >= -axis and x.shape[axis] != 1}


def with_output_shape(op: Operator, shape: Shape) -> Operator:
    """An operator that `input_axes` accepts, for an output that has another number of rows."""
    if isinstance(op, Attention):
        return evolved(op, extents=(*op.extents[:-2], shape[-2], op.extents[-1]))
    if isinstance(op, Reshape | Window | Expand):
        return evolved(op, extents=shape)
    return op
