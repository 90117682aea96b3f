"""Turns an ONNX model into a function of the graph IR."""

import attrs

from dynvm.errors import ShapeError
from dynvm.frontend.limits import Limits
from dynvm.frontend.onnx import converters, legacy  # noqa: F401 (they register the converters)
from dynvm.frontend.onnx.custom import by_node_type
from dynvm.frontend.onnx.declarations import input_type
from dynvm.frontend.onnx.files import open_model
from dynvm.frontend.onnx.maps import restate_maps
from dynvm.frontend.onnx.reader import read_model
from dynvm.frontend.onnx.records import Graph, Name
from dynvm.frontend.onnx.walk import build_graph
from dynvm.frontend.paths import Path
from dynvm.ir import vocabulary
from dynvm.ir.dtypes import string
from dynvm.ir.graph import Function
from dynvm.ir.objects import innermost
from dynvm.ops import ranks
from dynvm.ops.builder import Builder, Halves, Tensor

_OVERRIDABLE_FROM = 4  # before this IR version, every initializer had to be listed as an input too


def import_onnx(source: object, operators: object = None, dims: object = None) -> Function:
    """The graph IR for a path, bytes or a `ModelProto`. The arguments come from the user, and are checked here."""
    with vocabulary.collecting() as codes:
        function = _import(source, operators, dims)
    ends = function.body.params + function.body.results
    has_strings = any(innermost(value.type).dtype is string for value in ends)
    return attrs.evolve(function, vocabulary=tuple(codes)) if has_strings else function


def _import(source: object, operators: object, dims: object) -> Function:
    limits = Limits(dims)
    model, file = open_model(source, weights_in_place=True)
    graph = read_model(model, file, {} if operators is None else by_node_type(operators))
    graph, input_maps, output_maps = restate_maps(graph)
    inputs = [name for name in graph.inputs if name.array is None or model.ir_version >= _OVERRIDABLE_FROM]
    return attrs.evolve(_build(graph, inputs, limits, {}), input_maps=input_maps, output_maps=output_maps)


def _build(
    graph: Graph, inputs: list[Name], limits: Limits, found_ranks: dict[Name, int], crowded: bool = False
) -> Function:
    """`found_ranks` are for inputs that declare no rank, but for which the model takes only one.

    A model that is known to be `crowded` with paths has variants from the start.
    """
    halves = Halves()
    builder = Builder(halves=halves)
    params, symbols = limits.inputs([(name.text, input_type(name, found_ranks.get(name))) for name in inputs], builder)
    limits.need_all_used()
    with builder.active():
        given = {name: ranks.unboxed(Tensor(param), f"input {name.text!r}") for name, param in zip(inputs, params)}
    path = Path(builder, {name: given[name] for name in inputs})
    path.crowded = crowded
    results = tuple(Name(name.text) for name in graph.outputs)
    build_graph(path, graph, results)

    def box_results(leaf: Path) -> None:
        leaf.names.update({name: ranks.boxed(leaf.names[name]) for name in results})

    path.build(box_results, "the model's outputs")
    path.merge(last=True)
    if path.failure is not None:
        raise ShapeError(path.failure)
    with builder.active():
        possible = {name: x.possible() for name, x in given.items() if isinstance(x, ranks.Unranked)}
    if settled := {name: cases[0] for name, cases in possible.items() if len(cases) == 1}:
        # Built as if those were declared, the model fuses throughout, and its signature tells what it takes.
        return _build(graph, inputs, limits, found_ranks | settled)
    if path.crowded and not crowded:
        # What came before the paths grew too many has been built on each of them, for no gain.
        return _build(graph, inputs, limits, found_ranks, crowded=True)
    body = path.builder.block([path.names[name] for name in results], params, symbols)
    defaults = {name.text: name.array for name in inputs if name.array}
    in_halves = {origin: dtype for origin, dtype in halves.declared.items() if dtype.is_half}
    return Function(body, tuple(name.text for name in results), defaults, in_halves)
