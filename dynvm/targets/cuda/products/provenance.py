"""Looks back from an operand of a product, to find it in a narrower form than the product was given."""

from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.dtypes import DType, bfloat16, float16, float32, int32
from dynvm.ir.graph import Function, Node, Operator, Value
from dynvm.ir.sizes import Shape
from dynvm.ops.convolution import PhaseWeights
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.resampling import Magnify
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Remap, Transpose, Window

# The operators that only move data: each element that they give is one of their input's, or zero.
MOVES = (Remap, Reshape, Magnify, PhaseWeights)


class Quantised(NamedTuple):
    """Weights that are `(levels - zeros) * scales`, where a *level* is an integer of 4 bits."""

    levels: Value
    lowest: int  # of the 16 levels
    scales: Value  # one for each block of a column
    zeros: Value | None  # the zero points: one for each block, or one for all
    block: int
    columns_first: bool  # whether the first axis of those tensors counts the columns, or else the last
    rounded_to: DType | None  # the 16-bit type that the model rounds the weights to

    @property
    def is_n_bits(self) -> bool:
        """Whether they come from `MatMulNBits`, which leaves open how finely its weights are computed."""
        return self.levels.ndim == 3


class _PerBlock(NamedTuple):
    """A tensor with one element for each block of the weights, and the length of a block."""

    values: Value
    block: int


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

    def quantised(self, weights: Value) -> Quantised | None:
        """What a matrix of weights is made of, if it is 4-bit levels with a scale for each block of a column."""
        # After it is scaled, the matrix may have been transposed, and rounded once to a 16-bit type.
        rounded_to = None
        columns_first = False
        while isinstance(op := self.op(weights), Decode | Encode | Transpose):
            if isinstance(op, Transpose) and op.order == (1, 0):
                columns_first = not columns_first
            elif isinstance(op, Encode):
                if rounded_to or op not in (Encode(float16), Encode(bfloat16)):
                    return None
                rounded_to = op.to
            weights = self.before(weights)
        column_axis = 0 if columns_first else 1
        columns = weights.shape[column_axis]

        # `MatMulNBits` scales a tensor of columns, blocks and their elements, and then reshapes it to a matrix.
        scaled = self._before_cropping(weights)
        rank = 2
        if columns_first and isinstance(self.op(scaled), Reshape):
            if scaled.shape[0] != columns:
                return None
            scaled = self.before(scaled)
            rank = 3
        if self.op(scaled) != Map("mul") or scaled.dtype is not float32:
            return None
        if scaled.ndim != rank or scaled.shape[column_axis] != columns:
            return None

        centred, repeated_scales = self._producer(scaled).inputs
        levels = self._before_casts(centred)
        zeros = None
        if self.op(levels) == Map("sub"):
            levels, zeros = self._producer(levels).inputs
            if levels.dtype not in (int32, float32):  # The difference might wrap.
                return None
        lowest = self._lowest_level(levels)
        scales = self._per_block(repeated_scales, scaled.shape, column_axis)
        if lowest is None or scales is None or levels.shape != scaled.shape:
            return None

        if zeros is not None and not self._is_level(zeros):
            return None
        if zeros is not None and zeros.size != 1:
            zero_points = self._per_block(self._before_casts(zeros), scaled.shape, column_axis)
            if zero_points is None or zero_points.block != scales.block:
                return None
            zeros = zero_points.values
        return Quantised(levels, lowest, scales.values, zeros, scales.block, columns_first, rounded_to)

    def _producer(self, value: Value) -> Node:
        node = self._graph.producer(value)
        assert node is not None, f"{value.name} is a parameter"
        return node

    def _before_cropping(self, value: Value) -> Value:
        """`value` before a window took off the padding at its end."""
        op = self.op(value)
        is_crop = isinstance(op, Window) and set(op.starts) == {0} and set(op.steps) == {1}
        return self.before(value) if is_crop else value

    def _before_casts(self, value: Value) -> Value:
        while self.op(value) in (Cast(int32), Cast(float32)):
            value = self.before(value)
        return value

    def _per_block(self, repeated: Value, shape: Shape, column_axis: int) -> _PerBlock | None:
        """What `repeated` repeats along each block of weights of this `shape`."""
        if len(shape) == 3:
            columns, blocks, block = shape
            is_broadcast = repeated.shape == (columns, blocks, 1)
            return _PerBlock(repeated, block) if is_broadcast and isinstance(block, int) else None
        magnified = self._before_cropping(repeated)
        op = self.op(magnified)
        if repeated.shape != shape or not isinstance(op, Magnify) or op.factors[column_axis] != 1:
            return None
        source = self.before(magnified)
        if source.shape[column_axis] != shape[column_axis]:
            return None
        return _PerBlock(source, op.factors[1 - column_axis])

    def _is_level(self, value: Value) -> bool:
        """Whether every element fits in 4 bits, signed or not."""
        return self._graph.number(value) in range(-8, 16) or self._lowest_level(value) is not None

    def _lowest_level(self, value: Value) -> int | None:
        """The least that an element can be, if all are integers of 4 bits."""
        while isinstance(op := self.op(value), MOVES) or op in (Cast(int32), Cast(float32)):
            value = self.before(value)
        if isinstance(op, Decode) and op.source.is_integer and op.source.bits == 4:
            return op.source.lowest
        is_masked = op == Map("and") and self._graph.number(self._producer(value).inputs[1]) == 0xF
        return 0 if is_masked else None
