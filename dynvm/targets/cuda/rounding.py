"""Rounds the operands of the products that a model declares in 16-bit floats, so that tensor cores can take them.

Activations are in float32, and no finite one may become infinite here. bfloat16 has the range for them, and so has
float16 where `Magnitudes` proves it. Any other operand is divided by a power of two for each row, column or image,
which is 1 unless that holds an element of 2 ** 15 or more, and the result is multiplied by it again. Attention has no
place for such factors, so it stays in float32 without the proof.

Each rounded operand is widened again, which is the form that the choice of kernels looks for.
"""

import math

import numpy as np

from dynvm.compiler.passes.expansion import expand_composites
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir.dtypes import DType, float32, int32
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, applies, rewrite_nodes
from dynvm.ops.convolution import Conv
from dynvm.ops.elementwise import Map
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Decode, Encode, Reinterpret
from dynvm.ops.reductions import Reduce
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Remap
from dynvm.targets.cuda.attention.choosing import fits_kernel, scaled_by_constant
from dynvm.targets.cuda.magnitudes import Magnitudes, largest
from dynvm.targets.cuda.products.provenance import Provenance
from dynvm.targets.gpu.products.choosing import is_depthwise

# A line is scaled, if need be, so that its elements are below twice this: the largest power of two in float16.
_UNSCALED = 2.0**14
_EXPONENT = 0x7F800000  # those bits of a float32


def round_operands(function: Function, machine: Gpu) -> Function:
    if not function.in_halves:
        return function
    # Big operators say the most about magnitudes. Those that are then expanded may hold products to round.
    magnitudes = Magnitudes(function, DefUse(function))
    function = expand_composites(function, keeps=fits_kernel)
    return rewrite_nodes(function, _Rounding(function, magnitudes).rule)


class _Rounding:
    def __init__(self, function: Function, magnitudes: Magnitudes) -> None:
        self.graph, self.provenance = DefUse(function), Provenance(function)
        self.magnitudes = magnitudes
        nodes = list(all_nodes(function.body))
        blocks = function.body, *(block for node in nodes for block in node.blocks)
        self.homes = {value: block for block in blocks for node in block.nodes for value in node.outputs}
        self.halves = {
            node.outputs[0]: function.in_halves[node.origin]
            for node in nodes
            if node.origin in function.in_halves and self._takes_tensor_cores(node)
        }

    @staticmethod
    def _takes_tensor_cores(node: Node) -> bool:
        is_product = node.op == MatMul() or (applies(node, Conv) and not is_depthwise(node))
        return (is_product or fits_kernel(node)) and node.outputs[0].dtype is float32

    def fits(self, value: Value, half: DType) -> bool:
        return self.magnitudes.peak(value) <= largest(half)

    def scaling(self, value: Value) -> Node[Map] | None:
        """The node that gives `value`, if it multiplies by a constant, which attention's kernel can do for it."""
        node = self.graph.producer(value)
        return node if applies(node, Map) and scaled_by_constant(node, self.graph) else None

    def unscaled(self, value: Value) -> Value:
        node = self.scaling(value)
        return next((x for x in node.inputs if self.graph.number(x) is None), value) if node else value

    def rule(self, node: Node) -> list[Node]:
        if not node.outputs or not (half := self.halves.get(node.outputs[0])):
            return [node]
        nodes = Replacement(node)
        if fits_kernel(node):
            q, k, v, *extras = node.inputs
            if not all(self.fits(x, half) for x in (self.unscaled(q), self.unscaled(k), v)):
                return [node]
            return nodes.finish(node.op, *(self.for_attention(nodes, x, half) for x in (q, k, v)), *extras)
        if self.provenance.block_weights(node.inputs[1]) and not self.fits(node.inputs[1], half):
            return [node]  # Scaling the weights would unpack them.
        operands, factors = [], []
        for x, axes in zip(node.inputs, _sharing_a_factor(node)):
            if not self.fits(x, half):
                factors.append(_factor(nodes, x, axes))
                inverse = nodes.add(Map("div"), nodes.constant(np.array(1, np.float32)), factors[-1])
                x = nodes.add(Map("mul"), x, inverse, kind=x.tensor_type)
            operands.append(self.rounded(nodes, x, half))
        # The product is multiplied by each factor in turn. The last of these nodes must define the old output.
        op, inputs = node.op, operands
        for factor in factors:
            op, inputs = Map("mul"), [nodes.add(op, *inputs, kind=node.outputs[0].tensor_type), factor]
        return nodes.finish(op, *inputs)

    def for_attention(self, nodes: Replacement, value: Value, half: DType) -> Value:
        source, scaling = self.unscaled(value), self.scaling(value)
        rounded = self.rounded(nodes, source, half)
        if not scaling or source is value:
            return rounded
        return nodes.add(scaling.op, *(rounded if x is source else x for x in scaling.inputs), kind=value.tensor_type)

    def rounded(self, nodes: Replacement, value: Value, half: DType) -> Value:
        if self.provenance.half_type(value) is half:
            return value
        if self.provenance.block_weights(value):  # The product's kernel widens them.
            return value
        return nodes.add(Decode(half), self.narrow(nodes, value, half))

    def narrow(self, nodes: Replacement, value: Value, half: DType) -> Value:
        """It is rounded where it is computed, before any move, so that its kernel stores it narrow."""
        node, home = self.graph.producer(value), self.homes[nodes.replaced.outputs[0]]
        if node and node.op == Decode(half):
            return node.inputs[0]
        # What comes from outside a loop would be rounded whole in each iteration.
        if (
            node
            and isinstance(node.op, Remap | Reshape | Concat)
            and all(self.homes.get(x) is home for x in node.inputs)
        ):
            inputs = [self.narrow(nodes, x, half) for x in node.inputs]
            return nodes.add(node.op, *inputs, kind=TensorType(half, value.shape))
        return nodes.add(Encode(half), value)


def _sharing_a_factor(product: Node) -> list[tuple[int, ...]]:
    """For each operand, the axes along which one result reads it."""
    left, right = (x.ndim for x in product.inputs)
    if isinstance(product.op, Conv):
        return [tuple(range(1, left)), tuple(range(right - 1))]
    return [(left - 1,), (right - 2,)]


def _factor(nodes: Replacement, x: Value, axes: tuple[int, ...]) -> Value:
    """The power of two, at least 1, that brings the finite elements along `axes` into the range of float16."""

    def number(value: float) -> Value:
        return nodes.constant(np.array(value, np.float32))

    size = nodes.add(Map("abs"), x)
    is_finite = nodes.add(Map("lt"), size, number(math.inf))
    peak = nodes.add(Reduce("larger", axes), nodes.add(Map("where"), is_finite, size, number(0)))
    bits = nodes.add(Reinterpret(int32), nodes.add(Map("max"), peak, number(_UNSCALED)))
    power = nodes.add(Map("and"), bits, nodes.constant(np.array(_EXPONENT, np.int32)))
    return nodes.add(Map("mul"), nodes.add(Reinterpret(float32), power), number(1 / _UNSCALED))
