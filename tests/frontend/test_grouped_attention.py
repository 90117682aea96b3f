"""`GroupQueryAttention` beside ONNX Runtime. Each form compiles once, and then takes steps of every kind."""

import functools
import os

import numpy as np
import onnx
import pytest
from onnx import helper

import dynvm
from tests.support import assert_same, machine, noise, oracle

pytestmark = pytest.mark.portable
long = pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="`make conformance` runs it")

HEADS, KEY_HEADS, DEPTH, POSITIONS = 4, 2, 32, 800
INPUTS = "q k v past_k past_v seqlens total cos sin places bias sinks - - q_norm k_norm counts".split()
SHAPES = {
    "q": ["b", "s", HEADS * DEPTH],
    "packed": ["b", "s", (HEADS + 2 * KEY_HEADS) * DEPTH],
    "k": ["b", "n", KEY_HEADS * DEPTH],
    "v": ["b", "n", KEY_HEADS * DEPTH],
    "past_k": ["b", KEY_HEADS, "p", DEPTH],
    "past_v": ["b", KEY_HEADS, "p", DEPTH],
    "seqlens": ["b"],
    "total": [],
    "cos": [POSITIONS, 8],  # This turns half of each head.
    "sin": [POSITIONS, 8],
    "places": ["b", "s"],
    "bias": ["b", 1, "s", "t"],
    "sinks": [HEADS],
    "q_norm": [DEPTH],
    "k_norm": [DEPTH],
    "counts": ["b"],
}
INTEGERS = {"seqlens": np.int32, "total": np.int32, "places": np.int64, "counts": np.int32}
# The new tokens, the entries of the past, each sequence's length, and the total length.
PROMPTS = [(5, 0, [5], 5), (37, 0, [37, 20], 37), (1, 0, [1], 1)]
STEPS = [
    *PROMPTS,
    (1, 6, [7, 7], 7),
    (1, 6, [3, 7, 1], 7),  # after prompts that were padded
    (3, 9, [12], 12),
    (21, 40, [61], 61),
    (1, 700, [701, 300], 701),
    (6, 16, [6, 4], 6),  # The past is a buffer with room to spare.
    (1, 16, [8, 5], 8),
]


class Form:
    def __init__(self, inputs, dtype=np.float32, **attributes):
        self.names = [*inputs.split(), "seqlens", "total"]
        self.dtypes = {name: np.dtype(INTEGERS.get(name, dtype)) for name in self.names}
        wired = ["packed" if name == "q" and "packed" in self.names else name for name in INPUTS]
        wired = [name if name in self.names else "" for name in wired]
        while not wired[-1]:
            wired.pop()
        outputs = ["y", "present_k", "present_v"]
        attributes |= {"num_heads": HEADS, "kv_num_heads": KEY_HEADS}
        node = helper.make_node("GroupQueryAttention", wired, outputs, domain="com.microsoft", **attributes)
        codes = {name: helper.np_dtype_to_tensor_dtype(each) for name, each in self.dtypes.items()}
        declared = [helper.make_tensor_value_info(name, codes[name], SHAPES[name]) for name in self.names]
        graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=name) for name in outputs])
        imports = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        self.proto = helper.make_model(graph, opset_imports=imports, ir_version=10)

    @functools.cached_property
    def vm(self):
        return machine(self.proto)

    def feed(self, count, past, lengths, total, **given):
        extents = {"b": len(lengths), "s": count, "n": count, "p": past, "t": total} | given
        places = np.random.default_rng(0).integers(0, 50, (len(lengths), count))
        given |= {"seqlens": np.array(lengths) - 1, "total": total, "places": places}
        feed = {}
        for seed, name in enumerate(self.names):
            shape = [extents.get(size, size) for size in SHAPES[name]]
            feed[name] = np.array(given[name] if name in given else noise(*shape, seed=seed), self.dtypes[name])
        return feed

    def agrees(self, steps, tolerance=1e-5, **given):
        """What a query that only pads its sequence gives is not defined."""
        expected_for = oracle(self.proto)
        for step in steps:
            feed = self.feed(*step, **given)
            actual, expected = self.vm.run(feed), expected_for(feed)
            assert np.isfinite(actual[0]).all()
            is_real = np.arange(step[0]) < np.array(given.get("counts", step[2]))[:, None]
            assert_same(actual[0][is_real], expected[0][is_real], tolerance)
            if "counts" not in given:
                assert_same(actual[1:], expected[1:], tolerance)


PACKED = Form("packed past_k past_v cos sin", do_rotary=1, smooth_softmax=-1)


def test_packed_input_with_rotary():
    PACKED.agrees(STEPS)


def test_every_option_of_the_scores():
    options = {"local_window_size": 4, "softcap": 2.0, "scale": 0.3, "do_rotary": 1, "rotary_interleaved": 1}
    Form("q k v past_k past_v cos sin places bias sinks", **options).agrees(STEPS)


@long
def test_each_head_is_normalised_before_it_is_rotated():
    """ONNX Runtime's CPU lacks these inputs, so it is given heads that NumPy has normalised."""
    form = Form("q k v past_k past_v cos sin q_norm k_norm", do_rotary=1, k_norm_epsilon=0.5)
    feed = form.feed(3, 9, [12], 12)
    actual = form.vm.run(feed)
    for name, epsilon in ("q", 1e-6), ("k", 0.5):
        heads = feed[name].reshape(1, 3, -1, DEPTH)
        heads = heads / np.sqrt(np.mean(heads**2, 3, keepdims=True) + epsilon) * feed.pop(f"{name}_norm")
        feed[name] = heads.reshape(1, 3, -1)
    assert_same(actual, oracle(Form("q k v past_k past_v cos sin", do_rotary=1).proto)(feed), 1e-5)


@long
def test_float16():
    Form("packed past_k past_v cos sin", np.float16, do_rotary=1).agrees(STEPS, tolerance=4e-3)


@long
def test_no_past_and_smooth_softmax():
    Form("q k v", smooth_softmax=1).agrees(PROMPTS)


@long
def test_attention_that_is_not_causal():
    Form("q k v past_k past_v", causal=0).agrees(STEPS)


@long
def test_padded_chunks_and_a_cache_of_another_layer():
    Form("q k v past_k past_v cos sin counts", do_rotary=1).agrees([(4, 16, [9, 3], 16)], counts=[2, 3])
    Form("q k v past_k past_v cos sin", do_rotary=1).agrees([(1, 7, [7, 7], 7), (5, 5, [5], 5)], n=0)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ((1, 6, [8], 7), "lengths run from 8 to 8, but must be from 1 to 7"),
        ((1, 6, [0, 7], 7), "lengths run from 0 to 7"),
        ((3, 6, [2], 9), "shorter than its new tokens, by 1"),
        ((1, 3, [7], 7), "past_key holds 3 tokens, but a sequence has 6"),
        ((1, POSITIONS, [POSITIONS + 1], POSITIONS + 1), "index 800 is out of range"),
    ],
)
def test_lengths_are_checked(step, message):
    with pytest.raises(dynvm.DynvmError, match=message):
        PACKED.vm.run(PACKED.feed(*step))
