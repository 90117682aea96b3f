"""Converters for recurrent layers. The inputs of all steps are projected by one matrix product, ahead of the loop."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.registry import CONVERTERS, converts, one_of
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, only_element, require, scalar
from dynvm.ops.creation import full
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import ranked, shaped
from dynvm.ops.reductions import reduce

Activation = Callable[[Tensor], Tensor]
_OWN: dict[str, Callable[..., Tensor]] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: ew.add(ew.multiply(x, alpha), beta),
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: ew.multiply(ew.tanh(ew.multiply(x, beta)), alpha),
}
_PARAMETERS = {  # how many of alpha and beta each activation takes
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), 0),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), 1),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), 2),
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    spelled = {name.lower(): name for name in _PARAMETERS}
    pending = {"alpha": list(alphas), "beta": list(betas)}

    def activation(given: str) -> Activation:
        name = one_of(spelled.get(given.lower(), given), "an activation", *_PARAMETERS)
        settings = {key: pending[key].pop(0) for key in ("alpha", "beta")[: _PARAMETERS[name]] if pending[key]}
        return lambda x: (_OWN.get(name) or CONVERTERS[name].function)(x, **settings)

    return list(map(activation, names))


@attrs.frozen
class _Direction:
    """One direction's weights, each transposed, and the rest of what a cell needs."""

    number: int
    recurrent: Tensor
    recurrent_bias: Tensor | None  # unless it went into the projected inputs
    activations: list[Activation]
    clip: float | None

    def gates(self, x: Tensor, count: int) -> list[Tensor]:
        return views.split(x, x.ndim - 1, [self.recurrent.shape[0]] * count)

    def activate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](x if self.clip is None else ew.clip(x, -self.clip, self.clip))


@attrs.frozen
class _Layer:
    """The attributes that all recurrent operators have."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def run(
        self,
        inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
        initial: Sequence[Tensor | None],
        gates: int,
        defaults: list[str],
        cell: Callable[..., list[Tensor]],
        merge_biases: bool = True,
    ) -> list[Tensor]:
        """The outputs at all steps, then each last state. `cell(direction, projected, *state)` gives the next state."""
        x, w, r, bias, lengths = inputs
        one_of(self.direction, "direction", "forward", "reverse", "bidirectional")
        backward = [False, True] if self.direction == "bidirectional" else [self.direction == "reverse"]
        if x.ndim != 3 or r.ndim != 3:
            raise ShapeError(f"the input {list(x.shape)} and the recurrent weights {list(r.shape)} need rank 3")
        major = one_of(self.layout, "layout", 0, 1)  # the axis that batches come before
        x = views.move_axis(x, major, 0)
        (steps, batch, features), hidden, count = x.shape, self.hidden_size or r.shape[2], len(backward)
        w = shaped(w, "W", count, gates * hidden, features)
        r = shaped(r, "R", count, gates * hidden, hidden)
        bias = bias and shaped(bias, "B", count, 2 * gates * hidden)
        functions = _activations(self.activations or defaults * count, self.activation_alpha, self.activation_beta)
        usual_pair = gates == 1 and len(functions) == 2  # the default of RNN, however many directions it has
        if len(functions) != len(defaults) * count and not usual_pair:
            raise ModelError(f"the layer needs {len(defaults) * count} activations, not {len(functions)}")

        def starting(given: Tensor | None) -> Tensor:
            if given is None:
                return full((count, batch, hidden), 0, x.dtype)
            ranked(given, "an initial state", 3)
            return shaped(views.move_axis(given, major, 0), "an initial state", count, batch, hidden)

        states = list(map(starting, initial))
        lengths = lengths and _checked_lengths(shaped(lengths, "sequence_lens", batch), steps)
        results = []
        for number, reverse in enumerate(backward):
            projected, later = matmul(x, views.transpose(views.pick(w, 0, number), (1, 0))), None
            if bias is not None:
                own, later = views.split(views.pick(bias, 0, number), 0, [gates * hidden] * 2)
                projected, later = (
                    (ew.add(projected, ew.add(own, later)), None) if merge_biases else (ew.add(projected, own), later)
                )
            recurrent = views.transpose(views.pick(r, 0, number), (1, 0))
            direction = _Direction(number, recurrent, later, functions[number * len(defaults) :], self.clip)
            first = [views.pick(state, 0, number) for state in states]
            results.append(_unroll(projected, first, lengths, reverse, lambda *args, d=direction: cell(d, *args)))
        outputs, *last = (views.concat([views.unsqueeze(y, [-3]) for y in each], -3) for each in zip(*results))
        return [views.move_axis(outputs, 2, 0) if major else outputs, *(views.move_axis(y, 0, major) for y in last)]


def _checked_lengths(lengths: Tensor, steps: Size) -> Tensor:
    lengths = ew.cast(lengths, int64)
    for combine, holds in ("min", lambda n: sizes.less_equal(0, n)), ("max", lambda n: sizes.less_equal(n, steps)):
        extreme = only_element(reduce(combine, lengths, [0]))
        require(holds(extreme), "sequence_lens holds ", extreme, ", but there are ", steps, " steps")
    return views.unsqueeze(lengths, [1])


def _unroll(projected: Tensor, first: list[Tensor], lengths: Tensor | None, reverse: bool, cell: Any) -> list[Tensor]:
    steps = projected.shape[0]

    def step(counter: Size, state: list[Tensor]) -> Step:
        time = steps - 1 - counter if reverse else counter
        following = cell(views.pick(projected, 0, time), *state)
        output = following[0]
        if lengths is not None:
            running = ew.less(scalar(time), lengths)
            output, following = (
                ew.where(running, output, 0),
                [ew.where(running, *pair) for pair in zip(following, state)],
            )
        return Step(following, [views.unsqueeze(output, [0])])

    last, (outputs,), _ = loop(steps, first, step)
    if lengths is not None:  # as in ONNX Runtime, a sequence of no steps ends with zeros
        last = [ew.where(ew.less(0, lengths), state, 0) for state in last]
    return [views.flip(outputs, [0]) if reverse else outputs, *last]


def _recurrent(op_type: str) -> Callable[[Callable[..., list[Tensor]]], Any]:
    return converts(op_type, also=[field.name for field in attrs.fields(_Layer)])


@_recurrent("RNN")
def rnn(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h0: Any = None, **common: Any
) -> list[Tensor]:
    def cell(direction: _Direction, projected: Tensor, h: Tensor) -> list[Tensor]:
        return [direction.activate(0, ew.add(matmul(h, direction.recurrent), projected))]

    return _Layer(**common).run((x, w, r, b, lengths), [h0], 1, ["Tanh"], cell)


@_recurrent("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h0: Any = None,
    *,
    linear_before_reset: int = 0,
    **common: Any,
) -> list[Tensor]:
    def cell(direction: _Direction, projected: Tensor, h: Tensor) -> list[Tensor]:
        hidden, weights, bias = h.shape[1], direction.recurrent, direction.recurrent_bias
        back = matmul(h, weights if linear_before_reset else views.narrow(weights, 1, 0, 2 * hidden))
        given = direction.gates(projected, 3)
        fed = direction.gates(back if bias is None else ew.add(back, bias), 3 if linear_before_reset else 2)
        update, reset = (direction.activate(0, ew.add(*pair)) for pair in zip(given[:2], fed))
        if linear_before_reset:
            remembered = ew.multiply(reset, fed[2])
        else:
            remembered = matmul(ew.multiply(reset, h), views.narrow(weights, 1, 2 * hidden, hidden))
        fresh = direction.activate(1, ew.add(remembered, given[2]))
        return [ew.add(ew.multiply(ew.subtract(1, update), fresh), ew.multiply(update, h))]

    return _Layer(**common).run((x, w, r, b, lengths), [h0], 3, ["Sigmoid", "Tanh"], cell, not linear_before_reset)


@_recurrent("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Any = None,
    lengths: Any = None,
    h0: Any = None,
    c0: Any = None,
    peepholes: Any = None,
    *,
    input_forget: int = 0,
    **common: Any,
) -> list[Tensor]:
    def cell(direction: _Direction, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        gates = direction.gates(ew.add(matmul(h, direction.recurrent), projected), 4)

        def gate(which: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return direction.activate(0, gates[which])
            own = views.pick(shaped(peepholes, "P", w.shape[0], 3 * h.shape[1]), 0, direction.number)
            return direction.activate(0, ew.add(gates[which], ew.multiply(direction.gates(own, 3)[which], seen)))

        admit = gate(0, c)
        keep = ew.subtract(1, admit) if input_forget else gate(2, c)
        c = ew.add(ew.multiply(keep, c), ew.multiply(admit, direction.activate(1, gates[3])))
        return [ew.multiply(gate(1, c), direction.activations[2](c)), c]

    return _Layer(**common).run((x, w, r, b, lengths), [h0, c0], 4, ["Sigmoid", "Tanh", "Tanh"], cell)
