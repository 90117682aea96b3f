"""Replaces the big operators for which a target has no kernel by their decompositions."""

from collections.abc import Callable

from dynvm.ir.graph import Function, Node, rewrite_nodes
from dynvm.ops.composite import Decompositions, expand_node


def expand_composites(function: Function, keeps: Callable[[Node], bool] = lambda node: False) -> Function:
    """Every target runs this among its passes. It `keeps` the nodes that one of its kernels will take."""
    known: Decompositions = {}
    return rewrite_nodes(function, lambda node: expand_node(node, keeps, known))
