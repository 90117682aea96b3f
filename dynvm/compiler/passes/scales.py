"""Folds the factors that follow a convolution into its weights."""

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Function, Node, Value, rewrite_nodes
from dynvm.ops.convolution import Conv
from dynvm.ops.elementwise import Map


def fold_scales(function: Function) -> Function:
    """Move a constant factor for each channel, such as a batch norm's, into the weights and bias of a convolution."""
    known, graph = constant_values(function), DefUse(function)

    def split(node: Node | None, name: str) -> tuple[Node | None, Value | None]:
        """If `node` applies `name` to a constant for each channel: what gives its other operand, and that."""
        if node and node.op == Map(name):
            for x, given in node.inputs, node.inputs[::-1]:
                if given in known and x.type == node.outputs[0].type and set(given.shape[:-1]) <= {1}:
                    return graph.source(x), given
        return None, None

    def rule(node: Node) -> list[Node]:
        scaled, factor = split(node, "mul")
        biased, bias = split(scaled, "add")
        conv, nodes = biased or scaled, Replacement(node)
        if not (conv and factor and isinstance(conv.op, Conv) and conv.inputs[1] in known):
            return [node]
        weights = nodes.add(Map("mul"), conv.inputs[1], factor)
        if not biased or bias is None:
            return nodes.finish(conv.op, conv.inputs[0], weights)
        unbiased = nodes.add(conv.op, conv.inputs[0], weights, kind=node.outputs[0].type)
        return nodes.finish(Map("add"), unbiased, nodes.add(Map("mul"), bias, factor))

    return rewrite_nodes(function, rule)
