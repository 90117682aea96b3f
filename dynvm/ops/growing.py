"""The operators by which state grows in place. Only `compiler/passes/growth.py` builds them.

A state that grows along an axis lies in a *buffer*, whose size on that axis is its *room*. The state is the first rows
of that. In a stream the buffer is the stream's own, and has room to spare. In any other call it is the caller's array,
or an exact copy of that, so its room is its length. `state` is a position among the function's states.
"""

import attrs

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.graph import Operator, TensorType, register
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.shape_funcs.common import with_axis
from dynvm.shape_funcs.symbolic import Operand


@register
@attrs.frozen
class OpenBuffer(Operator):
    """The buffer of a state of this `length`, to be read. This defines its room."""

    state: int
    axis: int
    length: Size


@register
@attrs.frozen
class GrowBuffer(Operator):
    """The buffer of a state of this `length`, with room for the `wanted` rows, to be written. This defines its room.

    The state may have any shape with as many elements as those rows. A second output, if there is one, is the same
    buffer, for the kernel that writes a row to read it first.

    The rows from `first` to `end` are about to change. A stream puts aside those that it has, in case the step fails.
    """

    state: int
    axis: int
    length: Size
    wanted: Size
    first: Size
    end: Size


@register
@attrs.frozen
class CloseBuffer(Operator):
    """A grown buffer under the shape of its first rows. Only a stream knows its room, so it can only be returned."""


@operator
class Overwrite(FormulaOp):
    """The first input, with the second in place of its rows from `start` along `axis`.

    Its kernel stores only those rows.
    """

    axis: int
    start: Size
    takes_narrow = True
    updates_first = True

    @script
    def shape(self, buffer: Operand, rows: Operand) -> Shape:
        for axis, (room, count) in enumerate(zip(buffer.shape, rows.shape)):
            fits = self.start + count <= room if axis == self.axis else count == room
            assert fits, f"the buffer is {buffer.shape}, so it cannot take rows of {rows.shape} from {self.start}"
        return buffer.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE if position else Access.STORED

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 0

    def compute(self, out: TensorType, buffer: KernelTensor, rows: KernelTensor) -> ElementAt:
        def element(*index: Size) -> exprs.Expr:
            row = index[self.axis] - self.start
            is_new = sizes.minimum(sizes.less_equal(0, row), sizes.less(row, rows.shape[self.axis]))
            return exprs.choose(is_new, lambda: rows[with_axis(index, self.axis, row)], lambda: buffer[index])

        return element

    def slot(self, out: KernelTensor, rows: KernelTensor) -> KernelTensor:
        """Where in the output the rows go."""
        return out.view(rows.shape, lambda at: with_axis(at, self.axis, self.start + at[self.axis]))
