"""Replaces the big operators for which a target has no kernel by their decompositions."""

from collections.abc import Callable

from dynvm.compiler.passes.folding import constant_values
from dynvm.ir.graph import Function, Node, all_nodes, applies, rewrite_nodes
from dynvm.ops.composite import Decompositions, expand_node
from dynvm.ops.grouped_products import GroupedMatMul


def expand_composites(function: Function, keeps: Callable[[Node], bool] = lambda node: False) -> Function:
    """Every target runs this among its passes. It `keeps` the nodes that one of its kernels will take."""
    known: Decompositions = {}
    return rewrite_nodes(function, lambda node: expand_node(node, keeps, known))


def expand_grouped_products(function: Function, keeps: Callable[[Node], bool] = lambda node: False) -> Function:
    """Only a product with constant weights can be kept, since a kernel would pack those of idle experts too."""
    if not any(applies(node, GroupedMatMul) for node in all_nodes(function.body)):
        return function
    constants = constant_values(function)

    def stays(node: Node) -> bool:
        return not applies(node, GroupedMatMul) or (node.inputs[1] in constants and keeps(node))

    return expand_composites(function, stays)
