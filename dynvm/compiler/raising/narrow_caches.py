"""Lets attention read a cache of 16-bit floats as it is stored.

The builder joins the past and the new rows twice: in 16 bits for the model's output, and in float32 for what computes
with them. The second would widen the whole cache at every step. Attention reads the first instead, and so sees the
new rows rounded, just as every later step will.
"""

from collections import defaultdict

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.views import behind_views
from dynvm.ir.graph import Block, Function, Node, Value, all_nodes, applies, rewrite_nodes
from dynvm.ops.attention import Attention
from dynvm.ops.caches import Append
from dynvm.ops.elementwise import Map
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Remap


def read_caches_narrow(function: Function) -> Function:
    if not any(applies(node, Decode) for node in all_nodes(function.body)):
        return function
    graph = DefUse(function)
    attentions = [node for node in all_nodes(function.body) if applies(node, Attention)]
    attended = {_before_scaling(value, graph) for node in attentions for value in node.inputs[1:3]}
    blocks = [function.body, *(inner for node in all_nodes(function.body) for inner in node.blocks)]
    block_of = {output: block for block in blocks for node in block.nodes for output in node.outputs}
    narrow_joins: defaultdict[tuple[Block, Value], list[Node]] = defaultdict(list)  # so far, by their block and past

    def rewrite(node: Node) -> list[Node]:
        if not isinstance(node.op, Concat | Append):
            return [node]
        (output,) = node.outputs
        past = graph.producer(node.inputs[0])
        if output.dtype.is_half:
            narrow_joins[block_of[output], node.inputs[0]].append(node)
        elif output in attended and applies(past, Decode):
            for join in narrow_joins[block_of[output], past.inputs[0]]:
                if does_the_same(join, node, graph):
                    return [Node(past.op, join.outputs, node.outputs, origin=node.origin)]
        return [node]

    return rewrite_nodes(function, rewrite)


def _before_scaling(value: Value, graph: DefUse) -> Value:
    """The tensor that `value` is a view of, even if that is multiplied by one number on the way."""
    source, _ = behind_views(value, graph)
    node = graph.producer(source)
    if node and node.op == Map("mul") and len(tensors := [each for each in node.inputs if each.size != 1]) == 1:
        source, _ = behind_views(tensors[0], graph)
    return source


def does_the_same(narrow: Node, wide: Node, graph: DefUse) -> bool:
    """Whether two nodes that only move elements do so alike, and to the same ones but for rounding."""
    if narrow.op != wide.op or len(narrow.inputs) != len(wide.inputs):
        return False
    return all(_is_same_rounded(*pair, graph) for pair in zip(narrow.inputs, wide.inputs))


def _is_same_rounded(narrow: Value, wide: Value, graph: DefUse) -> bool:
    if narrow is wide:
        return True
    narrow_node, wide_node = graph.producer(narrow), graph.producer(wide)
    if applies(wide_node, Decode):
        return wide_node.inputs == (narrow,)
    if applies(narrow_node, Encode):
        return narrow_node.inputs == (wide,)
    if narrow_node is None or wide_node is None or not isinstance(narrow_node.op, Remap | Reshape):
        return False
    return does_the_same(narrow_node, wide_node, graph)
