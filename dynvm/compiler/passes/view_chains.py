"""Cancels chains of views that put every element back where it was."""

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.positions import position_behind
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import behind_views
from dynvm.ir.graph import Function, Node, applies, rewrite_nodes
from dynvm.ir.indexing import ravel
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.te.compute import axis


def cancel_transposes(function: Function) -> Function:
    """A transpose that undoes another, across any reshapes, is a reshape of what that one was given."""
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        if not applies(node, Transpose) or 0 in node.outputs[0].shape:
            return [node]
        (output,) = node.outputs
        _, views = behind_views(output, graph)
        others = [at for at, view in enumerate(views[:-1]) if not applies(view, Reshape)]
        if not others or not applies(views[others[-1]], Transpose):
            return [node]
        chain = views[others[-1] :]
        (source,) = chain[0].inputs
        index = tuple(axis("i", extent) for extent in output.shape)
        if position_behind(chain, source.shape, index) != ravel(index, output.shape):
            return [node]
        return Replacement(node).finish(Reshape(output.shape), source)

    return rewrite_nodes(function, rewrite)
