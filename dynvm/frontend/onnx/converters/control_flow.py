"""Converters for control flow."""

from collections.abc import Sequence

from dynvm.errors import ModelError, UnsupportedError
from dynvm.frontend.onnx.records import Graph, Name
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.frontend.onnx.subgraphs import call_graph
from dynvm.frontend.paths import Path
from dynvm.ir import sizes
from dynvm.ir.dtypes import BY_CODE, float32
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Size
from dynvm.ops import lists, views
from dynvm.ops.builder import Tensor, condition_of, constant, current, only_element, scalar
from dynvm.ops.looping import FOREVER, Step, loop, scan


@converts("If")
def if_(condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> Graph:
    """A converter that gives a graph has it built in its place."""
    if any(name.array is None for name in then_branch.inputs + else_branch.inputs):  # old files list initializers
        raise ModelError("the branches of an If take no inputs")
    return then_branch if current().decide(condition_of(condition)) else else_branch


def _idle(body: Graph, first: int) -> list[TensorType]:
    """The scan outputs, from output `first` on, of a body that does not run: as declared, as in ONNX Runtime."""
    return [
        TensorType(
            BY_CODE.get(kind.elem_type, float32),
            (0, *(max(dim.dim_value, 0) for dim in kind.shape.dim)),
        )
        for kind in (declared.tensor_type for declared in body.declared[first:])
    ]


def _as_declared(x: Tensor, name: Name) -> Tensor:
    """A counter or flag with rank 1 if the body says so, as some exporters do."""
    is_vector = name.declared is not None and len(name.declared.tensor_type.shape.dim) > 0
    return views.with_shape(x, [1] if is_vector else [])


@converts("Loop")
def loop_(
    limit: Tensor | None = None, go: Tensor | None = None, *state: Tensor, body: Graph, path: Path
) -> list[Tensor]:
    """As in ONNX Runtime, the body's condition counts even if the node is given none."""
    if len(body.inputs) < 2 or len(body.outputs) <= len(state):
        raise ModelError("the body of a Loop lacks a counter, a condition or some of the state")

    def iteration(counter: Size, carried: list[Tensor]) -> Step:
        given = map(_as_declared, (scalar(counter), constant(True)), body.inputs)
        again, *outputs = call_graph(body, path, [*given, *carried])
        following = [
            lists.as_optional(new) if lists.is_list(old, "optional") else new for old, new in zip(state, outputs)
        ]
        return Step(following, [views.unsqueeze(x, [0]) for x in outputs[len(state) :]], condition_of(again))

    starts = 1 if go is None else condition_of(go)
    trips = sizes.select(starts, FOREVER if limit is None else only_element(limit), 0)
    last = loop(trips, state, iteration, _idle(body, 1 + len(state)))
    return [*last.state, *last.parts]


@converts("Scan")
def scan_(
    *inputs: Tensor,
    body: Graph,
    path: Path,
    opset: int,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Tensor]:
    if opset < 9:
        lengths, inputs = inputs[0], inputs[1:]
        if lengths is not None:
            raise UnsupportedError("sequence_lens of Scan is not supported")
    carried = len(inputs) - num_scan_inputs
    made = len(body.outputs) - carried
    if not 0 <= carried < len(inputs) or made < 0:
        raise ModelError(f"num_scan_inputs = {num_scan_inputs} does not fit the node and its body")

    def for_each(count: int, given: Sequence[int]) -> Sequence[int]:
        if given and len(given) != count:
            raise ModelError("the axes or directions of Scan are not as many as its inputs or outputs")
        return given or [0] * count

    input_axes = for_each(num_scan_inputs, scan_input_axes)
    input_directions = for_each(num_scan_inputs, scan_input_directions or directions)
    output_axes = for_each(made, scan_output_axes)
    output_directions = for_each(made, scan_output_directions)

    for direction in *input_directions, *output_directions:
        one_of(direction, "a direction of Scan", 0, 1)

    def along_time(given: Sequence[Tensor]) -> list[Tensor]:
        scanned = zip(given[carried:], input_axes, input_directions)
        series = [views.flip(views.move_axis(x, axis, 0), [0] if back else []) for x, axis, back in scanned]
        last = scan(given[:carried], series, lambda values: call_graph(body, path, values), _idle(body, carried))
        parts = zip(last.parts, output_axes, output_directions)
        joined = (views.move_axis(views.flip(x, [0] if back else []), 0, axis) for x, axis, back in parts)
        return [*last.state, *joined]

    return along_time(inputs) if opset >= 9 else list(scan([], inputs, along_time).parts)  # a batch axis came first
