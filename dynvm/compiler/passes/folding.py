"""Constant folding. What is constant is compiled and run, so that no operator is defined twice."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dynvm.errors import DataError
from dynvm.ir.graph import Array, Block, Constant, Function, Node, Value, all_nodes, rewrite_nodes, symbols_used
from dynvm.ops.primitive import Primitive

_GROWTH = 1 << 18  # a result that outgrows twice its inputs by more elements than this is left for run time


def foldable_nodes(function: Function, most: float = math.inf) -> list[Node]:
    """In order, the nodes whose outputs can be known now, and have at `most` so many elements."""
    known: set[Value] = set()
    nodes = []
    for node in all_nodes(function.body):
        on_host = isinstance(node.op, Primitive) and node.op.runs_on_host
        if on_host and known.issuperset(node.inputs) and not symbols_used(node):
            before, after = (sum(value.size for value in side) for side in (node.inputs, node.outputs))
            if after > most or (after > 2 * before + _GROWTH and not node.op.always_folds):
                continue
        elif not isinstance(node.op, Constant):
            continue
        known.update(node.outputs)
        nodes.append(node)
    return nodes


def constant_values(function: Function) -> set[Value]:
    return {output for node in foldable_nodes(function) for output in node.outputs}


def fold_constants(function: Function, run: Callable[[Function], list[np.ndarray]], most: float = math.inf) -> Function:
    """Compute what is constant by compiling it and calling `run`, so that no operator is defined twice."""
    return fold_nodes(function, foldable_nodes(function, most), run)


def fold_nodes(function: Function, nodes: list[Node], run: Callable[[Function], list[np.ndarray]]) -> Function:
    computed = {output: node for node in nodes if not isinstance(node.op, Constant) for output in node.outputs}
    folded = set(nodes)
    wanted: dict[Value, Any] = dict.fromkeys(function.body.results)
    for node in all_nodes(function.body):
        if node not in folded:
            wanted.update(dict.fromkeys([*node.inputs, *(result for block in node.blocks for result in block.results)]))
    results = tuple(value for value in wanted if value in computed)
    if not results:
        return function
    try:
        arrays = dict(zip(results, run(Function(Block((), tuple(nodes), results), ("",) * len(results)))))
    except DataError:
        return function  # the fault may lie in a branch that is never taken

    def rule(node: Node) -> list[Node]:
        if node not in folded or isinstance(node.op, Constant):
            return [node]
        kept = (output for output in node.outputs if output in arrays)
        return [Node(Constant(Array(arrays[output])), (), (output,), origin=node.origin) for output in kept]

    return rewrite_nodes(function, rule)
