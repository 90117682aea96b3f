"""Stores a table of floats once if it is both gathered and multiplied, as tied embeddings are.

The gather then reads the product's panels. Exporters often write the product's matrix as a transposed copy of the
table, so the two are compared by their contents.
"""

import numpy as np

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import View, apply_views, behind_views
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Constant, Function, Node, TensorType, Value, all_nodes, applies, rewrite_nodes
from dynvm.ir.indexing import as_index
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.indexing import Take
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.ops.views import Transpose
from dynvm.shape_funcs.symbolic import Operand
from dynvm.system import mappings
from dynvm.targets.cpu.operands import PackPanels
from dynvm.te.compute import checked_index

# A row that is read from panels costs a cache line for every element or two. A smaller table is not worth that.
_FEWEST_BYTES = 1 << 16
# So many rows are compared at a time, which stay in the cache while they are read column by column.
_ROWS_AT_ONCE = 256


@operator
class TakeFromPanels(FormulaOp):
    """Pick rows of a table, given as the panels of its transpose. It has so many `rows`, not counting the padding."""

    rows: int
    takes_narrow = True

    @script
    def shape(self, panels: Operand, indices: Operand) -> Shape:
        return (*indices.shape, panels.shape[1])

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED if position == 0 else Access.REPEATED

    def compute(self, out: TensorType, panels: KernelTensor, indices: KernelTensor) -> ElementAt:
        width = panels.shape[2]

        def element(*index: Size) -> Expr:
            row = as_index(checked_index(indices[index[:-1]], self.rows), self.rows)
            return panels[row // width, index[-1], row % width]

        return element


def gather_from_panels(function: Function) -> Function:
    """The gather gets packing nodes of its own, since it may be in another block. Folding finds them equal."""
    packings = [node for node in all_nodes(function.body) if applies(node, PackPanels) and node.inputs[0].ndim == 2]
    if not packings:
        return function
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        if not applies(node, Take) or node.op.axis != 0:
            return [node]
        data, indices = node.inputs
        table = graph.array(data)
        if table is None or table.ndim != 2 or table.nbytes < _FEWEST_BYTES:
            return [node]
        for packing in packings:
            (matrix,) = packing.inputs
            stored, views = behind_views(matrix, graph)
            source = graph.producer(stored)
            fits = matrix.type == TensorType(data.dtype, data.shape[::-1])
            if fits and applies(source, Constant) and _is_tied(table, source.op.array.data, views):
                nodes = Replacement(node)
                own = nodes.define(Value(stored.type, stored.name), source.op)
                panels = nodes.add(packing.op, apply_views(nodes, own, views))
                return nodes.finish(TakeFromPanels(len(table)), panels, indices)
        return [node]

    return rewrite_nodes(function, rewrite)


def _is_tied(table: np.ndarray, stored: np.ndarray, views: list[View]) -> bool:
    """Whether `stored`, through the `views`, has just the bits of the transpose of `table`."""
    if not views:
        matrix = stored
    elif [view.op for view in views] == [Transpose((1, 0))]:
        if stored is table:
            return True
        matrix = stored.T
    else:
        return False
    bits = f"u{table.itemsize}"
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(table), _ROWS_AT_ONCE))
    is_equal = all(np.array_equal(table[part].view(bits).T, matrix[:, part].view(bits)) for part in parts)
    mappings.release(table)
    mappings.release(stored)
    return is_equal
