"""The passes that depend on what is constant: choosing tuned operators, and folding."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dynvm.compiler.backends import AnyTarget
from dynvm.cpu.target import Target
from dynvm.errors import DataError
from dynvm.ir.graph import Array, Block, Constant, Function, Node, Value, all_nodes, rewrite_nodes, symbols_used
from dynvm.ops.convolution import Conv
from dynvm.ops.elementwise import Map
from dynvm.ops.primitive import Primitive
from dynvm.tuning import overrides
from dynvm.tuning.gpu.products.choosing import replace_products
from dynvm.tuning.nodes import Nodes
from dynvm.tuning.patterns import Graph
from dynvm.tuning.winograd import fastest_axes

_GROWTH = 1 << 18  # a result that outgrows twice its inputs by more elements than this is left for run time


def foldable_nodes(function: Function, most: float = math.inf) -> list[Node]:
    """In order, the nodes whose outputs can be known now, and have at `most` so many elements."""
    known: set[Value] = set()
    nodes = []
    for node in all_nodes(function.body):
        on_host = isinstance(node.op, Primitive) and node.op.runs_on_host
        if on_host and known.issuperset(node.inputs) and not symbols_used(node):
            before, after = (sum(value.type.size for value in side) for side in (node.inputs, node.outputs))
            if after > most or (after > 2 * before + _GROWTH and not node.op.always_folds):
                continue
        elif not isinstance(node.op, Constant):
            continue
        known.update(node.outputs)
        nodes.append(node)
    return nodes


def _constant_values(function: Function) -> set[Value]:
    return {output for node in foldable_nodes(function) for output in node.outputs}


def recognise_patterns(function: Function, target: Any) -> Function:
    """Replace groups of operators for which the target has one kernel or formula."""
    graph, patterns = Graph(function), overrides.CPU_PATTERNS if isinstance(target, Target) else overrides.GPU_PATTERNS

    def rule(node: Node) -> list[Node]:
        found = (recognise(node, graph, target) for recognise in patterns)
        return next(filter(None, found), [node]) if isinstance(node.op, Primitive) else [node]

    return rewrite_nodes(function, rule)


def choose_tuned(function: Function, target: AnyTarget) -> Function:
    """Replace operators by their versions for the target, which may rearrange weights."""
    known = _constant_values(function)

    def rule(node: Node) -> list[Node]:
        tune = (overrides.CPU if isinstance(target, Target) else overrides.GPU).get(type(node.op))
        return tune(node, [value in known for value in node.inputs], target) if tune else [node]

    return rewrite_nodes(function, rule)


def choose_gpu_products(function: Function, target: AnyTarget) -> Function:
    return replace_products(function, _constant_values(function), target)


def fold_scales(function: Function) -> Function:
    """Move a constant factor for each channel, such as a batch norm's, into the weights and bias of a convolution."""
    known, graph = _constant_values(function), Graph(function)

    def split(node: Node | None, name: str) -> tuple[Node | None, Value | None]:
        """If `node` applies `name` to a constant for each channel: what gives its other operand, and that."""
        if node and node.op == Map(name):
            for x, given in node.inputs, node.inputs[::-1]:
                if given in known and x.type == node.outputs[0].type and set(given.type.shape[:-1]) <= {1}:
                    return graph.source(x), given
        return None, None

    def rule(node: Node) -> list[Node]:
        scaled, factor = split(node, "mul")
        biased, bias = split(scaled, "add")
        conv, nodes = biased or scaled, Nodes(node)
        if not (conv and factor and isinstance(conv.op, Conv) and conv.inputs[1] in known):
            return [node]
        weights = nodes.add(Map("mul"), conv.inputs[1], factor)
        if not biased or bias is None:
            return nodes.finish(conv.op, conv.inputs[0], weights)
        unbiased = nodes.add(conv.op, conv.inputs[0], weights, kind=node.outputs[0].type)
        return nodes.finish(Map("add"), unbiased, nodes.add(Map("mul"), bias, factor))

    return rewrite_nodes(function, rule)


def fold_constants(function: Function, run: Callable[[Function], list[np.ndarray]], most: float = math.inf) -> Function:
    """Compute what is constant by compiling it and calling `run`, so that no operator is defined twice."""
    return _fold(function, foldable_nodes(function, most), run)


def fold_filters(function: Function, run: Callable[[Function], list[np.ndarray]]) -> Function:
    """Fold only the filters that Winograd's algorithm could speed up, since their values decide whether it is safe."""
    needed, nodes = {node.inputs[1] for node in all_nodes(function.body) if fastest_axes(node)}, []
    for node in reversed(foldable_nodes(function) if needed else []):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return _fold(function, nodes[::-1], run)


def _fold(function: Function, nodes: list[Node], run: Callable[[Function], list[np.ndarray]]) -> Function:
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
