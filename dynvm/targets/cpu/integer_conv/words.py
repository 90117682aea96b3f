"""The operands of an integer convolution as the tile takes them: 32-bit words, each with several terms of a sum."""

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, int32
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.primitive import ElementAt, FormulaOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.operands import address_of, at_address


@operator
class PackFilters(FormulaOp):
    """Matrices `[..., depth, columns]` as panels `[..., panel, word, width, terms]`, padded with zeros.

    The `terms` that a word will hold lie side by side. They keep their dtype, and a kernel widens them if it must.
    """

    width: int
    terms: int
    always_folds = True

    @script
    def shape(self, filters: Operand) -> Shape:
        *stack, depth, columns = filters.shape
        return (*stack, ceildiv(columns, self.width), ceildiv(depth, self.terms), self.width, self.terms)

    def compute(self, out: TensorType, filters: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Expr:
            *stack, panel, word, j, term = index
            k = word * self.terms + term
            column = panel * self.width + j
            is_inside = sizes.less(k, filters.shape[-2]) * sizes.less(column, filters.shape[-1])
            return exprs.choose(is_inside, lambda: filters[*stack, k, column], lambda: exprs.cast(0, out.dtype))

        return element


def as_words(stored: KernelTensor, *shape: Size) -> KernelTensor:
    """The words from the start of a contiguous tensor on, under this shape."""
    start = address_of(stored[(0,) * stored.ndim])
    return at_address(start, int32, sizes.product(shape)).reshape(*shape)


def centred(levels: KernelTensor, zero: Expr, dtype: DType) -> KernelTensor:
    """`levels - zero` in `dtype`, computed as it is read."""
    return KernelTensor(levels.shape, dtype, lambda *index: exprs.cast(levels[index], dtype) - exprs.cast(zero, dtype))
