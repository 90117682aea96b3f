"""A scatter as a formula, given its updates grouped by destination.

The updates fuse into it, so a message is gathered, scaled and added in registers, and is never stored. One thread
folds each segment, in the order of the updates, and a long sum is taken in blocks like any other.
"""

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import as_index, ravel, unravel
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te import compute as te


@operator
class ReduceSegments(FormulaOp):
    """`ScatterND(depth, combine)`, with the outputs of `GroupByDestination` in place of the indices."""

    depth: int
    combine: str
    has_loops = True
    has_ragged_loops = True

    @property
    def title(self) -> str:
        return f"segment_{self.combine}"

    @script
    def shape(self, x: Operand, starts: Operand, order: Operand, updates: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return (Access.ELEMENTWISE, Access.STORED, Access.STORED, Access.ONCE)[position]

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return inputs[-1].size

    def compute(
        self, out: TensorType, x: KernelTensor, starts: KernelTensor, order: KernelTensor, updates: KernelTensor
    ) -> ElementAt:
        listed = updates.shape[: updates.ndim - (x.ndim - self.depth)]

        def element(*index: Size) -> exprs.Expr:
            destination = ravel(index[: self.depth], x.shape[: self.depth])
            first = as_index(starts[destination], order.size + 1)
            length = starts[destination + 1] - starts[destination]

            def term(step: Size) -> exprs.Expr:
                update = as_index(order[first + step], order.size)
                return updates[*unravel(update, listed), *index[self.depth :]]

            total = te.reduce(self.combine, (as_index(length, order.size + 1),), term)
            # Adding an empty sum would turn -0.0 into 0.0.
            return exprs.select(length > 0, exprs.op(self.combine, x[index], total), x[index])

        return element
