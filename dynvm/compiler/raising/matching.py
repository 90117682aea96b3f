"""The small patterns that the large ones are made of. They assume that the graph is canonical.

Each accepts the spellings of one idea that differ only in how they round, such as a division and a multiplication by
the reciprocal. Replacing one by another is allowed only as part of a whole big operator.
"""

from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.graph import Node, Value, applies
from dynvm.ops.elementwise import Map
from dynvm.ops.reductions import Reduce


class Quotient(NamedTuple):
    numerator: Value
    denominator: Value


class Scaled(NamedTuple):
    value: Value
    factor: float


class Matcher:
    """Looks back from values, and keeps the `nodes` that it has passed through. One serves one attempt at a pattern."""

    def __init__(self, graph: DefUse) -> None:
        self.graph = graph
        self.nodes: list[Node] = []

    def is_private(self, root: Node) -> bool:
        """Whether the nodes passed through serve only `root`. If not, replacing that would do their work twice."""
        return self.graph.is_private(self.nodes, root)

    def operands(self, value: Value, function: str) -> tuple[Value, ...] | None:
        """The operands of the `Map` of this function that gives `value`."""
        node = self.graph.producer(value)
        if not applies(node, Map) or node.op.function != function:
            return None
        self.nodes.append(node)
        return node.inputs

    def beside_number(self, value: Value, function: str) -> tuple[Value, float] | None:
        """`x` and the number, if `value` is `function(x, number)` and has the shape of `x`."""
        node = self.graph.producer(value)
        if not applies(node, Map) or node.op.function != function or node.inputs[0].ndim != value.ndim:
            return None
        number = self.graph.number(node.inputs[1])
        if number is None:
            return None
        self.nodes.append(node)
        return node.inputs[0], number

    def scaled(self, value: Value) -> Scaled | None:
        """A product with a number, or a division by one."""
        if product := self.beside_number(value, "mul"):
            return Scaled(*product)
        quotient = self.beside_number(value, "div")
        return Scaled(quotient[0], 1 / quotient[1]) if quotient and quotient[1] else None

    def quotient(self, value: Value) -> Quotient | None:
        """`a / b` or `a * (1 / b)`."""
        if operands := self.operands(value, "div"):
            return Quotient(*operands)
        factors = self.operands(value, "mul")
        reciprocal = factors and self.operands(factors[1], "div")
        if factors and reciprocal and self.graph.number(reciprocal[0]) == 1:
            return Quotient(factors[0], reciprocal[1])
        return None

    def reduction(self, value: Value, *combines: str) -> Node[Reduce] | None:
        """The reduction by one of `combines` that gives `value`."""
        node = self.graph.producer(value)
        if not applies(node, Reduce) or node.op.combine not in combines:
            return None
        self.nodes.append(node)
        return node

    def softmax_input(self, weights: Value) -> Value | None:
        """`x`, if `weights` are `exp(x - max(x)) / sum(exp(x - max(x)))` along the last axis."""
        quotient = self.quotient(weights)
        if quotient is None:
            return None
        powers, total = quotient
        exponent = self.operands(powers, "exp")
        difference = exponent and self.operands(exponent[0], "sub")
        if not difference:
            return None
        x, peak = difference
        is_softmax = self._reduces_rows(total, powers, "add") and self._reduces_rows(peak, x, "max", "larger")
        return x if is_softmax else None

    def _reduces_rows(self, value: Value, x: Value, *combines: str) -> bool:
        node = self.reduction(value, *combines)
        return node is not None and node.inputs == (x,) and node.op.axes == (x.ndim - 1,)
