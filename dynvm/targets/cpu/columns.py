"""Transposes a matrix once where many of its columns are taken one by one, as a detector takes each class's scores.

Each such slice would otherwise go through all of the matrix's memory, in a kernel that is too small for threads.
"""

from collections import Counter

import attrs

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Function, Node, TensorType, Value, applies
from dynvm.ir.sizes import Shape
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Window
from dynvm.shape_funcs.symbolic import Operand

# The few columns of a box or a colour share their cache lines anyway.
_FEWEST_COLUMNS = 8
# At least this share of the columns must be taken.
_LEAST_SHARE = 1 / 4


@operator
class ByColumn(FormulaOp):
    """The last axis comes first. Unlike a `Transpose`, it is not repeated in each of its readers."""

    takes_narrow = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape[-1:] + x.shape[:-1]

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda column, *row: x[*row, column]


def transpose_sliced_columns(function: Function) -> Function:
    return attrs.evolve(function, body=_rewrite(function.body))


def _rewrite(block: Block) -> Block:
    taken = Counter(node.inputs[0] for node in block.nodes if _takes_a_column(node))
    transposed: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in block.nodes:
        if not applies(node, Window) or not _takes_a_column(node) or not _is_worth_it(node.inputs[0], taken):
            nodes.append(attrs.evolve(node, blocks=tuple(map(_rewrite, node.blocks))) if node.blocks else node)
            continue
        (x,) = node.inputs
        made = Replacement(node)
        if x not in transposed:
            transposed[x] = made.add(ByColumn(), x)
        starts = (node.op.starts[-1], *node.op.starts[:-1])
        column = made.add(Window(starts, (1,) * x.ndim, (1, *x.shape[:-1])), transposed[x])
        nodes += made.finish(Reshape(node.outputs[0].shape), column)
    return attrs.evolve(block, nodes=tuple(nodes))


def _takes_a_column(node: Node) -> bool:
    if not applies(node, Window) or node.inputs[0].ndim < 2:
        return False
    rows = node.inputs[0].shape[:-1]
    return node.op.extents == (*rows, 1) and set(node.op.steps[:-1]) == {1} and sizes.product(rows) != 1


def _is_worth_it(x: Value, taken: Counter[Value]) -> bool:
    columns = x.shape[-1]
    return isinstance(columns, int) and taken[x] >= max(_FEWEST_COLUMNS, columns * _LEAST_SHARE)
