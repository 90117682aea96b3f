"""Converters for recurrent layers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypedDict, Unpack

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.registry import converts, converts_extension, one_of
from dynvm.ir.sizes import Size
from dynvm.ops import activations, views
from dynvm.ops import elementwise as ew
from dynvm.ops.activations import Activation
from dynvm.ops.builder import Tensor
from dynvm.ops.creation import full
from dynvm.ops.operands import ranked, shaped
from dynvm.ops.quantisation import Quantised, uniform
from dynvm.ops.recurrent import (
    Cell,
    Direction,
    GruCell,
    LstmCell,
    Product,
    RnnCell,
    clipped,
    linear,
    quantised_linear,
    recurrent_layer,
)

# Each activation, and its own names for the parameters alpha and beta, if it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Sequence[str]]] = {
    "Relu": (activations.relu, []),
    "Tanh": (ew.tanh, []),
    "Sigmoid": (ew.sigmoid, []),
    "Softsign": (activations.softsign, []),
    "Softplus": (ew.softplus, []),
    "LeakyRelu": (activations.leaky_relu, ["slope"]),
    "ThresholdedRelu": (activations.thresholded_relu, ["threshold"]),
    "Elu": (activations.elu, ["alpha"]),
    "Affine": (activations.affine, ["slope", "offset"]),
    "ScaledTanh": (activations.scaled_tanh, ["outer", "inner"]),
    "HardSigmoid": (activations.hard_sigmoid, ["slope", "offset"]),
}
_GRU_GATES = ("update", "reset", "candidate")
_LSTM_GATES = ("input", "output", "forget", "candidate")


class _Attributes(TypedDict, total=False):
    """Those that all recurrent operators have."""

    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    activations: Sequence[str]
    clip: float
    direction: str
    hidden_size: int
    layout: int


class _LstmAttributes(_Attributes, total=False):
    input_forget: int


class _Inputs(NamedTuple):
    """Those that all recurrent operators have, and the initial state."""

    x: Tensor
    w: Tensor
    r: Tensor
    b: Tensor | None
    lengths: Tensor | None
    initial: Sequence[Tensor | None]


class _Parameters(NamedTuple):
    """What one direction's cell is made of."""

    number: int
    recurrent: Tensor  # `[hidden, gates * hidden]`
    recurrent_bias: Tensor | None  # unless it was added to the input's
    activations: Sequence[Activation]


# From a direction's number, its `[features, gates * hidden]` weights and perhaps a bias, to the product with those.
_Linear: TypeAlias = Callable[[int, Tensor, Tensor | None], Product]


def _in_floats(number: int, weights: Tensor, bias: Tensor | None) -> Product:
    return linear(weights, bias)


def _in_integers(scales: Tensor, zeros: Tensor, what: str, count: Size) -> _Linear:
    """Each of the `count` directions has one scale and zero point, or one for each column."""
    ranked(scales, f"{what}_scale", 1, 2)
    scales = shaped(scales, f"{what}_scale", count, *scales.shape[1:])
    zeros = shaped(zeros, f"{what}_zero_point", *scales.shape)

    def product(number: int, weights: Tensor, bias: Tensor | None) -> Product:
        zero = uniform(zeros)
        own_zero = views.pick(zero, 0, number) if zero.ndim else zero
        return quantised_linear(Quantised(weights, views.pick(scales, 0, number), own_zero), bias)

    return product


def _activations(attributes: _Attributes, defaults: Sequence[str]) -> list[Activation]:
    """Names are matched in any case. Each activation takes the next alpha and beta, if it has use for them."""
    spelled = {name.lower(): name for name in _ACTIVATIONS}
    pending = list(attributes.get("activation_alpha", ())), list(attributes.get("activation_beta", ()))

    def activation(given: str) -> Activation:
        function, names = _ACTIVATIONS[one_of(spelled.get(given.lower(), given), "an activation", *_ACTIVATIONS)]
        settings = {name: values.pop(0) for name, values in zip(names, pending) if values}
        return functools.partial(function, **settings)

    return [activation(name) for name in attributes.get("activations") or defaults]


def _layer(
    inputs: _Inputs,
    attributes: _Attributes,
    gates: int,
    default_activations: list[str],
    make_cell: Callable[[_Parameters], Cell],
    merge_biases: bool = True,
    project: _Linear = _in_floats,
) -> list[Tensor]:
    """The outputs at all steps, then each last state. With `merge_biases`, no bias is left to add inside the loop."""
    direction = one_of(attributes.get("direction", "forward"), "direction", "forward", "reverse", "bidirectional")
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    count = len(reversals)
    if inputs.x.ndim != 3 or inputs.r.ndim != 3:
        raise ShapeError(
            f"the input {list(inputs.x.shape)} and the recurrent weights {list(inputs.r.shape)} need rank 3"
        )
    batch_first = one_of(attributes.get("layout", 0), "layout", 0, 1) == 1

    def with_batch_moved(x: Tensor) -> Tensor:
        """From the node's layout to the layer's, or back."""
        return views.move_axis(x, 1, 0) if batch_first else x

    x = with_batch_moved(inputs.x)
    _, batch, features = x.shape
    hidden = attributes.get("hidden_size") or inputs.r.shape[2]
    w = shaped(inputs.w, "W", count, gates * hidden, features)
    r = shaped(inputs.r, "R", count, gates * hidden, hidden)
    b = inputs.b and shaped(inputs.b, "B", count, 2 * gates * hidden)

    each = len(default_activations)
    functions = _activations(attributes, default_activations * count)
    is_usual_pair = gates == 1 and len(functions) == 2  # the default of RNN, however many directions it has
    if len(functions) != each * count and not is_usual_pair:
        raise ModelError(f"the layer needs {each * count} activations, not {len(functions)}")

    def starting(given: Tensor | None) -> Tensor:
        if given is None:
            return full((count, batch, hidden), 0, x.dtype)
        ranked(given, "an initial state", 3)
        return shaped(with_batch_moved(given), "an initial state", count, batch, hidden)

    def one_direction(number: int, reverse: bool) -> Direction:
        weights = views.transpose(views.pick(w, 0, number), (1, 0))
        input_bias = recurrent_bias = None
        if b is not None:
            input_bias, recurrent_bias = views.split(views.pick(b, 0, number), 0, [gates * hidden] * 2)
            if merge_biases:
                input_bias = ew.add(input_bias, recurrent_bias)
                recurrent_bias = None
        recurrent = views.transpose(views.pick(r, 0, number), (1, 0))
        cell = make_cell(_Parameters(number, recurrent, recurrent_bias, functions[number * each : (number + 1) * each]))
        return Direction(project(number, weights, input_bias), cell, reverse)

    initial = [starting(given) for given in inputs.initial]
    lengths = inputs.lengths and shaped(inputs.lengths, "sequence_lens", batch)
    directions = [one_direction(number, reverse) for number, reverse in enumerate(reversals)]
    outputs, last = recurrent_layer(x, directions, initial, lengths)
    return [views.move_axis(outputs, 2, 0) if batch_first else outputs, *map(with_batch_moved, last)]


@converts("RNN", also=_Attributes.__annotations__)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    **attributes: Unpack[_Attributes],
) -> list[Tensor]:
    def make_cell(own: _Parameters) -> Cell:
        return RnnCell(linear(own.recurrent), clipped(own.activations[0], attributes.get("clip")))

    return _layer(_Inputs(x, w, r, b, lengths, [h0]), attributes, 1, ["Tanh"], make_cell)


@converts("GRU", also=_Attributes.__annotations__)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Unpack[_Attributes],
) -> list[Tensor]:
    def make_cell(own: _Parameters) -> Cell:
        gate, candidate = (clipped(each, attributes.get("clip")) for each in own.activations)
        if linear_before_reset:
            return GruCell(linear(own.recurrent, own.recurrent_bias), _GRU_GATES, gate, candidate)
        hidden = own.recurrent.shape[0]
        of_gates, of_candidate = views.split(own.recurrent, 1, [2 * hidden, hidden])
        return GruCell(linear(of_gates), _GRU_GATES, gate, candidate, after_reset=linear(of_candidate))

    inputs = _Inputs(x, w, r, b, lengths, [h0])
    return _layer(inputs, attributes, 3, ["Sigmoid", "Tanh"], make_cell, merge_biases=not linear_before_reset)


@converts("LSTM", also=_Attributes.__annotations__)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Unpack[_Attributes],
) -> list[Tensor]:
    return _lstm(_Inputs(x, w, r, b, lengths, [h0, c0]), p, bool(input_forget), attributes, _in_floats, _in_floats)


@converts_extension("com.microsoft.DynamicQuantizeLSTM", like="LSTM")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    p: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    **attributes: Unpack[_LstmAttributes],
) -> list[Tensor]:
    """The weights have their last two axes swapped. The input is quantised as a whole, and the state at each step."""
    count = ranked(w, "W", 3)[0]
    ranked(r, "R", 3)
    inputs = _Inputs(x, views.transpose(w, (0, 2, 1)), views.transpose(r, (0, 2, 1)), b, lengths, [h0, c0])
    project, recur = _in_integers(w_scale, w_zero, "W", count), _in_integers(r_scale, r_zero, "R", count)
    return _lstm(inputs, p, bool(attributes.get("input_forget")), attributes, project, recur)


def _lstm(
    inputs: _Inputs, p: Tensor | None, coupled: bool, attributes: _Attributes, project: _Linear, recur: _Linear
) -> list[Tensor]:
    def make_cell(own: _Parameters) -> Cell:
        gate, candidate, output = own.activations
        peepholes = {}
        if p is not None:
            hidden = own.recurrent.shape[0]
            vectors = views.pick(shaped(p, "P", inputs.w.shape[0], 3 * hidden), 0, own.number)
            peepholes = dict(zip(_LSTM_GATES, views.split(vectors, 0, [hidden] * 3)))
        return LstmCell(
            recur(own.number, own.recurrent, None),
            _LSTM_GATES,
            gate_activation=clipped(gate, attributes.get("clip")),
            candidate_activation=clipped(candidate, attributes.get("clip")),
            output_activation=output,  # As in ONNX Runtime, the memory is not clipped.
            peepholes=peepholes,
            coupled=coupled,
        )

    return _layer(inputs, attributes, 4, ["Sigmoid", "Tanh", "Tanh"], make_cell, project=project)
