"""Makes a cache of 16-bit floats grow as it is stored, and its readers widen it from there.

`raising/narrow_caches.py` does that for attention in any model. State needs it sooner and for every reader, and also
where the present is rounded only after it has been joined in float32, as it is when it comes out of a branch.
"""

import attrs

from dynvm.compiler.raising.narrow_caches import does_the_same
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Block, Function, If, Node, TensorType, Value, applies
from dynvm.ops.caches import Append
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.views import Concat


def grow_narrow_state(function: Function) -> Function:
    body = function.body
    results = (body.results[function.output_names.index(state.output)] for state in function.state)
    presents = {result for result in results if isinstance(result.type, TensorType) and result.dtype.is_half}
    if not presents:
        return function
    return attrs.evolve(function, body=_rewritten(body, presents, DefUse(function)))


def _rewritten(block: Block, presents: set[Value], graph: DefUse) -> Block:
    """`presents` are those of the block's results that are state."""
    producers = {output: node for node in block.nodes for output in node.outputs}
    roundings: dict[Value, Node] = {}  # by its input, each rounding that gives a present and can be done sooner
    appends: dict[Value, Node] = {}  # by its past, each append that gives a present and has been passed
    for present in presents:
        node = producers.get(present)
        if node and node.op == Encode(present.dtype) and (source := producers.get(node.inputs[0])):
            if isinstance(source.op, If) or _narrow_past(source, graph, present):
                roundings[node.inputs[0]] = node

    moved = set(roundings.values())
    nodes: list[Node] = []
    for node in block.nodes:
        past = _narrow_past(node, graph)
        if isinstance(node.op, If):
            nodes += _rounding_in_branches(node, roundings, presents, graph)
        elif past and node.outputs[0] in roundings:
            nodes += _appending_rounded(node, past, roundings[node.outputs[0]].outputs[0])
        elif past in appends and does_the_same(appends[past], node, graph):
            nodes.append(_widening(appends[past].outputs[0], node.outputs[0], node.origin))
        elif node not in moved:
            nodes.append(node)
            if isinstance(node.op, Concat | Append) and node.outputs[0] in presents:
                appends[node.inputs[0]] = node
    return attrs.evolve(block, nodes=tuple(nodes))


def _widening(narrow: Value, wide: Value, origin: str) -> Node:
    return Node(Decode(narrow.dtype), (narrow,), (wide,), origin=origin)


def _narrow_past(node: Node, graph: DefUse, like: Value | None = None) -> Value | None:
    """The tensor to whose wide form `node` appends, if it does, and if that has the dtype of `like`."""
    if not isinstance(node.op, Concat | Append) or not applies(decode := graph.producer(node.inputs[0]), Decode):
        return None
    (past,) = decode.inputs
    return past if like is None or like.dtype is past.dtype else None


def _appending_rounded(node: Node, past: Value, present: Value) -> list[Node]:
    nodes = Replacement(node)
    parts = [nodes.add(Encode(past.dtype), part) if part.dtype.is_float else part for part in node.inputs[1:]]
    nodes.define(present, node.op, past, *parts)
    return nodes.finish(Decode(past.dtype), present)


def _rounding_in_branches(node: Node, roundings: dict[Value, Node], presents: set[Value], graph: DefUse) -> list[Node]:
    """The `If`, giving narrow each output that was to be rounded after it, and the nodes that widen those again."""
    outputs = tuple(roundings[output].outputs[0] if output in roundings else output for output in node.outputs)

    def rewritten(branch: Block) -> Block:
        nodes = Replacement(node)
        results = []
        for output, result in zip(outputs, branch.results):
            if output in presents and result.dtype is not output.dtype:
                decode = graph.producer(result)
                was_narrow = decode is not None and decode.op == Decode(output.dtype)
                result = decode.inputs[0] if decode and was_narrow else nodes.add(Encode(output.dtype), result)
            results.append(result)
        rounded = attrs.evolve(branch, nodes=(*branch.nodes, *nodes.made), results=tuple(results))
        return _rewritten(rounded, {result for output, result in zip(outputs, results) if output in presents}, graph)

    widenings = [_widening(new, old, node.origin) for new, old in zip(outputs, node.outputs) if new is not old]
    return [attrs.evolve(node, outputs=outputs, blocks=tuple(map(rewritten, node.blocks))), *widenings]
