"""Calls the subgraph that is the body of a loop."""

from collections.abc import Sequence

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.records import Graph, Name
from dynvm.frontend.onnx.walk import build_graph
from dynvm.frontend.paths import Path
from dynvm.ir.objects import lacks_rank
from dynvm.ops.builder import Tensor, UndecidedError, current


def call_graph(graph: Graph, outer: Path, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a loop's body, built in the active builder. It is undecided if their ranks are."""
    if len(graph.inputs) < len(inputs) or any(name.array is None for name in graph.inputs[len(inputs) :]):
        raise ModelError(f"the body takes {len(graph.inputs)} inputs, but is given {len(inputs)}")
    origin = current().origin
    results = tuple(Name(name.text) for name in graph.outputs)
    path = Path(current(), outer.names | dict(zip(graph.inputs, inputs)))
    build_graph(path, graph, results)
    forked = bool(path.sides)
    path.merge(last=True)
    current().origin = origin
    if path.failure is not None:
        raise ShapeError(path.failure)
    outputs = [path.names[name] for name in results]
    if forked and any(lacks_rank(x.value.type) for x in outputs):
        raise UndecidedError(path.condition)
    return outputs
