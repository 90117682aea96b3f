"""Converters for recurrent layers and cells. PyTorch lays out the gates in the order that our cells have by default."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.registry import converts
from dynvm.ops import activations, views
from dynvm.ops import elementwise as ew
from dynvm.ops.activations import Activation
from dynvm.ops.builder import Tensor
from dynvm.ops.operands import as_rows, shaped
from dynvm.ops.recurrent import Direction, GruCell, LstmCell, Product, RnnCell, linear, recurrent_layer

State: TypeAlias = Tensor | Sequence[Tensor]


class _Weights(NamedTuple):
    """Those of one direction of one layer."""

    input: Tensor
    recurrent: Tensor
    input_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None
    projection: Tensor | None = None

    @property
    def both_biases(self) -> Tensor | None:
        """Adding them ahead of the loop leaves none to add inside it."""
        if self.input_bias and self.recurrent_bias:
            return ew.add(self.input_bias, self.recurrent_bias)
        return self.input_bias or self.recurrent_bias


def _product(weight: Tensor, bias: Tensor | None = None) -> Product:
    return linear(views.transpose(weight, (1, 0)), bias)


def _rnn(activation: Activation, weights: _Weights) -> Direction:
    return Direction(_product(weights.input, weights.both_biases), RnnCell(_product(weights.recurrent), activation))


def _gru(weights: _Weights) -> Direction:
    cell = GruCell(_product(weights.recurrent, weights.recurrent_bias))
    return Direction(_product(weights.input, weights.input_bias), cell)


def _lstm(weights: _Weights) -> Direction:
    projection = _product(weights.projection) if weights.projection else None
    cell = LstmCell(_product(weights.recurrent), projection=projection)
    return Direction(_product(weights.input, weights.both_biases), cell)


def _grouped(params: Sequence[Tensor], count: int, has_biases: bool) -> list[_Weights]:
    """The flat list holds `count` sets, each of two matrices, perhaps two biases, and perhaps a projection."""
    each = len(params) // count
    sets = [params[start : start + each] for start in range(0, len(params), each)]
    if has_biases:
        return [_Weights(*own) for own in sets]
    return [_Weights(own[0], own[1], projection=own[2] if each == 3 else None) for own in sets]


def _items(state: State) -> Sequence[Tensor]:
    return [state] if isinstance(state, Tensor) else state


def _kind(name: str, make_direction: Callable[[_Weights], Direction]) -> None:
    @converts(f"{name}.input")
    def layers(
        x: Tensor,
        hx: State,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Tensor]:
        """The last layer's outputs at all steps, and then each item of the last state."""
        if train and dropout and num_layers > 1:
            raise UnsupportedError("dropout is in training mode\n  hint: call eval() on the module before exporting it")
        ways = 2 if bidirectional else 1
        weights = _grouped(params, num_layers * ways, has_biases)
        x = views.move_axis(x, 1, 0) if batch_first else x
        batch = x.shape[1]
        initial = [shaped(item, "an initial state", len(weights), batch, None) for item in _items(hx)]
        last_states = []
        for first in range(0, len(weights), ways):
            directions = [attrs.evolve(make_direction(weights[first + way]), reverse=way == 1) for way in range(ways)]
            outputs, last = recurrent_layer(x, directions, [views.narrow(item, 0, first, ways) for item in initial])
            x = as_rows(views.move_axis(outputs, 1, 2), 2) if bidirectional else views.squeeze(outputs, [1])
            last_states.append(last)
        return [views.move_axis(x, 0, 1) if batch_first else x, *(views.concat(each, 0) for each in zip(*last_states))]

    @converts(f"{name}_cell")
    def cell(x: Tensor, hx: State, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None) -> State:
        direction = make_direction(_Weights(w_ih, w_hh, b_ih, b_hh))
        state = direction.cell.step(
            direction.project(x), [shaped(item, "a state", x.shape[0], None) for item in _items(hx)]
        )
        return state[0] if isinstance(hx, Tensor) else state


_kind("rnn_tanh", functools.partial(_rnn, ew.tanh))
_kind("rnn_relu", functools.partial(_rnn, activations.relu))
_kind("gru", _gru)
_kind("lstm", _lstm)
