"""Finds layer and RMS normalisation: `x / sqrt(mean(x * x) + epsilon)`, where `x` may first have lost its mean."""

import math
from typing import NamedTuple

from dynvm.compiler.raising.matching import Matcher, Quotient
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir import sizes
from dynvm.ir.graph import Constant, Node, Value, applies
from dynvm.ir.sizes import Size
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.normalisation import Normalise
from dynvm.ops.sources import Sizes

# How far a factor may be from one over the count, relatively, and still be that: one rounding, by the float's bits.
_TOLERANCE = {32: 2.0**-23, 64: 2.0**-52}


class _Mean(NamedTuple):
    terms: Value
    axes: tuple[int, ...]


def raise_normalisation(node: Node, graph: DefUse) -> list[Node] | None:
    """`node` is the division by the root, or the multiplication by its reciprocal."""
    if node.op not in (Map("div"), Map("mul")) or not node.outputs[0].dtype.is_float:
        return None
    matcher = Matcher(graph)
    found = _over_root(matcher, node)
    if found is None:
        return None
    x, variance = found
    variance, epsilon = matcher.beside_number(variance, "add") or (variance, 0.0)
    mean_square = _mean(matcher, variance)
    if mean_square is None or matcher.operands(mean_square.terms, "mul") != (x, x):
        return None
    if x.type != node.outputs[0].type or not matcher.is_private(node):
        return None

    axes = mean_square.axes
    difference = matcher.operands(x, "sub")
    if difference and _mean(matcher, difference[1]) == _Mean(difference[0], axes) and matcher.is_private(node):
        return Replacement(node).finish(Normalise(axes, epsilon, centres=True), difference[0])
    return Replacement(node).finish(Normalise(axes, epsilon, centres=False), x)


def _over_root(matcher: Matcher, node: Node) -> Quotient | None:
    """`a` and `b`, if `node` gives `a / sqrt(b)`. Either may be spelled with a power."""
    if node.op == Map("mul"):
        for x, factor in node.inputs, node.inputs[::-1]:
            if power := matcher.beside_number(factor, "pow"):
                return Quotient(x, power[0]) if power[1] == -0.5 else None
    quotient = matcher.quotient(node.outputs[0])
    if quotient is None:
        return None
    if root := matcher.operands(quotient.denominator, "sqrt"):
        return Quotient(quotient.numerator, root[0])
    power = matcher.beside_number(quotient.denominator, "pow")
    return Quotient(quotient.numerator, power[0]) if power and power[1] == 0.5 else None


def _mean(matcher: Matcher, value: Value) -> _Mean | None:
    """A sum that is divided by the number of its terms."""
    if scaled := matcher.scaled(value):
        total = matcher.reduction(scaled.value, "add")
        if total is None:
            return None
        count = _count(total.inputs[0], total.op.axes)
        tolerance = _TOLERANCE[value.dtype.bits]
        is_mean = isinstance(count, int) and math.isclose(scaled.factor * count, 1, rel_tol=tolerance)
    else:
        operands = matcher.operands(value, "div")
        total = matcher.reduction(operands[0], "add") if operands else None
        if operands is None or total is None:
            return None
        count = _count(total.inputs[0], total.op.axes)
        # ONNX's mean divides by at least 1. That differs only where there is nothing to normalise.
        is_mean = _size_in(operands[1], matcher.graph) in (count, sizes.maximum(count, 1))
    return _Mean(total.inputs[0], total.op.axes) if is_mean else None


def _count(terms: Value, axes: tuple[int, ...]) -> Size:
    return sizes.product(terms.shape[axis] for axis in axes)


def _size_in(value: Value, graph: DefUse) -> Size | None:
    """The size that a float was converted from."""
    node = graph.producer(value)
    while applies(node, Cast) and node.op.to.is_float:
        node = graph.producer(node.inputs[0])
    if applies(node, Constant):
        number = graph.number(node.outputs[0])
        return number if isinstance(number, int) else None
    return node.op.values[0] if applies(node, Sizes) and len(node.op.values) == 1 else None
