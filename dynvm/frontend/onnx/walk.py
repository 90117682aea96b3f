"""Walks a graph, converting each call on every path that reaches it."""

import functools

from dynvm.errors import ModelError
from dynvm.frontend.onnx.records import Graph, Name, OnnxNode
from dynvm.frontend.onnx.unranked import Inputs, convert_variants
from dynvm.frontend.paths import Path
from dynvm.ops import ranks
from dynvm.ops.builder import Tensor


def build_graph(path: Path, graph: Graph, results: tuple[Name, ...]) -> None:
    """Build `graph`, whose inputs are bound, and bind `results` to its outputs. Its own names are then forgotten."""
    if len(results) != len(graph.outputs):
        raise ModelError(f"a subgraph has {len(graph.outputs)} outputs where {len(results)} are needed")
    last_use = {name: call for call in graph.calls for name in (*call.outputs, *call.reads) if name in graph.own}
    for name in graph.outputs:
        last_use.pop(name, None)
    for call in graph.calls:
        path.build(functools.partial(_convert, call), call.origin)
        _forget(path, [name for name in (*call.outputs, *call.reads) if last_use.get(name) is call])
        path.merge()
    for leaf in path.leaves():
        leaf.names.update(zip(results, [look_up(leaf, name) for name in graph.outputs]))
    _forget(path, [name for name in graph.inputs + graph.outputs if name in graph.own])


def look_up(path: Path, name: Name) -> Tensor:
    if name in path.names:
        return path.names[name]
    assert name.array is not None
    return path.builder.constant(name.array)


def _forget(path: Path, names: list[Name]) -> None:
    """Only names that are still needed may keep two paths apart."""
    for leaf in path.leaves():
        for name in names:
            leaf.names.pop(name, None)


def _convert(call: OnnxNode, path: Path) -> None:
    context = {"path": path} if "path" in call.converter.parameters else {}

    def convert(inputs: Inputs) -> list[Tensor]:
        outputs = call.converter.function(*inputs, **call.attributes, **context)
        if isinstance(outputs, Graph):
            build_graph(path, outputs, call.outputs)
            return []
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        if len(outputs) < len(call.outputs):
            raise ModelError(f"the node has {len(call.outputs)} outputs, but its operator gives {len(outputs)}")
        return list(map(ranks.unboxed, outputs))

    inputs = [ranks.narrowed(look_up(path, name)) if name else None for name in call.inputs]
    has_variants = any(isinstance(x, ranks.Tagged) for x in inputs)
    outputs = convert_variants(call, inputs, convert) if has_variants else convert(inputs)
    path.names.update(zip(call.outputs, outputs))
    if outputs and (halves := path.builder.halves):
        halves.declare(call.origin, outputs[0].dtype)
