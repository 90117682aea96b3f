"""Computes a small linear layer inside the segment reduction that follows it, as in a point cloud's voxel encoder.

Such a product takes less time than its result takes to store and read back. As a formula it fuses, and is not stored.
"""

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, applies, rewrite_nodes
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.elementwise import Map
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import ElementAt, FormulaOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.segments.reducing import ReduceSegments

# The formula loads a weight for each multiplication, so with more terms or weights the register tile is quicker.
_MOST_TERMS = 16
_MOST_WEIGHTS = 2048
_FEWEST_COLUMNS = 8  # Its vectors run along the columns.


@operator
class ShortProduct(FormulaOp):
    """The product of two matrices, with its `terms` written out."""

    terms: int

    @script
    def shape(self, x: Operand, weights: Operand) -> Shape:
        return x.shape[0], weights.shape[1]

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * self.terms * out.size

    def compute(self, out: TensorType, x: KernelTensor, weights: KernelTensor) -> ElementAt:
        def element(row: Size, column: Size) -> exprs.Expr:
            total: exprs.Expr = x[row, 0] * weights[0, column]
            for term in range(1, self.terms):
                total = exprs.op("fma", x[row, term], weights[term, column], total)
            return total

        return element


def inline_short_products(function: Function) -> Function:
    graph = DefUse(function)
    updates = [node.inputs[-1] for node in all_nodes(function.body) if applies(node, ReduceSegments)]
    products = {product for value in updates for product in _products_behind(value, graph)}

    def rewrite(node: Node) -> list[Node]:
        if node not in products:
            return [node]
        terms, columns = node.inputs[1].shape
        if not isinstance(terms, int) or not 1 <= terms <= _MOST_TERMS:
            return [node]
        if not sizes.provably_le(_FEWEST_COLUMNS, columns) or not sizes.provably_le(terms * columns, _MOST_WEIGHTS):
            return [node]
        return Replacement(node).finish(ShortProduct(terms), *node.inputs)

    return rewrite_nodes(function, rewrite)


def _products_behind(updates: Value, graph: DefUse) -> list[Node]:
    """The products of matrices whose results go into `updates` through elementwise work, and nowhere else."""
    found = []
    pending = [updates]
    while pending:
        node = graph.source(pending.pop())
        if applies(node, Map):
            pending += [value for value in node.inputs if value.shape == updates.shape]
        elif node and node.op == MatMul() and all(x.ndim == 2 and x.dtype is float32 for x in node.inputs):
            found.append(node)
    return found
