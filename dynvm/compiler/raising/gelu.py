"""Finds GELU, which is `x / 2 * (1 + step)`, where the step is the erf or tanh of a polynomial in `x`.

Exporters group the factors and terms in many ways. So both parts are multiplied out, and their coefficients compared.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Node, Value, applies
from dynvm.ops.elementwise import Map
from dynvm.ops.gelu import APPROXIMATE_GELU, EXACT_GELU, Gelu

# The coefficient for each pair of powers, of `x` and of the step.
_Polynomial: TypeAlias = dict[tuple[int, int], float]

_STANDARD = {gelu.function: gelu for gelu in (EXACT_GELU, APPROXIMATE_GELU)}
_ARITHMETIC = (Map("add"), Map("mul"), Map("div"))
# The longest chain of arithmetic in either part of any known spelling: `scale * (x + cubic * x * x * x)`.
_DEPTH = 5
# How far the constants may be from the standard ones, relatively. A model in bfloat16 has rounded them by up to 0.4%.
_TOLERANCE = 0.01


def raise_gelu(node: Node, graph: DefUse) -> list[Node] | None:
    """`node` is the last product or sum."""
    if node.op not in _ARITHMETIC or not node.outputs[0].dtype.is_float:
        return None
    (result,) = node.outputs
    for value in _ancestors(result, graph):
        step = graph.producer(value)
        if applies(step, Map) and step.op.function in _STANDARD:
            for x in _ancestors(step.inputs[0], graph):
                if x.type == result.type and (op := _gelu_of(x, step, node, graph)):
                    return Replacement(node).finish(op, x)
    return None


def _ancestors(value: Value, graph: DefUse, depth: int = _DEPTH) -> Iterator[Value]:
    """The values from which `value` follows by a little arithmetic."""
    node = graph.producer(value)
    if depth and node and node.op in _ARITHMETIC:
        for operand in node.inputs:
            yield operand
            yield from _ancestors(operand, graph, depth - 1)


def _gelu_of(x: Value, step: Node[Map], root: Node, graph: DefUse) -> Gelu | None:
    """The operator that gives the result of `root` from `x`, if there is one and nothing else needs its parts."""
    expansion = _Expansion(graph, x, step.outputs[0])
    if expansion.polynomial(root.outputs[0]) != {(1, 0): 0.5, (1, 1): 0.5}:
        return None
    argument = expansion.polynomial(step.inputs[0])
    if not argument or not argument.keys() <= {(1, 0), (3, 0)}:
        return None
    standard = _STANDARD[step.op.function]
    scale = argument.get((1, 0), 0.0)
    if not math.isclose(scale, standard.scale, rel_tol=_TOLERANCE):
        return None
    cubic = argument.get((3, 0), 0.0) / scale
    if not math.isclose(cubic, standard.cubic, rel_tol=_TOLERANCE):
        return None
    return Gelu(standard.function, scale, cubic) if graph.is_private([step, *expansion.nodes], root) else None


class _Expansion:
    """Multiplies out arithmetic on `x`, `step` and numbers, and keeps the `nodes` that it has passed through."""

    def __init__(self, graph: DefUse, x: Value, step: Value) -> None:
        self.graph = graph
        self.variables = {x: (1, 0), step: (0, 1)}
        self.nodes: list[Node] = []

    def polynomial(self, value: Value, depth: int = _DEPTH) -> _Polynomial | None:
        if value in self.variables:
            return {self.variables[value]: 1.0}
        if (number := self.graph.number(value)) is not None:
            return {(0, 0): number}
        node = self.graph.producer(value)
        if not depth or not node or node.op not in _ARITHMETIC:
            return None
        self.nodes.append(node)
        left = self.polynomial(node.inputs[0], depth - 1)
        right = left and self.polynomial(node.inputs[1], depth - 1)
        if not left or not right:
            return None
        if node.op == Map("add"):
            return {powers: left.get(powers, 0.0) + right.get(powers, 0.0) for powers in left | right}
        if node.op == Map("mul"):
            return _product(left, right)
        divisor = self.graph.number(node.inputs[1])
        return {powers: coefficient / divisor for powers, coefficient in left.items()} if divisor else None


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    product: _Polynomial = defaultdict(float)
    for (left_x, left_step), left_coefficient in left.items():
        for (right_x, right_step), right_coefficient in right.items():
            product[left_x + right_x, left_step + right_step] += left_coefficient * right_coefficient
    return dict(product)
