"""Shortens chains of transposes and reshapes."""

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.positions import position_behind
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import behind_views
from dynvm.ir.graph import Function, Node, applies, rewrite_nodes
from dynvm.ir.indexing import ravel
from dynvm.ops.primitive import reordered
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


def transpose_without_merging(function: Function) -> Function:
    """Merging the leading axes, transposing the others and splitting the first again is one transpose.

    PyTorch's exporter transposes attention's keys so. The merge would be a copy, and would hide the batch's axis.
    """
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        transpose = graph.producer(node.inputs[0]) if applies(node, Reshape) else None
        if not applies(transpose, Transpose) or transpose.op.order[:1] != (0,):
            return [node]
        merge = graph.producer(transpose.inputs[0])
        if not applies(merge, Reshape):
            return [node]
        (source,), (merged,) = merge.inputs, merge.outputs
        extra = source.ndim - merged.ndim
        if extra < 1 or source.shape[extra + 1 :] != merged.shape[1:]:
            return [node]
        order = (*range(extra), *(extra + each for each in transpose.op.order))
        if reordered(source.shape, order) != node.outputs[0].shape:
            return [node]
        return Replacement(node).finish(Transpose(order), source)

    return rewrite_nodes(function, rewrite)
