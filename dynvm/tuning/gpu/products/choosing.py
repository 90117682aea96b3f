"""Replaces products and convolutions by the GPU's operators.

This comes before constants are folded. Folding then lays out the weights, and no longer widens the narrow ones.
"""

from typing import Any

from dynvm.ir.dtypes import DType, bfloat16, float16, int8
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, rewrite_nodes
from dynvm.ops.convolution import Conv, PhaseWeights
from dynvm.ops.integer_matmul import ByteMatMul
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Decode
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Remap, Transpose
from dynvm.tuning.gpu.matmul import BlockMatMul, DenseProduct, ImplicitConv
from dynvm.tuning.gpu.products.operands import Arithmetic
from dynvm.tuning.nodes import Nodes

_MOVES = (Remap, Reshape, PhaseWeights)  # which give their input's elements, or zeros


def replace_products(function: Function, constant: set[Value], target: Any) -> Function:
    sources = {output: node for node in all_nodes(function.body) for output in node.outputs}

    def rule(node: Node) -> list[Node]:
        if not isinstance(node.op, MatMul | Conv) or node.outputs[0] in constant or 0 in node.inputs[1].type.shape:
            return [node]
        return _Replacement(node, sources, target).nodes_for(node.inputs[1] in constant)

    return rewrite_nodes(function, rule)


class _Replacement(Nodes):
    def __init__(self, replaced: Node, sources: dict[Value, Node], target: Any) -> None:
        super().__init__(replaced)
        self.sources, self.target = sources, target

    def nodes_for(self, has_weights: bool) -> list[Node]:
        op, (a, b) = self.replaced.op, self.replaced.inputs
        # A depthwise convolution shares no operand between channels, so a thread for each element suits it as it is.
        if isinstance(op, Conv) and b.type.shape[-2] == 1 and op.groups > 1:
            return [self.replaced]
        operand = sums = self.replaced.outputs[0].type.dtype
        if self.target.has_intrinsics:
            if isinstance(op, ByteMatMul):
                operand = int8
            elif (half := self.half_type(a)) and half is self.half_type(b):
                operand, a, b = half, self.undecoded(a), self.undecoded(b)
        arithmetic = Arithmetic(operand, sums, self.target.has_intrinsics, self.target.shared_bytes)
        if isinstance(op, Conv):
            filters_first = (b.type.ndim - 1, *range(b.type.ndim - 1))
            return self.finish(ImplicitConv(arithmetic, op), a, self.add(Transpose(filters_first), b))
        # Each column of weights lies along the depth, as tensor cores take it and as few rows can stream it.
        swap, source = Transpose((*range(b.type.ndim - 2), b.type.ndim - 1, b.type.ndim - 2)), self.sources.get(b)
        is_swapped = source is not None and source.op == swap
        if source and is_swapped:
            b = source.inputs[0]
        elif has_weights:
            b = self.add(swap, b)
        product = DenseProduct if sums.is_float else BlockMatMul
        return self.finish(product(arithmetic, is_swapped or has_weights), a, b)

    def moves_to(self, value: Value) -> tuple[Node | None, list[Node]]:
        """The node that computes the elements of `value`, and those that only move them afterwards, in order."""
        moves: list[Node] = []
        while (node := self.sources.get(value)) and isinstance(node.op, _MOVES):
            moves.insert(0, node)
            value = node.inputs[0]
        return node, moves

    def half_type(self, value: Value) -> DType | None:
        """float16 or bfloat16, if `value` is widened from that."""
        node, _ = self.moves_to(value)
        return node.op.source if node and node.op in (Decode(float16), Decode(bfloat16)) else None

    def undecoded(self, value: Value) -> Value:
        """`value` in its `half_type`."""
        decode, moves = self.moves_to(value)
        assert decode is not None
        (value,) = decode.inputs
        for move in moves:
            value = self.add(move.op, value, kind=TensorType(value.type.dtype, move.outputs[0].type.shape))
            self.sources[value] = self.made[-1]
        return value
