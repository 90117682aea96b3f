"""The operators that the builder itself needs: tensors made of sizes, reshaping, and compiled shape functions."""

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor, axis_groups
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import ravel
from dynvm.ir.loops import Body
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, ScriptOp, operator
from dynvm.shape_funcs.scanning import ShapeScanner
from dynvm.shape_funcs.symbolic import Operand


@operator
class Sizes(FormulaOp):
    """A small tensor whose elements are sizes. It lives in registers, and a kernel that reads it gets those."""

    values: Shape
    extents: tuple[int, ...]
    element: DType

    def dtype(self, *inputs: HasDType) -> DType:
        return self.element

    @script
    def shape(self) -> Shape:
        return self.extents

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        return True

    def compute(self, out: TensorType) -> ElementAt:
        def pick(index: Shape, chosen: Shape = ()) -> exprs.Expr:
            """An index that comes from data is compared as it is: arithmetic on sizes would hide its check."""
            if len(chosen) == len(index):
                return exprs.cast(self.values[ravel(chosen, self.extents)], int64)
            at = index[len(chosen)]
            last = self.extents[len(chosen)] - 1
            if isinstance(at, int):
                return pick(index, (*chosen, min(max(at, 0), last)))
            picked = pick(index, (*chosen, last))
            for position in range(last):
                picked = exprs.select(exprs.cast(at, int64) == position, pick(index, (*chosen, position)), picked)
            return picked

        return lambda *index: pick(index)


@operator
class Reshape(FormulaOp):
    """The same elements, in the same order, under a shape that is known to hold as many."""

    extents: Shape
    takes_narrow = True

    @script
    def shape(self, x: Operand) -> Shape:
        return self.extents

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        """Splitting an axis costs a multiplication, but merging two would cost a division."""
        old = inputs[0].shape
        return all(sum(size != 1 for size in old[group]) <= 1 for group, _ in axis_groups(old, out.shape))

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        return 0

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        reshaped = x.reshape(*out.shape)
        return lambda *index: reshaped[index]


@operator
class ScanShape(ScriptOp):
    """The `length` sizes that the shape function of `of` gives, found by running it on the data."""

    of: Primitive
    length: int

    def dtype(self, *inputs: HasDType) -> DType:
        return int64

    @script
    def shape(self, *inputs: Operand) -> Shape:
        return (self.length,)

    def lower(self, *tensors: KernelTensor) -> Body:
        *operands, row = tensors
        scanner = ShapeScanner()
        scanner.scan(self.of.shape, operands, row)
        return tuple(scanner.body)
