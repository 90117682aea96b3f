"""Gives one form to expressions that exporters write in several, so that each pattern is written once.

Every rewrite here is exact: it changes no bit of any result. So `x / 8` becomes `x * 0.125`, but `x / 3` stays.
"""

import math
from collections.abc import Callable

import numpy as np

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.dtypes import bool_, float32, float64
from dynvm.ir.graph import Function, Node, Value, applies, rewrite_nodes
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.sources import Reshape

_COMMUTATIVE = ("add", "mul", "and", "or")
# A power of two within this many doublings of 1 has an inverse that is a normal number in float32.
_MOST_DOUBLINGS = 126


def canonicalise(function: Function) -> Function:
    """A value that equals another becomes a reshape of it, which the elimination of common subexpressions removes."""
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        for rule in _RULES:
            if replacement := rule(node, graph):
                return replacement
        return [node]

    return rewrite_nodes(function, rewrite)


def _same_as(node: Node, value: Value) -> list[Node]:
    return Replacement(node).finish(Reshape(node.outputs[0].shape), value)


def _order_operands(node: Node, graph: DefUse) -> list[Node] | None:
    """A number goes last in a commutative operation, and otherwise a reciprocal does."""
    if not applies(node, Map) or node.op.function not in _COMMUTATIVE:
        return None

    def rank(value: Value) -> int:
        if graph.number(value) is not None:
            return 2
        source = graph.producer(value)
        is_reciprocal = source is not None and source.op == Map("div") and graph.number(source.inputs[0]) == 1
        return 1 if is_reciprocal and node.op == Map("mul") else 0

    first, second = node.inputs
    return Replacement(node).finish(node.op, second, first) if rank(first) > rank(second) else None


def _drop_true_condition(node: Node, graph: DefUse) -> list[Node] | None:
    """Exporters join the conditions of a mask starting from `True`."""
    if node.op != Map("and") or node.outputs[0].dtype is not bool_:
        return None
    for condition, other in node.inputs, node.inputs[::-1]:
        if graph.number(other) and condition.type == node.outputs[0].type:
            return _same_as(node, condition)
    return None


def _multiply_by_exact_inverse(node: Node, graph: DefUse) -> list[Node] | None:
    """A division by a power of two is a multiplication."""
    if node.op != Map("div") or not node.outputs[0].dtype.is_float:
        return None
    x, divisor = node.inputs
    number = graph.number(divisor)
    if number is None:
        return None
    fraction, exponent = math.frexp(number)
    if abs(fraction) != 0.5 or abs(exponent - 1) > _MOST_DOUBLINGS:
        return None
    nodes = Replacement(node)
    inverse = nodes.constant(np.full((1,) * divisor.ndim, 1 / number, divisor.dtype.numpy))
    return nodes.finish(Map("mul"), x, inverse)


def _drop_round_trip(node: Node, graph: DefUse) -> list[Node] | None:
    """A conversion and its inverse cancel if the first loses nothing."""
    if not isinstance(node.op, Cast | Decode) or not (inner := graph.producer(node.inputs[0])):
        return None
    if not isinstance(inner.op, Cast | Encode):
        return None
    (x,) = inner.inputs
    if x.dtype is not node.outputs[0].dtype:
        return None
    if isinstance(inner.op, Cast):
        loses_nothing = x.dtype is bool_ or (x.dtype is float32 and inner.op.to is float64)
    else:
        source = graph.producer(x)
        holds_bools = applies(source, Cast) and source.inputs[0].dtype is bool_
        loses_nothing = holds_bools and inner.op.to.is_half
    return _same_as(node, x) if loses_nothing else None


def _merge_reshapes(node: Node, graph: DefUse) -> list[Node] | None:
    """Reshapes that lead back to the first shape cancel, as when a reduction drops an axis that is then put back."""
    if not isinstance(node.op, Reshape):
        return None
    value = node.inputs[0]
    while applies(inner := graph.producer(value), Reshape):
        value = inner.inputs[0]
        if value.type == node.outputs[0].type:
            return _same_as(node, value)
    return None


_RULES: tuple[Callable[[Node, DefUse], list[Node] | None], ...] = (
    _drop_true_condition,
    _order_operands,
    _multiply_by_exact_inverse,
    _drop_round_trip,
    _merge_reshapes,
)
