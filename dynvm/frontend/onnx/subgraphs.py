"""Builds loops whose body is a subgraph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.records import Graph, Name
from dynvm.frontend.onnx.walk import build_graph
from dynvm.frontend.paths import Path
from dynvm.ir.graph import TensorType
from dynvm.ir.objects import lacks_rank
from dynvm.ir.sizes import Size
from dynvm.ops import ranks, views
from dynvm.ops.builder import Tensor, UndecidedError, current
from dynvm.ops.looping import RankError, Step, loop
from dynvm.ops.ranks import Tagged, Unranked
from dynvm.ops.unranked_loops import unranked_loop

CallBody: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]
# From the counter, the state and a way to call the body, to the next state and one entry of each scan output.
Iteration: TypeAlias = Callable[[Size, list[Tensor], CallBody], Step]


class _GivesVariantsError(Exception):
    """Unlike a `RankError`, this is not mended by building the first iteration on its own."""


def loop_over(
    graph: Graph, outer: Path, limit: Size, state: Sequence[Tensor], iteration: Iteration, idle: Sequence[TensorType]
) -> Step:
    """The last state and the scan outputs. The loop has static ranks if it can, and otherwise carries variants."""

    def with_static_ranks(counter: Size, carried: list[Tensor]) -> Step:
        step = iteration(counter, carried, lambda inputs: call_graph(graph, outer, inputs, may_fork=True))
        following, parts = (list(map(ranks.in_memory, each)) for each in (step.state, step.parts))
        if any(isinstance(x, Unranked) for x in following + parts):
            raise _GivesVariantsError
        return Step(following, [views.unsqueeze(x, [0]) for x in parts], step.again)

    def with_variants(counter: Size, carried: list[Tensor]) -> Step:
        return iteration(counter, carried, lambda inputs: call_graph(graph, outer, inputs))

    state = list(map(ranks.in_memory, state))
    if not any(isinstance(x, Unranked) for x in state):
        with contextlib.suppress(RankError, _GivesVariantsError):
            return loop(limit, state, with_static_ranks, idle)
    return unranked_loop(limit, state, with_variants, idle)


def call_graph(graph: Graph, outer: Path, inputs: Sequence[Tensor], may_fork: bool = False) -> list[Tensor]:
    """The outputs of a loop's body, built in the active builder.

    If their ranks depend on the body's path, they are variants. But if `outer` `may_fork`, the call is undecided.
    """
    if len(graph.inputs) < len(inputs) or any(name.array is None for name in graph.inputs[len(inputs) :]):
        raise ModelError(f"the body takes {len(graph.inputs)} inputs, but is given {len(inputs)}")
    origin = current().origin
    results = tuple(Name(name.text) for name in graph.outputs)
    path = Path(current(), outer.names | dict(zip(graph.inputs, inputs)))
    path.crowded = outer.root.crowded
    build_graph(path, graph, results)
    outer.root.crowded = path.crowded
    forked = bool(path.sides)
    path.merge(last=True)
    current().origin = origin
    if path.failure is not None:
        raise ShapeError(path.failure)
    outputs = [path.names[name] for name in results]
    if forked and may_fork and any(not isinstance(x, Tagged) and lacks_rank(x.value.type) for x in outputs):
        raise UndecidedError(path.condition) if outer.has_room_for(2) else RankError
    return [ranks.narrowed(ranks.unboxed(x)) for x in outputs]
