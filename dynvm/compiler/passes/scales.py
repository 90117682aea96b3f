"""Folds a constant factor for each channel, such as a batch norm's, into the convolution that comes before it."""

from typing import NamedTuple

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import behind_views
from dynvm.ir.graph import Function, Node, Value, applies, rewrite_nodes
from dynvm.ops.convolution import Conv
from dynvm.ops.elementwise import Map
from dynvm.ops.narrow import Decode


class _ByChannel(NamedTuple):
    """The two operands of an operator that applies one constant to each channel. Channels are the last axis."""

    producer: Node | None  # of the other operand, if nothing else reads that
    constant: Value


def fold_scales(function: Function) -> Function:
    """`(conv(x, w) + b) * s` becomes `conv(x, w * s) + b * s`, with or without the bias."""
    constants = constant_values(function)
    graph = DefUse(function)

    def by_channel(node: Node | None, op: Map) -> _ByChannel | None:
        if node is None or node.op != op:
            return None
        for x, constant in node.inputs, node.inputs[::-1]:
            is_per_channel = all(size == 1 for size in constant.shape[:-1])
            if constant in constants and is_per_channel and x.type == node.outputs[0].type:
                return _ByChannel(graph.source(x), constant)
        return None

    def fold(node: Node) -> list[Node]:
        scale = by_channel(node, Map("mul"))
        if scale is None:
            return [node]
        bias = by_channel(scale.producer, Map("add"))
        conv = bias.producer if bias else scale.producer
        if not applies(conv, Conv) or conv.inputs[1] not in constants:
            return [node]
        x, weights = conv.inputs
        if applies(graph.producer(behind_views(weights, graph)[0]), Decode):
            return [node]  # Scaled, the weights could not stay narrow.
        nodes = Replacement(node)
        scaled_weights = nodes.add(Map("mul"), weights, scale.constant)
        if bias is None:
            return nodes.finish(conv.op, x, scaled_weights)
        unbiased = nodes.add(conv.op, x, scaled_weights, kind=node.outputs[0].tensor_type)
        scaled_bias = nodes.add(Map("mul"), bias.constant, scale.constant)
        return nodes.finish(Map("add"), unbiased, scaled_bias)

    return rewrite_nodes(function, fold)
