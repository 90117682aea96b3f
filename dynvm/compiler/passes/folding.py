"""Constant folding. What is constant is compiled and run, so that no operator is defined twice."""

import math
import operator
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from dynvm.errors import DataError
from dynvm.ir.graph import Array, Block, Constant, Function, Node, Value, all_nodes, rewrite_nodes, symbols_used
from dynvm.ops.primitive import Primitive

# It gives the results of a function that has no inputs.
Evaluate: TypeAlias = Callable[[Function], list[np.ndarray]]

# A result such as a broadcast is cheaper to compute where it is read than to store in the file. So one that has more
# than twice the elements of its inputs, and then this many more (a megabyte of float32), is left for run time.
_MOST_GROWTH = 1 << 18


def fold_constants(function: Function, run: Evaluate, most: float = math.inf) -> Function:
    """Replace by constants the results that can be known now, and have at `most` so many elements."""
    return fold_nodes(function, foldable_nodes(function, most), run)


def foldable_nodes(function: Function, most: float = math.inf) -> list[Node]:
    """In order, the constants and the nodes that `fold_constants` would compute."""
    known: set[Value] = set()
    nodes = []
    for node in all_nodes(function.body):
        if isinstance(node.op, Constant) or (known.issuperset(node.inputs) and _is_worth_folding(node, most)):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def _is_worth_folding(node: Node, most: float) -> bool:
    if not isinstance(node.op, Primitive) or not node.op.runs_on_host or node.op.never_folds or symbols_used(node):
        return False
    before = sum(operator.index(value.size) for value in node.inputs)
    after = sum(operator.index(value.size) for value in node.outputs)
    return after <= most and (node.op.always_folds or after <= 2 * before + _MOST_GROWTH)


def constant_values(function: Function) -> set[Value]:
    """The values that are constants, or will be once they are folded."""
    return {output for node in foldable_nodes(function) for output in node.outputs}


def fold_values(function: Function, values: set[Value], run: Evaluate) -> Function:
    """Fold only those of `values` that can be known now, for rules that must see their elements."""
    if not values:
        return function
    needed = set(values)
    nodes = []
    for node in reversed(foldable_nodes(function)):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return fold_nodes(function, nodes[::-1], run)


def fold_nodes(function: Function, nodes: list[Node], run: Evaluate) -> Function:
    """Fold these nodes, which are in order and include the producers of all their inputs."""
    folded = {node for node in nodes if not isinstance(node.op, Constant)}
    computed = {output for node in folded for output in node.outputs}
    # Only what the rest of the function reads is worth storing.
    read = list(function.body.results)
    for node in all_nodes(function.body):
        if node not in folded:
            read += node.inputs
            read += (result for block in node.blocks for result in block.results)
    results = tuple(value for value in dict.fromkeys(read) if value in computed)
    if not results:
        return function
    try:
        arrays = run(Function(Block((), tuple(nodes), results), output_names=("",) * len(results)))
    except DataError:
        return function  # The fault may lie in a branch that is never taken.
    constants = {value: Constant(Array(array)) for value, array in zip(results, arrays)}

    def replace(node: Node) -> list[Node]:
        if node not in folded:
            return [node]
        kept = [output for output in node.outputs if output in constants]
        return [Node(constants[output], (), (output,), origin=node.origin) for output in kept]

    return rewrite_nodes(function, replace)
