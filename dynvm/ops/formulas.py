"""The operator that holds a formula as data, and the way from any regular operator to its elements."""

from __future__ import annotations

from collections.abc import Sequence

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.exprs import Const
from dynvm.ir.graph import Constant, TensorType
from dynvm.ir.sizes import Shape
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import compute
from dynvm.te.formula import Formula, depth_of

# Nothing is fused into a deeper formula: a chain of five such would be as deep as lowering can recurse.
_DEEPEST_FUSED = 40


@operator
class Compute(FormulaOp):
    """A user's formula, with `values` for its sizes: one output of an operator, or a stage of `dynvm.kernels`."""

    name: str
    formula: Formula
    values: Shape
    extents: Shape
    accesses: tuple[Access, ...]

    @staticmethod
    def of(name: str, formula: Formula, values: Shape, operand_shapes: Sequence[Shape]) -> Compute:
        """How it reads its operands is settled here, since the builder knows best which sizes are equal."""
        known = dict(zip(formula.sizes, values, strict=True))
        extents = tuple(sizes.substitute(size, known) for size in formula.shape)

        def access(position: int, shape: Shape) -> Access:
            if shape == extents and formula.reads_own_index(position):
                return Access.ELEMENTWISE
            if formula.reads_distinct_elements(position):
                return Access.ONCE
            reads = formula.reads_per_element(position)
            if reads is None:
                return Access.REPEATED
            all_reads = sizes.product(extents) * sizes.substitute(reads, known)
            return Access.ONCE if sizes.provably_le(all_reads, sizes.product(shape)) else Access.REPEATED

        if depth_of(formula.value) > _DEEPEST_FUSED:
            accesses = tuple(Access.REPEATED for _ in operand_shapes)
        else:
            accesses = tuple(access(position, shape) for position, shape in enumerate(operand_shapes))
        return Compute(name, formula, values, extents, accesses)

    @property
    def title(self) -> str:
        return self.name

    @property
    def has_loops(self) -> bool:
        return self.formula.has_loops

    def dtype(self, *inputs: HasDType) -> DType:
        return self.formula.value.dtype

    @script
    def shape(self, *inputs: Operand) -> Shape:
        return self.extents

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return self.accesses[position]

    def compute(self, out: TensorType, *inputs: KernelTensor) -> ElementAt:
        return self.formula.element(inputs, self.values)


def output_of(
    op: FormulaOp | Constant, out: TensorType, inputs: Sequence[KernelTensor], culprit: int | None = None
) -> KernelTensor:
    """The output of a regular operator, or of a constant of one element, as a tensor that is computed where it is read.

    Its failed checks are blamed on `culprit`.
    """
    if isinstance(op, FormulaOp):
        return compute(out.shape, out.dtype, op.compute(out, *inputs), culprit)
    number = Const(op.array.data.view(out.dtype.numpy).item(), out.dtype)
    return compute(out.shape, out.dtype, lambda *index: number, culprit)
