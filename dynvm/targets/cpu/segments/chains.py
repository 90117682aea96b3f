"""Several reductions over the same segments as one formula, such as a segment softmax and the sum that it weighs.

A *chain* is computed destination by destination. Each of its values has a row either for that destination or for each
update in its segment, so to gather a result back by the scatter's own index is to read the destination's row.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, HasDType, int64, pointer_to
from dynvm.ir.exprs import Expr, Load, cast, var_of
from dynvm.ir.graph import Operator, TensorType
from dynvm.ir.indexing import as_index, ravel, unravel
from dynvm.ir.sizes import Shape, Size, Symbol, product
from dynvm.ops.formulas import output_of
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.segments.reducing import ReduceSegments
from dynvm.te.compute import Reduce, RowTable, Table

# A value's row, given a place in the segment. The destination's own values are the same for every place.
_RowAt: TypeAlias = Callable[[Size], KernelTensor]


@operator
class Link(Operator):
    """One value of a chain. It is `op` on the rows of earlier links, or without an `op` it is an operand's row."""

    op: FormulaOp | None
    inputs: tuple[int, ...]
    row: Shape
    dtype: DType
    per_update: bool
    is_staged: bool = False  # whether it is computed once, into scratch


@operator
class ReduceChain(FormulaOp):
    """The last of `links`. The inputs are the outputs of `GroupByDestination`, and then the links' operands."""

    links: tuple[Link, ...]
    shared: tuple[bool, ...]  # for each operand, whether it is the same for all rows
    destinations: Size
    has_loops = True
    has_ragged_loops = True

    @property
    def title(self) -> str:
        return "_".join(["segment", *(link.op.combine for link in self.links if isinstance(link.op, ReduceSegments))])

    def dtype(self, *inputs: HasDType) -> DType:
        return self.links[-1].dtype

    @script
    def shape(self, *inputs: Operand) -> Shape:
        return (self.destinations,) + self.links[-1].row

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        of_operands = (Access.REPEATED if is_shared else Access.ONCE for is_shared in self.shared)
        return (Access.STORED, Access.STORED, *of_operands)[position]

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return inputs[1].size * sum(product(link.row) for link in self.links if link.per_update)

    def compute(self, out: TensorType, starts: KernelTensor, order: KernelTensor, *operands: KernelTensor) -> ElementAt:
        @functools.cache
        def result(destination: Size) -> KernelTensor:
            segment = _Segment(starts, order, destination)
            rows: list[_RowAt] = []
            for link in self.links:
                if link.op is None:
                    row_at = segment.read(link, operands[link.inputs[0]])
                elif isinstance(link.op, ReduceSegments):
                    row_at = segment.fold(link.op.combine, *(rows[at] for at in link.inputs))
                else:
                    row_at = _applied(link.op, link, [rows[at] for at in link.inputs])
                rows.append(segment.staged(link, row_at) if link.is_staged else row_at)
            return rows[-1](0)

        return lambda destination, *index: result(destination)[index]


def _applied(op: FormulaOp, link: Link, inputs: list[_RowAt]) -> _RowAt:
    return lambda place: output_of(op, TensorType(link.dtype, link.row), [row_at(place) for row_at in inputs])


class _Segment:
    """The updates for one destination."""

    def __init__(self, starts: KernelTensor, order: KernelTensor, destination: Size) -> None:
        self.order = order
        self.destination = destination
        self.first = as_index(starts[destination], order.size + 1)
        self.length = as_index(starts[destination + 1] - starts[destination], order.size + 1)
        # All the loops share this expression, which tells lowering that they are empty together.
        self.extent = cast(self.length, int64)

    def counter(self) -> Symbol:
        return Symbol("r", upper=self.length - 1)

    def read(self, link: Link, operand: KernelTensor) -> _RowAt:
        def row_at(place: Size) -> KernelTensor:
            if operand.shape == link.row:  # It is broadcast to all the rows.
                return operand
            own = as_index(self.order[self.first + place], self.order.size) if link.per_update else self.destination
            at = 0 if operand.shape[0] == 1 else own
            return KernelTensor(link.row, link.dtype, lambda *index: operand[at, *index])

        return row_at

    def fold(self, combine: str, initial: _RowAt, updates: _RowAt) -> _RowAt:
        start = initial(0)

        @functools.cache
        def element(*index: Size) -> Expr:
            place = self.counter()
            total = Reduce(combine, place, self.extent, updates(place)[index])
            # Adding an empty sum would turn -0.0 into 0.0.
            return exprs.select(self.extent > 0, exprs.op(combine, start[index], total), start[index])

        return lambda place: KernelTensor(start.shape, start.dtype, element)

    def staged(self, link: Link, row_at: _RowAt) -> _RowAt:
        """The same rows, in scratch. One element for the destination needs none, since lowering hoists it."""
        width = product(link.row)
        place = self.counter() if link.per_update else 0
        column = Symbol("j", upper=width - 1) if width != 1 else 0
        table = row_at(place)[unravel(column, link.row)]
        if isinstance(column, Symbol):
            table = RowTable(pointer_to(link.dtype), var_of(column), width, table)
        if isinstance(place, Symbol):
            table = Table(pointer_to(link.dtype), var_of(place), self.extent, table)
        elif width == 1:
            return lambda at: KernelTensor(link.row, link.dtype, lambda *index: table)

        def stored_row(at: Size) -> KernelTensor:
            first = at * width if link.per_update else 0
            return KernelTensor(link.row, link.dtype, lambda *index: Load(table, first + ravel(index, link.row)))

        return stored_row
