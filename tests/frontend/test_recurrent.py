import numpy as np
import pytest

import dynvm
from tests.support import assert_same, machine, model, noise, oracle

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, FEATURES = 5, 3


def layer(op, attributes="", given="", directions=1, layout=0):
    """`given` lists the optional inputs that the layer has: b, lengths, h, c and p."""
    types = {"lengths": "int32[?]", "h": "float[?, ?, ?]", "c": "float[?, ?, ?]"}
    inputs = "".join(f", {types[name]} {name}" for name in given.split() if name in types)
    optional = [
        name if name in given.split() else '""' for name in ("b", "lengths", "h", "c", "p")[: 5 if op == "LSTM" else 3]
    ]
    outputs = ["y", "last", "cell"][: 3 if op == "LSTM" else 2]
    graph = f"""g (float[?, ?, {FEATURES}] x{inputs}) => ({", ".join(f"float[] {name}" for name in outputs)}) {{
        {", ".join(outputs)} = {op}<hidden_size = {HIDDEN}, layout = {layout}{attributes}>
            (x, w, r, {", ".join(optional)})
    }}"""
    rows = GATES[op] * HIDDEN
    shapes = {"w": (rows, FEATURES), "r": (rows, HIDDEN), "b": (2 * rows,), "p": (3 * HIDDEN,)}
    return model(
        graph,
        **{name: noise(directions, *shape) / 2 for name, shape in shapes.items() if name in f"w r {given}".split()},
    )


@pytest.mark.parametrize(
    ("op", "attributes", "given", "directions"),
    [
        ("RNN", "", "", 1),
        ("RNN", ', direction = "bidirectional", activations = ["Relu", "Softsign"]', "b lengths h", 2),
        ("GRU", ', direction = "reverse"', "b h", 1),
        ("GRU", ', direction = "bidirectional", linear_before_reset = 1', "b lengths h", 2),
        ("GRU", ", linear_before_reset = 1, clip = 0.5", "", 1),
        ("LSTM", "", "b", 1),
        ("LSTM", ', direction = "bidirectional"', "b lengths h c p", 2),
        ("LSTM", ", input_forget = 1, clip = 0.7", "b h c", 1),
        (
            "LSTM",
            ', activations = ["HardSigmoid", "LeakyRelu", "ScaledTanh"], '
            "activation_alpha = [0.3, 0.1, 1.5], activation_beta = [0.4, 0.8]",
            "b",
            1,
        ),
    ],
)
def test_layers_match_onnx_runtime_at_every_length(op, attributes, given, directions):
    proto = layer(op, attributes, given, directions)
    vm, expected = machine(proto), oracle(proto)
    for steps, batch in (1, 1), (2, 3), (9, 18):
        state = {name: noise(directions, batch, HIDDEN, seed=ord(name)) for name in "hc"}
        every = {"lengths": (steps - np.arange(batch, dtype=np.int32)) % (steps + 1), **state}
        feed = {"x": noise(steps, batch, FEATURES), **{name: every[name] for name in given.split() if name in every}}
        assert_same(vm.run(feed), expected(feed))


def test_batches_may_come_first():
    settings = "GRU", ', direction = "bidirectional"', "b h", 2
    x, h = noise(4, 3, FEATURES), noise(2, 3, HIDDEN)
    y, last = oracle(layer(*settings))({"x": x, "h": h})
    actual = machine(layer(*settings, layout=1))(x.swapaxes(0, 1), h.swapaxes(0, 1))
    assert_same(actual, [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


def test_no_steps_leave_the_state_as_it_was():
    h = noise(1, 2, HIDDEN)
    assert_same(machine(layer("RNN", given="h"))(noise(0, 2, FEATURES), h), [noise(0, 1, 2, HIDDEN), h])


def test_bad_layers_are_explained():
    vm = machine(layer("RNN", given="lengths h"))
    with pytest.raises(dynvm.ShapeError, match="sequence_lens holds 5, but there are 4 steps"):
        vm(noise(4, 2, FEATURES), np.int32([1, 5]), noise(1, 2, HIDDEN))
    with pytest.raises(dynvm.ShapeError, match=r"an initial state has shape \[1, 3, 5\], but must have \[1, 2, 5\]"):
        vm(noise(4, 2, FEATURES), np.int32([1, 1]), noise(1, 3, HIDDEN))
    with pytest.raises(dynvm.UnsupportedError, match="an activation = 'Swish'"):
        dynvm.compile(layer("RNN", ', activations = ["Swish"]'))
