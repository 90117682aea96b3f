"""Kernel selection: replaces operators by a target's own, from the target's tables of rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.graph import Function, Node, Operator, rewrite_nodes
from dynvm.ops.primitive import Primitive

Machine = TypeVar("Machine")

# A rule for one class of operator takes a node, which of its inputs are constant, and the machine's description.
# It gives nodes that define the same outputs.
Rule: TypeAlias = Callable[[Node[Any], list[bool], Machine], list[Node]]
# A pattern takes the last of several nodes. If it recognises them, it gives the nodes that replace that last one.
Pattern: TypeAlias = Callable[[Node, DefUse, Machine], list[Node] | None]


def select_kernels(function: Function, rules: Mapping[type[Operator], Rule[Machine]], machine: Machine) -> Function:
    """Apply the rule for each node's operator, if there is one. Rules may rearrange weights, which folding finishes."""
    constants = constant_values(function)

    def select(node: Node) -> list[Node]:
        rule = rules.get(type(node.op))
        if rule is None:
            return [node]
        return rule(node, [value in constants for value in node.inputs], machine)

    return rewrite_nodes(function, select)


def select_patterns(function: Function, patterns: Sequence[Pattern[Machine]], machine: Machine) -> Function:
    """Replace each node by what the first pattern that recognises it gives. The nodes before it become dead code."""
    graph = DefUse(function)

    def select(node: Node) -> list[Node]:
        if isinstance(node.op, Primitive):
            for pattern in patterns:
                if replacement := pattern(node, graph, machine):
                    return replacement
        return [node]

    return rewrite_nodes(function, select)
