"""The operators behind users' tensor expressions: a formula, and a kernel under a schedule."""

from collections.abc import Callable

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType
from dynvm.ir.exprs import Const, Var, var_of, walk
from dynvm.ir.graph import TensorType
from dynvm.ir.loops import Body
from dynvm.ir.sizes import Shape
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, LoweredOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import Sweep
from dynvm.te.formula import Element, Formula


@operator
class Compute(FormulaOp):
    """`formula`, with `values` for its sizes."""

    name: str
    formula: Formula
    extents: Shape
    values: Shape

    @property
    def title(self) -> str:
        return self.name

    @property
    def has_loops(self) -> bool:  # type: ignore[override]
        return any(isinstance(node, Sweep) for node in walk([self.formula.value]))

    def dtype(self, *inputs: HasDType) -> DType:
        return self.formula.value.dtype

    @script
    def shape(self, *inputs: Operand) -> Shape:
        return self.extents

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        nodes, index = list(walk([self.formula.value])), self.formula.index
        reads = {
            tuple(arg.value if isinstance(arg, Const) else id(arg) for arg in node.args)
            for node in nodes
            if isinstance(node, Element) and node.position == position
        }
        if reads == {tuple(id(var_of(at)) for at in index)} and inputs[position].shape == out.shape:
            return Access.ELEMENTWISE
        counters = {id(var_of(at)) for at, extent in zip(index, self.extents) if extent != 1}
        counters |= {id(node.var) for node in nodes if isinstance(node, Sweep)}
        return Access.ONCE if len(reads) == 1 and counters <= set(*reads) else Access.REPEATED

    def compute(self, out: TensorType, *inputs: KernelTensor) -> ElementAt:
        return self.formula.element(inputs, self.values)


@operator
class Scheduled(LoweredOp):
    """A kernel under a user's schedule, for one target. `write` takes its buffers and the `values` of its dims."""

    name: str
    write: Callable[[list[Var], Shape], Body]
    values: Shape
    runs_on_host = False

    @property
    def title(self) -> str:
        return self.name

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def statements(self, buffers: list[Var]) -> Body:
        return self.write(buffers, self.values)
