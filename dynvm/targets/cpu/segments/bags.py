"""Turns a loop that reduces one slice in each iteration into a single formula.

That is how ONNX spells an embedding bag: iteration `i` reads two offsets, slices the indices between them, gathers
those rows and sums them. No iteration depends on another, so row `i` of the result is the body's formula, with `i` for
the counter and with loads for the offsets.
"""

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import int64, uint64
from dynvm.ir.graph import (
    Define,
    Function,
    Iterate,
    Loop,
    Node,
    Read,
    TensorType,
    applies,
    map_sizes,
    rewrite_nodes,
    values_used,
)
from dynvm.ir.indexing import as_index
from dynvm.ir.sizes import MAX_VALUE, Size, Symbol
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.formulas import Compute, output_of
from dynvm.ops.indexing import Take
from dynvm.ops.primitive import Access, FormulaOp, operator
from dynvm.ops.reductions import Reduce
from dynvm.ops.sources import Reshape, Sizes
from dynvm.ops.views import Remap
from dynvm.te.formula import Formula, operand, symbolic_index

_LONGEST_BODY = 24  # Formulas nest as deeply as the body is long, and lowering recurs on them.


@operator
class ReduceBags(Compute):
    has_ragged_loops = True

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        """The bags are taken to share out the longest tensor of integers, which holds their indices."""
        terms = sizes.maximum(out.shape[0], *(x.size for x in inputs if x.dtype.is_integer))
        return terms * sizes.product(out.shape[1:])


def reduce_bags_at_once(function: Function) -> Function:
    def rewrite(node: Node) -> list[Node]:
        if not applies(node, Loop) or not _has_independent_rows(node) or not _reduces_a_slice(node):
            return [node]
        trips = Node(Define(node.outputs[0].shape[0]), defines=node.defines, origin=node.origin)
        return [trips, _as_formula(node)]

    return rewrite_nodes(function, rewrite)


def _has_independent_rows(loop: Node[Loop]) -> bool:
    """Whether the loop has no state, always runs to its limit, and gives one row of one tensor in each iteration."""
    (body,) = loop.blocks
    if loop.inputs or len(loop.outputs) != 1 or len(loop.defines) != 1 or body.nodes[-1].op != Iterate(1, ()):
        return False
    (row,), (joined,) = body.results, loop.outputs
    return joined.shape == (loop.op.limit, *row.shape[1:]) and row.shape[0] == 1 and 0 not in joined.shape


def _reduces_a_slice(loop: Node[Loop]) -> bool:
    """Whether the body is one reduction over a length that it has read, amid work that is cheap to fuse."""
    (body,) = loop.blocks
    *nodes, _ = body.nodes
    reads = [node for node in nodes if applies(node, Read)]
    reductions = [node for node in nodes if applies(node, Reduce)]
    others = [node for node in nodes if node not in reads + reductions]
    if len(reductions) != 1 or len(nodes) > _LONGEST_BODY or any(read.inputs[0].size != 1 for read in reads):
        return False
    if not all(isinstance(node.op, Remap | Reshape | Sizes | Map | Cast | Take) for node in others):
        return False
    (reduction,) = reductions
    offsets = {symbol for read in reads for symbol in read.defines}
    is_ragged = not offsets.isdisjoint(sizes.symbols_of(reduction.inputs[0].shape))
    has_plain_dtypes = not any(value.dtype.is_narrow or value.dtype is uint64 for value in values_used(loop))
    # A broadcast of the total would compute it many times.
    is_used_once = reduction.outputs[0].size == body.results[0].size
    return is_ragged and has_plain_dtypes and is_used_once


def _as_formula(loop: Node[Loop]) -> Node:
    (body,) = loop.blocks
    (joined,) = loop.outputs
    captured = values_used(loop)
    index = symbolic_index(joined.shape)
    known: dict[Symbol, Size] = {body.defines[0]: index[0]}
    tensors = {value: operand(position, value.shape, value.dtype) for position, value in enumerate(captured)}

    def specialised(size: Size) -> Size:
        return sizes.substitute(size, known)

    for node in body.nodes[:-1]:
        inputs = [tensors[value] for value in node.inputs]
        if applies(node, FormulaOp):
            kind = map_sizes(node.outputs[0].tensor_type, specialised)
            tensors[node.outputs[0]] = output_of(map_sizes(node.op, specialised), kind, inputs)
        else:
            known[node.defines[0]] = _read(inputs[0])
    formula = Formula.of(index, joined.shape, tensors[body.results[0]][0, *index[1:]])
    op = ReduceBags("reduce_bags", formula, formula.sizes, joined.shape, (Access.REPEATED,) * len(captured))
    return Node(op, captured, loop.outputs, origin=loop.origin)


def _read(tensor: KernelTensor) -> Size:
    """The only element as a size, saturated as by `Read`. It is taken in two parts, since no index is negative."""
    value = exprs.cast(tensor[(0,) * tensor.ndim], int64)
    value = exprs.op("max", exprs.op("min", value, MAX_VALUE), -MAX_VALUE)
    above, below = (as_index(exprs.op("max", part, 0), MAX_VALUE + 1) for part in (value, -value))
    return above - below
