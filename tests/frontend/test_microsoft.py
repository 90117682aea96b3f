"""The fused operators of ONNX Runtime's optimiser, beside ONNX Runtime."""

import numpy as np
import pytest

import dynvm
from tests.support import assert_same, launches, machine, noise, oracle, single_node


def fused(op, inputs, outputs=1, **attributes):
    return single_node(op, inputs, outputs, domain="" if op.startswith("Simplified") else "com.microsoft", **attributes)


def agree(op, feeds, outputs=1, fixed=(), **attributes):
    """`feeds` are lists of inputs, which one compiled model must serve. Those at the positions `fixed` are weights."""
    proto, feed = fused(op, feeds[0], outputs, fixed=fixed, **attributes)
    vm, peer = machine(proto), oracle(proto)
    for inputs in feeds:
        assert_same(vm.run(feed(inputs)), peer(feed(inputs)))


def ints(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape).astype(np.int32)


X, VECTOR = noise(2, 3, 8), noise(8)
CACHES = noise(9, 2), noise(9, 2, seed=1)


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attributes"),
    [
        ("BiasGelu", [X, VECTOR], 1, {}),
        ("FastGelu", [X, VECTOR], 1, {}),
        ("QuickGelu", [X], 1, {}),
        (
            "FusedMatMul",
            [noise(3, 2, 4), noise(5, 2, 3)],
            1,
            {"alpha": 0.5, "transA": 1, "transB": 1, "transBatchA": 1, "transBatchB": 1},
        ),
        ("SkipLayerNormalization", [X, noise(3, 8), VECTOR, -VECTOR, VECTOR * 2], 4, {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", [X, X * X, VECTOR, -VECTOR], 4, {}),
        ("SimplifiedLayerNormalization", [X, noise(3, 8)], 2, {"axis": 1}),
        ("RotaryEmbedding", [X, np.array([4]), *CACHES], 1, {}),
        (
            "RotaryEmbedding",
            [X, ints(9, 2, 3).astype(np.int64), *CACHES],
            1,
            {"interleaved": 1, "num_heads": 1, "rotary_embedding_dim": 4},
        ),
        ("EmbedLayerNormalization", [ints(5, 2, 3), None, noise(5, 8), noise(4, 8), None, VECTOR, -VECTOR], 2, {}),
        (
            "EmbedLayerNormalization",
            [
                ints(5, 2, 3),
                ints(2, 2, 3),
                noise(5, 8),
                noise(4, 8),
                noise(2, 8),
                VECTOR,
                -VECTOR,
                np.int32([[1, 1, 0], [1, 0, 0]]),
                ints(4, 1, 3),
            ],
            3,
            {},
        ),
    ],
)
def test_operator(op, inputs, outputs, attributes):
    agree(op, [inputs], outputs, range(2, 7) if op.startswith("Embed") else (), **attributes)


@pytest.mark.parametrize(("bits", "zeros"), [(8, None), (4, "packed"), (4, "float"), (2, "packed")])
def test_packed_weights(bits, zeros):
    points = {"packed": ints(256, 5, -(-3 * bits // 8)).astype(np.uint8), "float": noise(5, 3)}.get(zeros)
    inputs = [noise(2, 3, 40), ints(256, 5, 3, 2 * bits).astype(np.uint8), noise(5, 3), points, None, noise(5)]
    agree("MatMulNBits", [inputs], fixed=range(1, 6), K=40, N=5, bits=bits, block_size=16)


MASKS = {
    "ends, then starts": lambda rows, keys: [
        np.int32([keys, 1]),
        np.int32([keys, 0]),
        np.int32([keys, keys - 1, 1, 0]),
    ],
    "keys": lambda rows, keys: [ints(2, 2, keys) | (np.arange(keys) == 0)],
    "pairs": lambda rows, keys: [ints(2, 2, rows, keys) | (np.arange(keys) == 0)],
}


@pytest.mark.parametrize(("masks", "unidirectional"), list(zip(MASKS, (0, 1, 1))))
def test_attention_with_a_past(masks, unidirectional):
    feeds = [
        [noise(2, rows, 6), noise(6, 24) / 2, noise(24), mask, noise(2, 2, 2, past, 4)]
        for rows, past in ((5, 0), (1, 3), (3, 2))
        for mask in MASKS[masks](rows, rows + past)
    ]
    agree("Attention", feeds, 2, num_heads=2, unidirectional=unidirectional, mask_filter_value=-20.0)


def test_attention_with_wider_values_is_one_kernel():
    inputs = [X, noise(8, 20), noise(20), np.int32([3, 2]), None, noise(1, 2, 3, 3)]
    settings = {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 12], "scale": 0.3}
    agree("Attention", [inputs], **settings)
    assert any("attention" in title for title in launches(dynvm.compile(fused("Attention", inputs, **settings)[0])))


def test_cross_attention_with_a_causal_or_placeholder_mask():
    agree("MultiHeadAttention", [[X, noise(2, 5, 8), noise(2, 5, 8, seed=1)]], num_heads=2, unidirectional=1)
    agree("Attention", [[X, noise(8, 24), noise(24), np.int32([[0], [1]])]], num_heads=2, mask_filter_value=-1e38)


def test_multi_head_attention():
    feeds = [
        [
            *(noise(2, rows, 8, seed=seed) for seed in range(3)),
            noise(24),
            *MASKS["keys"](rows, rows + past),
            noise(2, 1, rows, rows + past),
            *(noise(2, 2, past, 4, seed=seed) for seed in range(2)),
        ]
        for rows, past in ((5, 0), (1, 3), (3, 2))
    ]
    agree("MultiHeadAttention", feeds, 3, num_heads=2, unidirectional=1)
    agree(
        "MultiHeadAttention",
        [[X, noise(2, 2, 5, 4), noise(2, 2, 5, 4, seed=1), noise(24), np.int32([5, 2])]],
        num_heads=2,
    )


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("SparseAttention", [X], {}, "operator com.microsoft.SparseAttention"),
        ("Gelu", [X], {"alpha": 1.0}, "attribute alpha of com.microsoft.Gelu"),
        ("QuickGelu", [X], {"alpha": 1}, "alpha has the wrong type"),
        ("BiasGelu", [X], {}, "an input is missing"),
        ("Attention", [X, noise(8, 24)], {}, "num_heads is missing"),
        ("MultiHeadAttention", [X], {"num_heads": 2}, "the packed query, key and value has shape"),
        ("MultiHeadAttention", [X, X, X, *[None] * 6, X], {"num_heads": 2}, "the input cache_indirection"),
        ("FusedGemm", [noise(2, 2)] * 2, {"activation": "Mish"}, "activation = 'Mish' is not supported"),
        ("FusedConv", [X, X], {"activation": "Clip"}, "the activation Clip takes 2 parameters, but has 0"),
    ],
)
def test_refusals(op, inputs, attributes, message):
    with pytest.raises(dynvm.DynvmError, match=message) as error:
        dynvm.compile(fused(op, inputs, **attributes)[0])
    assert 'node "it"' in str(error.value)
