"""Looks back from an operand of a product, to find it in a narrower form than the product was given."""

from typing import Any, NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.dtypes import DType, bfloat16, float16, float32, int32
from dynvm.ir.graph import Function, Node, Value, all_nodes
from dynvm.ops.convolution import PhaseWeights
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.resampling import Magnify
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Remap, Transpose, Window

MOVES = (Remap, Reshape, Magnify, PhaseWeights)  # which give their input's elements, or zeros


class Quantised(NamedTuple):
    """Weights that are `(levels - zeros) * scales`. Each of those has the columns first, if `by_column`, or last."""

    levels: Value
    lowest: int  # of the 16 levels
    scales: Value  # one for each block of a column
    zeros: Value | None  # the same, or one for all
    block: int
    by_column: bool
    rounded_to: DType | None

    @property
    def is_n_bits(self) -> bool:
        """Whether they come from `MatMulNBits`, which leaves open how finely its weights are computed."""
        return self.levels.ndim == 3


class History:
    def __init__(self, function: Function) -> None:
        self.sources = {output: node for node in all_nodes(function.body) for output in node.outputs}
        self.number = DefUse(function).number

    def op(self, value: Value) -> Any:
        return self.sources[value].op if value in self.sources else None

    def before(self, value: Value) -> Value:
        return self.sources[value].inputs[0]

    def moves_to(self, value: Value) -> tuple[Value, list[Node]]:
        """Where the elements of `value` were computed, and the nodes that only moved them afterwards, in order."""
        moves: list[Node] = []
        while isinstance(self.op(value), MOVES):
            moves.insert(0, self.sources[value])
            value = self.before(value)
        return value, moves

    def half_type(self, value: Value) -> DType | None:
        """float16 or bfloat16, if `value` is widened from that."""
        op = self.op(self.moves_to(value)[0])
        return op.source if op in (Decode(float16), Decode(bfloat16)) else None

    def quantised(self, weights: Value) -> Quantised | None:
        """What a matrix of weights is made of, if it is 4-bit levels with a scale for each block of a column."""
        rounded_to, by_column = None, False
        while isinstance(op := self.op(weights), Decode | Encode | Transpose):
            if isinstance(op, Transpose):
                by_column ^= op.order == (1, 0)
            elif isinstance(op, Encode):
                if rounded_to or op not in (Encode(float16), Encode(bfloat16)):
                    return None
                rounded_to = op.to
            weights = self.before(weights)
        columns, weights = weights.shape[not by_column], self._uncut(weights)
        is_split = by_column and isinstance(self.op(weights), Reshape)  # into columns, blocks and their elements
        scaled = self.before(weights) if is_split else weights
        if self.op(scaled) != Map("mul") or scaled.dtype is not float32:
            return None
        centred, scales = self.sources[scaled].inputs
        centred = self._uncast(centred)
        levels, zeros = self.sources[centred].inputs if self.op(centred) == Map("sub") else (centred, None)
        lowest, shape = self._lowest_level(levels), scaled.shape
        if lowest is None or levels.shape != shape or shape[not by_column] != columns or len(shape) != 2 + is_split:
            return None
        if levels.dtype not in (int32, float32) and zeros is not None:  # the difference might wrap
            return None
        blocked = self._by_block(scales, shape, by_column)
        if blocked is None or (is_split and weights.shape[0] != columns):
            return None
        if zeros is not None and not (zeros.size == 1 and self._is_level(zeros)):
            own = self._by_block(self._uncast(zeros), shape, by_column)
            if own is None or own[1] != blocked[1] or not self._is_level(zeros):
                return None
            zeros = own[0]
        return Quantised(levels, lowest, blocked[0], zeros, blocked[1], by_column, rounded_to)

    def _uncut(self, value: Value) -> Value:
        """`value` before a window took off the padding at its end."""
        op = self.op(value)
        is_start = isinstance(op, Window) and set(op.starts) == {0} and set(op.steps) == {1}
        return self.before(value) if is_start else value

    def _uncast(self, value: Value) -> Value:
        while self.op(value) in (Cast(int32), Cast(float32)):
            value = self.before(value)
        return value

    def _by_block(self, given: Value, shape: Any, by_column: bool) -> tuple[Value, int] | None:
        """What `given` repeats along each block of weights of this `shape`, and the length of a block."""
        if len(shape) == 3:
            return (given, shape[2]) if given.shape == (*shape[:2], 1) else None
        magnified = self._uncut(given)
        op = self.op(magnified)
        if given.shape != shape or not isinstance(op, Magnify) or op.factors[not by_column] != 1:
            return None
        source = self.before(magnified)
        return (source, op.factors[by_column]) if source.shape[not by_column] == shape[not by_column] else None

    def _is_level(self, value: Value) -> bool:
        return self.number(value) in range(-8, 16) or self._lowest_level(value) is not None

    def _lowest_level(self, value: Value) -> int | None:
        """The least that an element can be, if all are integers of 4 bits."""
        while (earlier := self._uncast(self.moves_to(value)[0])) is not value:
            value = earlier
        op = self.op(value)
        if isinstance(op, Decode) and op.source.is_integer and op.source.bits == 4:
            return op.source.lowest
        return 0 if op == Map("and") and self.number(self.sources[value].inputs[1]) == 0xF else None
