"""Looks back from an operand of a product, to find it in a narrower form than the product was given."""

from dynvm.compiler.raising.block_weights import dequantised_blocks
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.dtypes import DType, bfloat16, float16
from dynvm.ir.graph import Function, Node, Operator, Value
from dynvm.ops.block_weights import DequantiseBlocks
from dynvm.ops.convolution import PhaseWeights
from dynvm.ops.narrow import Decode
from dynvm.ops.resampling import Magnify
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Remap

# The operators that only move data: each element that they give is one of their input's, or zero.
MOVES = (Remap, Reshape, Magnify, PhaseWeights)


class Provenance:
    """Answers where the values of one function come from."""

    def __init__(self, function: Function) -> None:
        self._graph = DefUse(function)

    def op(self, value: Value) -> Operator | None:
        node = self._graph.producer(value)
        return node.op if node else None

    def before(self, value: Value) -> Value:
        """The first input of the node that gives `value`."""
        return self._producer(value).inputs[0]

    def moves_to(self, value: Value) -> tuple[Value, list[Node]]:
        """Where the elements of `value` were computed, and the nodes that only moved them afterwards, in order."""
        moves: list[Node] = []
        while isinstance(self.op(value), MOVES):
            moves.insert(0, self._producer(value))
            value = self.before(value)
        return value, moves

    def half_type(self, value: Value) -> DType | None:
        """float16 or bfloat16, if `value` is widened from that."""
        computed, _ = self.moves_to(value)
        op = self.op(computed)
        return op.source if isinstance(op, Decode) and op.source in (float16, bfloat16) else None

    def block_weights(self, weights: Value) -> Node[DequantiseBlocks] | None:
        """The node that gives a matrix, if that is a product's block-quantised weights."""
        return dequantised_blocks(weights, self._graph)

    def _producer(self, value: Value) -> Node:
        node = self._graph.producer(value)
        assert node is not None, f"{value.name} is a parameter"
        return node
