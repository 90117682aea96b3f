"""Converters for control flow."""

from collections.abc import Sequence

from dynvm.errors import ModelError, UnsupportedError
from dynvm.frontend.onnx.records import Graph, Name
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.frontend.onnx.subgraphs import CallBody, loop_over
from dynvm.frontend.paths import Path
from dynvm.ir import sizes
from dynvm.ir.dtypes import BY_CODE, float32
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Size
from dynvm.ops import lists, ranks, views
from dynvm.ops.builder import Tensor, condition_of, constant, current, only_element, scalar
from dynvm.ops.looping import FOREVER, Step, common_length, scan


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

    def like(old: Tensor, new: Tensor) -> Tensor:
        is_optional = not isinstance(old, ranks.Tagged) and lists.is_list(old, "optional")
        return lists.as_optional(ranks.boxed(new)) if is_optional else new

    def iteration(counter: Size, carried: list[Tensor], call: CallBody) -> Step:
        given = map(_as_declared, (scalar(counter), constant(True)), body.inputs)
        again, *outputs = call([*given, *carried])
        goes_on = condition_of(ranks.in_memory(ranks.padded(again)))
        return Step(list(map(like, state, outputs)), outputs[len(state) :], goes_on)

    starts = 1 if go is None else condition_of(go)
    trips = sizes.select(starts, FOREVER if limit is None else only_element(limit), 0)
    last = loop_over(body, path, trips, state, iteration, _idle(body, 1 + len(state)))
    return [*last.state, *last.parts]


def _arranged(stacked: Tensor, axis: int, backwards: int) -> Tensor:
    """A scan output, whose first axis is time, as the node gives it."""
    if axis == 0 and not backwards:
        return stacked
    stacked = ranks.within(stacked, axis + 1 if axis >= 0 else -axis, what="a scan output")
    return ranks.for_each_case(stacked, lambda x: views.move_axis(views.flip(x, [0] if backwards else []), 0, axis))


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

        def iteration(counter: Size, state: list[Tensor], call: CallBody) -> Step:
            outputs = call([*state, *(views.pick(x, 0, counter) for x in series)])
            return Step(outputs[:carried], outputs[carried:])

        last = loop_over(body, path, common_length(series), given[:carried], iteration, _idle(body, carried))
        joined = map(_arranged, last.parts, output_axes, output_directions)
        return [*last.state, *joined]

    if opset >= 9:
        return along_time(inputs)
    # A batch axis came first.
    return list(scan([], [x.decided() if isinstance(x, ranks.Tagged) else x for x in inputs], along_time).parts)
