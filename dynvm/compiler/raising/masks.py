"""Moves the arithmetic that makes a mask into attention's formula for a score, so that the mask is never stored.

A causal mask is a comparison of positions, however it is spelled. Positions cost only index arithmetic, so they fuse
into attention's kernel, as do the views that are moved from the mask onto what it is made of.
"""

import math
from collections.abc import Sequence

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import View, apply_views, behind_views
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Node, TensorType, Value, applies
from dynvm.ir.sizes import Shape
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.scores import ScoreCast, ScoreConstant, ScoreInput, ScoreMap, Term
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Expand

# The functions that take about one instruction and cannot fail. A kernel computes them again for every head.
_CHEAP = ("add", "sub", "mul", "neg", "abs", "min", "max", "eq", "lt", "le", "and", "or", "xor", "not", "where")
# The most operations of one mask. ONNX's attention with every kind of mask at once has about this many.
_MOST_OPERATIONS = 24


def as_term(node: Node, operands: Sequence[Term]) -> Term:
    """What an elementwise node does to `operands`. A term for a narrow value is that value widened."""
    match node.op:
        case Map(function):
            return ScoreMap(function, tuple(operands))
        case Cast(to) | Encode(to):
            return ScoreCast(to, operands[0])
    assert isinstance(node.op, Decode)
    return operands[0]


class ScoreInputs:
    """Collects the further inputs of one `Attention`, as `values`. The nodes that they need are added to `nodes`."""

    def __init__(self, nodes: Replacement, graph: DefUse) -> None:
        self.nodes = nodes
        self.graph = graph
        self.values: list[Value] = []
        self._inputs: dict[tuple[Value, tuple[View, ...]], ScoreInput] = {}

    def term_for(self, value: Value) -> Term:
        """The term for a tensor that broadcasts to the scores."""
        # What varies only with the query or only with the key is small, but storing it would still take a kernel.
        for parts in self._parts(value, with_vectors=True), self._parts(value, with_vectors=False):
            if parts is not None:
                return self._term(value, (), parts)
        return self._term(value, (), set())

    def _parts(self, mask: Value, with_vectors: bool) -> set[Node] | None:
        """The nodes of `mask` to absorb, or None if the kernel would be better off reading it."""
        source, _ = behind_views(mask, self.graph)
        if not _is_matrix(source):
            return None
        parts: list[Node] = []  # A node is listed once for each time that the formula would compute it.
        matrices: set[Value] = set()
        pending = [mask]
        while pending and len(parts) <= _MOST_OPERATIONS:
            source, _ = behind_views(pending.pop(), self.graph)
            node = self.graph.producer(source)
            if node and self._is_cheap(node) and (with_vectors or _is_matrix(source)):
                parts.append(node)
                pending += node.inputs
            elif _is_matrix(source):
                matrices.add(source)
        # Reading two stored matrices for each score would be slower than reading the one that is made of them.
        return set(parts) if not pending and len(matrices) <= 1 else None

    def _is_cheap(self, node: Node) -> bool:
        match node.op:
            case Map(function):
                return function in _CHEAP
            case Cast():
                return True
            case Encode(to):
                return to.is_half and node.op == Encode(to) and node.inputs[0].dtype is float32
            case Decode(source):
                # A narrow tensor that is stored anyway stays an input, and a kernel may widen it as it reads.
                narrow, _ = behind_views(node.inputs[0], self.graph)
                inner = self.graph.producer(narrow)
                return source.is_half and inner is not None and self._is_cheap(inner)
        return False

    def _term(self, value: Value, later: tuple[View, ...], parts: set[Node]) -> Term:
        """The term for `value` as it is seen through the `later` views."""
        source, own = behind_views(value, self.graph)
        number = self.graph.number(source)
        if number is not None and _is_plain(number):
            return ScoreConstant(number, source.dtype.wide)
        node = self.graph.producer(source)
        if node is None or node not in parts:
            return self._input(value, later)
        views = self._needed((*own, *self._stretching(value, later)))
        return as_term(node, [self._term(operand, views, parts) for operand in node.inputs])

    def _input(self, value: Value, later: tuple[View, ...]) -> ScoreInput:
        if (value, later) not in self._inputs:
            self._inputs[value, later] = ScoreInput(len(self.values))
            viewed = apply_views(self.nodes, value, self._stretching(value, later))
            if viewed.dtype.is_narrow:
                viewed = self.nodes.add(Decode(viewed.dtype), viewed)
            self.values.append(viewed)
        return self._inputs[value, later]

    @staticmethod
    def _stretching(value: Value, later: tuple[View, ...]) -> tuple[View, ...]:
        """The `later` views, after one that broadcasts `value` to the shape that they were applied to."""
        if not later or value.shape == later[0].inputs[0].shape:
            return later
        shape = later[0].inputs[0].shape
        return Node(Expand(shape), (value,), (Value(TensorType(value.dtype, shape)),)), *later

    @staticmethod
    def _needed(views: tuple[View, ...]) -> tuple[View, ...]:
        """`views` without those at the end that only broadcast, which attention does by itself."""
        while views and _only_broadcasts(views[-1]):
            views = views[:-1]
        return views


def _is_matrix(value: Value) -> bool:
    """Whether it may vary with both the query and the key."""
    return value.ndim >= 2 and 1 not in value.shape[-2:]


def _is_plain(number: float) -> bool:
    """Terms are compared by equality, which fails for NaN and cannot tell the two zeros apart."""
    return not math.isnan(number) and (number != 0 or math.copysign(1, number) > 0)


def _only_broadcasts(view: View) -> bool:
    if applies(view, Reshape):
        old = view.inputs[0].shape
        return _with_rank(old, view.outputs[0].ndim) == view.outputs[0].shape
    return isinstance(view.op, Expand)


def _with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
