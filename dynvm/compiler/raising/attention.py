"""Finds attention: a product, elementwise steps, a softmax and a second product."""

from typing import NamedTuple

from dynvm.compiler.raising.masks import ScoreInputs, as_term
from dynvm.compiler.raising.matching import Matcher
from dynvm.compiler.raising.round_trips import round_trip
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import behind_views
from dynvm.ir.dtypes import DType, float32
from dynvm.ir.graph import Node, Value, applies, evolved
from dynvm.ops.attention import Attention
from dynvm.ops.elementwise import Map
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.quantisation import Dequantise, FlipSign, Quantise
from dynvm.ops.scores import RawScore, ScoreInput, Term, rewrite_term

# Between the first product and the softmax. A scale, a soft cap and two masks make six, and each rounding two more.
_MOST_STEPS = 12
# What may lie between a weight in the file and the float32 that a product takes.
_CONVERSIONS = (Decode, Dequantise, FlipSign, Quantise)


class Weights(NamedTuple):
    """Weights that are the softmax of `scores`, with what `Attention` says of the other two fields."""

    scores: Value
    drops_nan: bool
    rounded_to: DType | Term | None


def raise_attention(node: Node, graph: DefUse) -> list[Node] | None:
    """`node` is the second product."""
    if node.op != MatMul() or node.outputs[0].dtype is not float32:
        return None
    matcher = Matcher(graph)
    weights = match_weights(matcher, node.inputs[0])
    path = weights and _path_from_product(weights.scores, graph, _MOST_STEPS)
    if not weights or not path:
        return None
    first, *steps = path
    matcher.nodes += path
    q, k = first.inputs
    v = node.inputs[1]
    # A layer with weights is faster as a product of its own, for which they are packed. Rank 2 is where layers are.
    is_layer = _is_weight(v, graph) or (k.ndim == 2 and _is_weight(k, graph))
    if is_layer or not matcher.is_private(node):
        return None

    nodes = Replacement(node)
    inputs = ScoreInputs(nodes, graph)
    terms: dict[Value, Term] = {first.outputs[0]: RawScore()}
    for step in steps:
        if isinstance(step.op, Quantise):
            continue
        if trip := round_trip(step.outputs[0], graph):
            terms[step.outputs[0]] = trip.term(terms[trip.floats])
            continue
        operands = [terms.get(value) or inputs.term_for(value) for value in step.inputs]
        terms[step.outputs[0]] = as_term(step, operands)
    op = Attention(weights.scores.shape, terms[weights.scores], weights.drops_nan, None, weights.rounded_to)
    return nodes.finish(op, q, k, v, *inputs.values)


def absorb_masks(node: Node, graph: DefUse) -> list[Node] | None:
    """Move the masks of an `Attention` that a front end built into its formulas."""
    if not applies(node, Attention):
        return None
    q, k, v, *extras = node.inputs
    nodes = Replacement(node)
    inputs = ScoreInputs(nodes, graph)

    def absorbed(term: Term) -> Term:
        return inputs.term_for(extras[term.position]) if isinstance(term, ScoreInput) else term

    score = rewrite_term(node.op.score, absorbed)
    sees = node.op.sees and rewrite_term(node.op.sees, absorbed)
    sink = node.op.sink and rewrite_term(node.op.sink, absorbed)
    return nodes.finish(evolved(node.op, score=score, sees=sees, sink=sink), q, k, v, *inputs.values)


def match_weights(matcher: Matcher, weights: Value) -> Weights | None:
    """A softmax, which may then be rounded to a 16-bit float and have its NaNs made 0, in either order.

    Or else it may be quantised and dequantised.
    """
    if trip := round_trip(weights, matcher.graph):
        matcher.nodes += trip.nodes
        scores = matcher.softmax_input(trip.floats)
        return None if scores is None else Weights(scores, False, trip.term(RawScore()))
    roundings: set[DType] = set()
    weights = _unrounded(matcher, weights, roundings)
    choice = matcher.operands(weights, "where")
    if choice:
        condition, zero, kept = choice
        tested = matcher.operands(condition, "is_nan")
        if not tested or matcher.graph.number(zero) != 0 or kept.shape != weights.shape:
            return None
        weights = _unrounded(matcher, kept, roundings)
        if _unrounded(matcher, tested[0], set()) is not weights:  # Rounding does not change which are NaN.
            return None
    scores = matcher.softmax_input(weights)
    if scores is None or scores.dtype is not float32 or len(roundings) > 1:
        return None
    return Weights(scores, choice is not None, roundings.pop() if roundings else None)


def _unrounded(matcher: Matcher, value: Value, roundings: set[DType]) -> Value:
    """`value` before it went through any 16-bit floats, which are added to `roundings`."""
    while (node := matcher.graph.producer(value)) and (half := _half_of(node)):
        matcher.nodes.append(node)
        roundings.add(half)
        value = node.inputs[0]
    return value


def _half_of(node: Node) -> DType | None:
    """The 16-bit float that `node` converts float32 to or from."""
    if applies(node, Decode) and node.op.source.is_half:
        return node.op.source
    if applies(node, Encode) and node.op == Encode(node.op.to) and node.op.to.is_half:
        return node.op.to if node.inputs[0].dtype is float32 else None
    return None


def _path_from_product(scores: Value, graph: DefUse, most_steps: int) -> list[Node] | None:
    """A product, and the elementwise nodes that lead from it to `scores`."""
    node = graph.producer(scores)
    if node is None or scores.dtype.wide is not float32:
        return None
    if node.op == MatMul():
        return [node]
    if most_steps and (trip := round_trip(scores, graph)):
        path = _path_from_product(trip.floats, graph, most_steps - 1)
        return path and [*path, *trip.nodes]
    if most_steps and (isinstance(node.op, Map) or _half_of(node)):
        # An operand with other readers cannot be on the path, and leaving those out keeps the search linear.
        for operand in filter(graph.source, node.inputs):
            if path := _path_from_product(operand, graph, most_steps - 1):
                return [*path, node]
    return None


def _is_weight(value: Value, graph: DefUse) -> bool:
    source, _ = behind_views(value, graph)
    while (conversion := graph.producer(source)) and isinstance(conversion.op, _CONVERSIONS):
        source, _ = behind_views(conversion.inputs[0], graph)
    return graph.is_constant(source)
