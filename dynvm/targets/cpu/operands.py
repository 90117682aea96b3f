"""The two operands of the register tile: rows on the left, and a panel on the right.

The left operand is never copied. Each of its rows is a series of *segments* of equal length, and the tile asks for one
segment at a time. A row of a matrix is a single segment. A convolution's row is its window, whose segments lie apart.

The right operand is cut into *panels*, each as wide as the tile. A panel is stored row after row, so that the
micro-kernel reads it in order.
"""

from typing import TypeAlias

import attrs

from dynvm.hybrid import tensors
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, int64, pointer_to
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.primitive import ElementAt, FormulaOp, operator
from dynvm.shape_funcs.symbolic import Operand


@attrs.frozen(eq=False)
class Rows:
    """The rows of `matrix` from `start` on. It may be any view, or a computation that was fused into the kernel."""

    matrix: KernelTensor
    start: Size = 0
    segments = 1

    @script
    def segment(self, row: Size, number: Size) -> KernelTensor:
        return self.matrix[self.start + row]


@attrs.frozen(eq=False)
class ListedRows:
    """The rows of `matrix` whose numbers `order` has from `start` on."""

    matrix: KernelTensor
    order: KernelTensor
    start: Size
    segments = 1

    @script
    def segment(self, row: Size, number: Size) -> KernelTensor:
        listed = self.order[self.start + row]  # Naming it keeps the load out of the loop along the row.
        return self.matrix[listed]


@attrs.frozen(eq=False)
class IndirectRows:
    """Rows whose segments, each of `length` elements, lie at `addresses[row, segment]`: an indirection buffer."""

    addresses: KernelTensor
    length: Size
    dtype: DType

    @property
    def segments(self) -> Size:
        return self.addresses.shape[1]

    @script
    def segment(self, row: Size, number: Size) -> KernelTensor:
        address = self.addresses[row, number]
        return at_address(address, self.dtype, self.length)


LeftOperand: TypeAlias = Rows | ListedRows | IndirectRows


def address_of(element: Expr) -> Expr:
    """Where an element of a tensor in memory lies, as an integer. The element itself is not loaded."""
    pointer, index = element.args
    return exprs.cast(pointer + index, int64)


def at_address(address: Expr, dtype: DType, length: Size) -> KernelTensor:
    """The vector that starts at an address which `address_of` gave."""
    return tensors.buffer(exprs.cast(address, pointer_to(dtype)), (length,), writable=False)


@operator
class PackPanels(FormulaOp):
    """Matrices `[..., depth, columns]` as panels `[..., panel, depth, width]`. The last one is padded with zeros."""

    width: int
    always_folds = True
    takes_narrow = True
    takes_strings = False

    @script
    def shape(self, b: Operand) -> Shape:
        *stack, depth, columns = b.shape
        return (*stack, ceildiv(columns, self.width), depth, self.width)

    def compute(self, out: TensorType, b: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            *stack, panel, k, j = index
            column = panel * self.width + j
            is_inside = sizes.less(column, b.shape[-1])
            return exprs.choose(is_inside, lambda: b[*stack, k, column], lambda: exprs.cast(0, b.dtype))

        return element
