"""Corners in which files rely on what ONNX Runtime does, and inputs that must be honoured or refused."""

import functools
from fractions import Fraction

import numpy as np
import pytest

import dynvm
from tests.support import assert_same, machine, model, noise, oracle, single_node


def agree(op, feeds, outputs=1, **settings):
    """`feeds` are lists of inputs, which one compiled model must serve."""
    proto, feed = single_node(op, feeds[0], outputs, **settings)
    vm, peer = machine(proto), oracle(proto)
    for inputs in feeds:
        assert_same(vm.run(feed(inputs)), peer(feed(inputs)))


def ints(*values):
    return np.int64(values)


@pytest.mark.parametrize(
    ("op", "outputs", "settings"),
    [
        ("AveragePool", 1, {}),
        ("AveragePool", 1, {"count_include_pad": 1, "opset": 11}),
        ("AveragePool", 1, {"count_include_pad": 1, "opset": 19, "pads": [1, 0, 0, 1]}),
        ("MaxPool", 2, {"dilations": [1, 2], "strides": [3, 4]}),
        ("MaxPool", 1, {"ceil_mode": 1}),
        ("LpPool", 1, {"strides": [4, 2], "kernel_shape": [5, 2]}),
    ],
)
def test_a_pooling_window_may_be_larger_than_its_input(op, outputs, settings):
    feeds = [[noise(2, 3, height, width)] for height in (1, 2, 3, 7) for width in (1, 2, 3, 21)]
    agree(op, feeds, outputs, **{"kernel_shape": [3, 3], "strides": [3, 2], **settings})


def test_concat_skips_an_empty_input_whatever_its_other_sizes():
    full, other = noise(2, 2, 3), noise(2, 1, 3)
    empty, nothing = noise(1, 0, 5), noise(0, 0, 0)
    orders = [full, other, full], [empty, full, other], [full, nothing, other], [nothing, other, empty]
    agree("Concat", [*orders, [empty, nothing, nothing]], axis=1)
    agree("Concat", [[nothing, full]], axis=1, fixed=[0])


def test_a_cache_takes_its_other_sizes_from_what_is_appended():
    proto = model("""g (float[?, ?, ?] past, float[?, ?, 4] x) => (float[?, ?, ?] y) {
        new = Neg(x) y = Concat<axis = 1>(past, new) }""")
    vm, peer, x = machine(proto), oracle(proto), noise(2, 3, 4)
    for past in noise(2, 5, 4), noise(1, 0, 4), noise(0, 0, 0):
        assert_same(vm.run({"past": past, "x": x}), peer({"past": past, "x": x}))
    with pytest.raises(dynvm.ShapeError, match="disagree on axis 0: 2 versus 1"):
        vm(noise(1, 2, 4), x)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_the_mean_of_64_bit_integers_is_exact(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (40, 37), dtype)
    x[0], x[1], x[2], x[3] = limits.max, limits.min, noise(37, dtype=dtype), x[3] >> 30
    vm = machine(single_node("ReduceMean", [x, ints(1)], fixed=[1], keepdims=0)[0])
    assert vm(x).tolist() == [int(Fraction(sum(row), len(row))) for row in x.tolist()]
    assert vm(x[:2, :0]).tolist() == [0, 0]


ATTENDED = noise(1, 1, 3, 4)
LOWEST = np.finfo(np.float32).min
CORNERS = {  # an operator, lists of inputs, and settings
    "backward slice": (
        "Slice",
        [[noise(5), ints(3), ints(end), ints(0), ints(step)] for end in (2**63 - 1, 2**31 - 1, 9) for step in (-2, 1)],
        {},
    ),
    "fixed backward slice": (
        "Slice",
        [[noise(5), ints(3), ints(2**63 - 1), ints(0), ints(-1)]],
        {"fixed": [1, 2, 3, 4]},
    ),
    "mean of nothing": ("ReduceMean", [[noise(0, 3)], [noise(2, 3)]], {"axes": [0], "opset": 13}),
    "axis reduced twice": ("ReduceSum", [[noise(2, 3), ints(1, -1)]], {"fixed": [1], "keepdims": 0}),
    "axis squeezed twice": ("Squeeze", [[noise(1, 3), ints(0, 0, -2)]], {"fixed": [1]}),
    "long condition": ("Compress", [[noise(n, 2), np.array([True, False, True])] for n in (0, 2, 5)], {"axis": 0}),
    "scalar": ("NonZero", [[np.array(value, np.float32)] for value in (0, 2)], {}),
    "unbind": ("SplitToSequence", [[noise(2, 3), np.array(1)]], {"fixed": [1], "keepdims": 0}),
    "negative class": ("OneHot", [[ints(-1, 1, -4), np.array(3), np.float32([0, 1])]], {"opset": 9}),
    "no limit": ("Clip", [[np.float32([np.inf, -np.inf, np.nan, 1]), np.array(0, np.float32)]], {}),
    "no limits": ("Clip", [[np.float16([np.inf, -np.inf, 1])]], {}),
    "same shape": (
        "Resize",
        [[noise(1, 1, 3, n), None, np.float32([1, 1, 1, 1.2])] for n in (4, 9)],
        {"fixed": [2], "mode": "linear"},
    ),
    "truncation": (
        "Resize",
        [[noise(1, 2, 5, 7, dtype=np.int32), None, np.float32([1, 1, 2, 4])]],
        {"fixed": [2], "mode": "linear"},
    ),
    "narrow scale": (
        "QuantizeLinear",
        [[np.float16([3001, 2047]), np.array(0.3, np.float16), np.array(0, np.int16)]],
        {"opset": 21},
    ),
    "lowest mask": (
        "Attention",
        [[ATTENDED, ATTENDED, ATTENDED, np.float32([[LOWEST] * 3, [0, LOWEST, 0], [LOWEST, -np.inf, LOWEST]])]],
        {"opset": 23},
    ),
}


@pytest.mark.parametrize("corner", CORNERS)
def test_a_corner_has_onnx_runtimes_result(corner):
    op, feeds, settings = CORNERS[corner]
    agree(op, feeds, **settings)


def test_resizing_keeps_a_flat_area_of_integers():
    x = np.arange(256, dtype=np.uint8).reshape(1, -1, 1, 1).repeat(3, 2).repeat(3, 3)
    vm = machine(single_node("Resize", [x, None, np.float32([1, 1, 2.4, 3.7])], fixed=[2], mode="linear")[0])
    assert (vm(x) == x[..., :1, :1]).all()


@pytest.mark.parametrize("op", ["MultiHeadAttention", "Attention"])
def test_a_mask_of_one_row_applies_to_every_sequence(op):
    x, mask = noise(3, 5, 8), np.int32([[1, 1, 1, 0, 0]])
    others = [x, x, x, None] if op == "MultiHeadAttention" else [x, noise(8, 24), noise(24)]
    proto, feed = single_node(op, [*others, mask], domain="com.microsoft", num_heads=2)
    assert_same(machine(proto).run(feed([*others, mask])), oracle(proto)(feed([*others, mask.repeat(3, 0)])))


BYTES = functools.partial(noise, dtype=np.uint8)
ONE, ZERO = np.array(1, np.float32), np.array(0, np.uint8)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("MatMulInteger", [BYTES(3, 3), BYTES(3, 2), None, BYTES(3, 2)], {}, "b_zero_point, by column"),
        ("MatMulInteger", [BYTES(1, 3), BYTES(3, 2), BYTES(4)], {}, "a_zero_point, by row"),
        ("QLinearMatMul", [BYTES(2, 2), noise(2, 2), ZERO, BYTES(2, 2), ONE, ZERO, ONE, ZERO], {}, "a_scale, by row"),
        ("ConvInteger", [BYTES(1, 1, 4), BYTES(1, 1, 2), None, BYTES(3)], {}, "the zero point of the weights"),
        ("Conv", [noise(1, 1, 4), noise(1, 1, 3)], {"auto_pad": "VALID", "pads": [1, 1]}, "give only one"),
        ("ConvTranspose", [noise(1, 1, 4), noise(1, 1, 3)], {"auto_pad": "VALID", "pads": [1, 1]}, "give only one"),
        ("GRU", [noise(1, 1, 1), noise(1, 3, 1), noise(1, 3, 1)], {"activations": ["Tanh"] * 4}, "2 activations"),
    ],
)
def test_what_cannot_be_honoured_is_refused(op, inputs, attributes, message):
    with pytest.raises(dynvm.DynvmError, match=message):
        dynvm.compile(single_node(op, inputs, fixed=range(len(inputs)), **attributes)[0])
