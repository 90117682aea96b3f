"""The passes that depend on what is constant: choosing tuned operators, and folding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dynvm.compiler.rewriting import rewrite_nodes
from dynvm.cpu.target import Target
from dynvm.errors import DataError
from dynvm.ir.graph import Array, Block, Constant, Function, Node, Value, all_nodes, symbols_used
from dynvm.ops.primitive import Primitive
from dynvm.tuning import overrides

_GROWTH_BYTES = 1 << 20  # a result that outgrows twice its inputs by more than this is left for run time


def foldable_nodes(function: Function) -> list[Node]:
    """In order, the nodes whose outputs can be known now."""
    known: set[Value] = set()
    nodes = []
    for node in all_nodes(function.body):
        if isinstance(node.op, Primitive) and known.issuperset(node.inputs) and not symbols_used(node):
            before, after = (sum(value.type.nbytes for value in side) for side in (node.inputs, node.outputs))
            if after > 2 * before + _GROWTH_BYTES:
                continue
        elif not isinstance(node.op, Constant):
            continue
        known.update(node.outputs)
        nodes.append(node)
    return nodes


def choose_tuned(function: Function, target: Target) -> Function:
    """Replace operators by their versions for the target, which may rearrange weights."""
    known = {output for node in foldable_nodes(function) for output in node.outputs}

    def rule(node: Node) -> list[Node]:
        tune = overrides.CPU.get(type(node.op))
        return tune(node, [value in known for value in node.inputs], target) if tune else [node]

    return rewrite_nodes(function, rule)


def fold_constants(function: Function, run: Callable[[Function], list[np.ndarray]]) -> Function:
    """Compute what is constant by compiling it and calling `run`, so that no operator is defined twice."""
    nodes = foldable_nodes(function)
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
