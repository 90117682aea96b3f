"""Takes the division out of an integer convolution's epilogue, which is most of the work where windows are short.

`quantise(sums * factor + bias, scale)` becomes `quantise(sums * (factor / scale) + bias / scale, 1)`, whose quotients
fold into constants. Both round a few times, so a level can differ only where the true number is next to a half step.
"""

import numpy as np

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Node, TensorType, Value, applies
from dynvm.ir.sizes import Shape
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.integer_conv import ByteConv
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.ops.quantisation import Quantise
from dynvm.shape_funcs.common import broadcast_shapes
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import broadcast_to

# Scales outside this range keep their division, since a quotient might overflow or be subnormal.
_LEAST_SCALE, _MOST_SCALE = 2.0**-24, 2.0**24


@operator
class MultiplyAdd(FormulaOp):
    """`x * factor + bias`, in one instruction where there is one."""

    @script
    def shape(self, x: Operand, factor: Operand, bias: Operand) -> Shape:
        return broadcast_shapes(x.shape, factor.shape, bias.shape)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ELEMENTWISE

    def compute(self, out: TensorType, *inputs: KernelTensor) -> ElementAt:
        return lambda *index: exprs.op("fma", *(broadcast_to(each, out.shape)[index] for each in inputs))


def recognise_requantising(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    if not applies(node, Quantise):
        return None
    floats, scale, zero = node.inputs
    step = graph.number(scale)
    if step is None or scale.ndim or not _LEAST_SCALE < step < _MOST_SCALE:
        return None
    biased = _with_filter_operand(floats, "add", graph)
    scaled = biased and _with_filter_operand(biased[0], "mul", graph)
    if not biased or not scaled:
        return None
    (_, bias), (wide, factor) = biased, scaled
    sums = graph.operands(wide, Cast(float32))
    if not sums or not applies(graph.producer(sums[0]), ByteConv):
        return None
    nodes = Replacement(node)
    factor, bias = (nodes.add(Map("div"), each, scale) for each in (factor, bias))
    steps = nodes.add(MultiplyAdd(), wide, factor, bias, kind=floats.tensor_type)
    return nodes.finish(node.op, steps, nodes.constant(np.array(1, np.float32)), zero)


def _with_filter_operand(value: Value, function: str, graph: DefUse) -> tuple[Value, ...] | None:
    """The operands of the `function` that gives `value`, if the second varies only from filter to filter."""
    operands = graph.operands(value, Map(function))
    return operands if operands and all(size == 1 for size in operands[1].shape[:-1]) else None
