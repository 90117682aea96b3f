"""Looks through views, and applies them again to another tensor."""

from collections.abc import Sequence
from typing import TypeAlias

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir.graph import Node, TensorType, Value, applies
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Remap

View: TypeAlias = Node[Remap] | Node[Reshape]


def view_giving(value: Value, graph: DefUse) -> View | None:
    """The node that gives `value`, if it only rearranges one tensor."""
    node = graph.producer(value)
    if applies(node, Remap):
        return node
    return node if applies(node, Reshape) else None


def behind_views(value: Value, graph: DefUse) -> tuple[Value, list[View]]:
    """The tensor that `value` is a view of, and the views that lead from that to `value`, in order."""
    views: list[View] = []
    while view := view_giving(value, graph):
        views.insert(0, view)
        value = view.inputs[0]
    return value, views


def apply_views(nodes: Replacement, value: Value, views: Sequence[View]) -> Value:
    """`value` has the shape that the first of `views` was applied to, but may have another dtype."""
    for view in views:
        value = nodes.add(view.op, value, kind=TensorType(value.dtype, view.outputs[0].shape))
    return value
