"""The step of GELU, `1 + erf(x * scale)`, which is much cheaper as one function than as its parts."""

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.cpu import mathlib
from dynvm.cpu.processor import Processor
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.sizes import Shape
from dynvm.ops.elementwise import Map
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.shape_funcs.symbolic import Operand


@operator
class ErfPlusOne(FormulaOp):
    scale: float

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: mathlib.erf_plus_one(x[index], self.scale)


def recognise_gelu(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    if node.op != Map("add") or (kind := node.outputs[0].type).dtype is not float32:
        return None
    for step, one in node.inputs, node.inputs[::-1]:
        if graph.number(one) == 1 and step.type == kind and (inside := graph.operands(step, Map("erf"))):
            x, scale = inside[0], 1.0
            for function, power in ("mul", 1), ("div", -1):
                scaled, factor = graph.operands(inside[0], Map(function)) or (None, None)
                if scaled and scaled.type == kind and 1e-3 < abs(graph.number(factor) or 0) < 1e3:
                    x, scale = scaled, graph.number(factor) ** power
            return [Node(ErfPlusOne(scale), (x,), node.outputs, origin=node.origin)]
    return None
