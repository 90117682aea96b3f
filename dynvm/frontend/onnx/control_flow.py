"""Converters for control flow."""

from dynvm.errors import ModelError
from dynvm.frontend.onnx.reader import Graph
from dynvm.frontend.onnx.registry import converts
from dynvm.ops.builder import Tensor, condition_of, current


@converts("If")
def if_(condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> Graph:
    """A converter that gives a graph has it built in its place."""
    if then_branch.inputs or else_branch.inputs:
        raise ModelError("the branches of an If take no inputs")
    return then_branch if current().decide(condition_of(condition)) else else_branch
