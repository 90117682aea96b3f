"""What ONNX's own tests lack for the composed operators: other sizes, none at all, and refusals."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import dynvm
from tests.support import assert_same, launches, machine, noise, single_node

NEWEST = 29


def picks(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape)


def grouped_attention(n):
    cache = [noise(2, 2, n, 4, seed=seed) for seed in range(2)]
    return [
        noise(2, 2 * n + 2, n + 1, 4),
        noise(2, 2, 3, 4),
        noise(2, 2, 3, 4, seed=1),
        noise(n + 1, n + 2, dtype=bool),
        *cache,
    ]


CASES = {  # inputs for a size, the number of outputs, and attributes
    "Attention": (grouped_attention, 4, {"is_causal": 1, "softcap": 2.0, "qk_matmul_output_mode": 3}),
    "CausalConvWithState": (lambda n: [noise(2, 3, n), noise(3, 1, n + 1), noise(3)], 2, {"dilation": 2}),
    "CenterCropPad": (lambda n: [noise(n, 4, 3), np.array([2, n])], 1, {"axes": [0, -2]}),
    "GroupedMatMul": (lambda n: [noise(n, 3), noise(4, 3, 2), picks(4, n, 2), noise(4, 2)], 1, {}),
    "LinearAttention": (
        lambda n: [noise(2, n, 4), noise(2, n, 2), noise(2, n, 3), None, -abs(noise(2, n, 1)), noise(2, n, 1)],
        3,
        {"q_num_heads": 2, "kv_num_heads": 1},
    ),
    "LogCumSumExp": (lambda n: [noise(2, n) * 100], 1, {"axis": -1}),
    "NegativeLogLikelihoodLoss": (
        lambda n: [noise(n + 1, 3), picks(4, n + 1)],
        1,
        {"ignore_index": 3, "reduction": "sum"},
    ),
    "RotaryEmbedding": (lambda n: [noise(2, 3, n, 4), noise(7, 2), noise(7, 2, seed=1), picks(7, 2, n)], 1, {}),
    "TensorScatter": (lambda n: [noise(2, 3, 6, 2), noise(2, 3, n, 2), np.array([4, 9])], 1, {"mode": "circular"}),
}


@pytest.mark.parametrize("op", CASES)
def test_one_compilation_serves_every_size(op):
    inputs, outputs, attributes = CASES[op]
    proto, feed = single_node(op, inputs(1), outputs, NEWEST, **attributes)
    vm, reference = machine(proto), ReferenceEvaluator(proto)
    for n in 0, 1, 5:
        assert_same(vm.run(feed(inputs(n))), reference.run(None, feed(inputs(n))))


def test_attention_with_shared_keys_is_one_kernel():
    inputs = [noise(2, 5, 16), noise(2, 7, 8), noise(2, 7, 8, seed=1), noise(5, 7)]
    proto, feed = single_node("Attention", inputs, 1, 23, q_num_heads=4, kv_num_heads=2, softcap=3.0, is_causal=1)
    assert any("attention" in title for title in launches(dynvm.compile(proto)))
    vm = machine(proto)
    assert_same(vm.run(feed(inputs)), ReferenceEvaluator(proto).run(None, feed(inputs)))
    assert_same(vm(inputs[0], noise(2, 0, 8), noise(2, 0, 8), noise(5, 0)), np.zeros((2, 5, 16), np.float32))
    assert vm(noise(0, 5, 16), noise(0, 7, 8), noise(0, 7, 8), inputs[3]).shape == (0, 5, 16)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("SwiGLU", [noise(3), noise(1)], {}, r"B has shape \[1\], but must have \[3\]"),
        ("TensorScatter", [noise(1, 4, 2), noise(1, 2, 2), np.array([3])], {}, "must lie between 0 and 2"),
        ("GroupedMatMul", [noise(1, 2), noise(2, 2, 2), np.array([[-1]])], {}, "group_indices runs from -1"),
        ("GeGLU", [noise(3), noise(3)], {"approximate": "fast"}, "approximate = 'fast' is not supported"),
        ("Attention", [noise(1, 2, 4)] * 3, {}, "the number of heads of Q is 0"),
        ("LinearAttention", [noise(1, 2, 4)] * 3, {"q_num_heads": 1, "kv_num_heads": 1}, "gated_delta needs decay"),
    ],
)
def test_refusals(op, inputs, attributes, message):
    proto, feed = single_node(op, inputs, 1, NEWEST, **attributes)
    with pytest.raises(dynvm.DynvmError, match=message) as error:
        machine(proto).run(feed(inputs))
    assert 'node "it"' in str(error.value)


def test_an_attribute_of_a_later_opset_is_refused():
    with pytest.raises(dynvm.DynvmError, match="attribute left_window_size of Attention"):
        dynvm.compile(single_node("Attention", [noise(1, 1, 2, 4)] * 3, 1, 24, left_window_size=1)[0])
