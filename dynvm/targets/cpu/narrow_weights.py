"""Keeps weights of 16-bit floats in 16 bits, where folding would store them in float32.

The builder puts a `Decode` between such a weight and what computes with it, and kernel selection then rearranges and
packs the wide result. Here the `Decode` sinks below all of that, and a product's panel format takes it over.
"""

import attrs

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import float16
from dynvm.ir.graph import Function, Node, TensorType, Value, applies, evolved, rewrite_nodes
from dynvm.ops.indexing import Gather
from dynvm.ops.narrow import Conversion, Decode
from dynvm.ops.primitive import ElementAt, Primitive, operator
from dynvm.targets.cpu.convolution import PackedConv
from dynvm.targets.cpu.grouped_matmul import PackedGroupedMatMul
from dynvm.targets.cpu.matmul import PackedMatMul
from dynvm.targets.cpu.panel_formats import AS_STORED, HalfFloats, widened


@operator
class WidenHalf(Decode):
    """`Decode` by the processor's own instruction, where it has one."""

    @property
    def title(self) -> str:
        return "decode"

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        return lambda *index: widened(x[index], self.source)


def keep_weights_narrow(function: Function) -> Function:
    """Each tensor is still defined in float32 as well. Where nothing reads that, it is dead code."""
    constants = constant_values(function)
    narrow: dict[Value, Value] = {}  # for a constant in float32, the same in 16 bits

    def rewrite(node: Node) -> list[Node]:
        if applies(node, Decode) and node.op.source.is_half:
            if node.inputs[0] in constants:
                narrow[node.outputs[0]] = node.inputs[0]
            return [attrs.evolve(node, op=WidenHalf(float16))] if node.op.source is float16 else [node]
        if not applies(node, Primitive) or narrow.keys().isdisjoint(node.inputs):
            return [node]
        if isinstance(node.op, PackedMatMul | PackedGroupedMatMul | PackedConv):
            x, panels, *others = node.inputs
            if panels not in narrow or node.op.tile.format != AS_STORED:
                return [node]
            tile = evolved(node.op.tile, format=HalfFloats(narrow[panels].dtype))
            return Replacement(node).finish(evolved(node.op, tile=tile), x, narrow[panels], *others)
        return move_narrow(node)

    def move_narrow(node: Node[Primitive]) -> list[Node]:
        """If the node only moves the elements of narrow weights, it does so before they are widened."""
        only_moves = node.op.takes_narrow and not isinstance(node.op, Conversion) and len(node.outputs) == 1
        # Any other node that is left for run time, such as a broadcast, may give far more elements than it reads.
        if not only_moves or not (node.outputs[0] in constants or isinstance(node.op, Gather)):
            return [node]
        inputs = [narrow.get(value, value) for value in node.inputs]
        dtypes = {value.dtype for value in inputs if value.dtype.is_float}
        if len(dtypes) > 1:
            return [node]
        (dtype,), (output,) = dtypes, node.outputs
        nodes = Replacement(node)
        moved = nodes.add(node.op, *inputs, kind=TensorType(dtype, output.shape))
        if output in constants:
            narrow[output] = moved
        return nodes.finish(WidenHalf(dtype), moved)

    return rewrite_nodes(function, rewrite)
