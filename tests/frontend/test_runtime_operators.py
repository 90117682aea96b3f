"""ONNX Runtime's own operators, several to a model: beside it, or beside NumPy where its CPU lacks them.

`test_microsoft.py` has the operators of BERT and GPT-2 at varying sizes.
"""

import math
import os
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support import assert_same, machine, noise, oracle

pytestmark = pytest.mark.portable
long = pytest.mark.skipif(not os.environ.get("DYNVM_TEST_LONG"), reason="`make conformance` runs it")

X, IMAGES, VECTOR = noise(2, 3, 8), noise(2, 4, 5, 6), noise(8)


class Call(NamedTuple):
    op: str
    inputs: tuple
    outputs: int
    attributes: dict


def call(op, *inputs, outputs=1, **attributes):
    return Call(op, inputs, outputs, attributes)


def together(calls):
    """One model of independent nodes, and its feed. The first axis of each node's first input is unknown."""
    nodes, declared, feed = [], [], {}
    for number, each in enumerate(calls):
        names = ["" if x is None else f"x{number}_{n}" for n, x in enumerate(each.inputs)]
        for position, (name, x) in enumerate(zip(names, each.inputs)):
            if name:
                feed[name] = x
                shape = [None if position == axis == 0 else size for axis, size in enumerate(x.shape)]
                declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
        results = [f"{each.op}{number}_{n}" for n in range(each.outputs)]
        nodes.append(helper.make_node(each.op, names, results, domain="com.microsoft", **each.attributes))
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output]
    for output in outputs:
        if output.name.startswith("MultiHeadAttention"):  # ONNX Runtime cannot infer the type of the scores.
            output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    imports = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "g", declared, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feed


def in_onnx_runtime(*calls):
    proto, feed = together(calls)
    return oracle(proto)(feed)


def give(calls, expected):
    proto, feed = together(calls)
    for output, actual, wanted in zip(proto.graph.output, machine(proto).run(feed), expected, strict=True):
        try:
            assert_same(actual, wanted)
        except AssertionError as error:
            error.add_note(f"in the output {output.name}")
            raise


def agree(*calls):
    give(calls, in_onnx_runtime(*calls))


def fused_conv(activation, *parameters, residual=None):
    named = {"activation": activation, "activation_params": parameters}
    attributes = {name: value for name, value in named.items() if value}
    return call("FusedConv", IMAGES, noise(2, 4, 1, 2), noise(2), residual, pads=[0, 1, 0, 0], **attributes)


def fused_gemm(activation, **parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    return call("FusedGemm", X[0], noise(4, 8), noise(4), transB=1, beta=0.5, activation=activation, **attributes)


def test_fused_convolution_and_product():
    agree(fused_conv("Clip", -1.0, 0.5, residual=noise(2, 2, 5, 6)), fused_gemm("Selu", alpha=1.5, gamma=0.5))


@long
def test_every_fused_activation():
    agree(
        *map(fused_conv, ["", "Relu", "Tanh", "Sigmoid"]),
        fused_conv("LeakyRelu", 0.25),
        fused_conv("HardSigmoid", 0.25, 0.4),
        *map(fused_gemm, ["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"]),
        *(fused_gemm(name, alpha=0.25) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        *(fused_gemm(name, alpha=0.25, beta=0.4) for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
    )


def test_operators_that_move_elements():
    agree(
        call("ExpandDims", X, np.array(-2, np.int32)),
        call("GatherND", X, np.int32([[1, 2], [0, 0]])),
        call("Pad", X, np.int64([[0, 1, 0, 0, 0, 2]]), np.float32([7])),
        call("Range", np.array(2), np.array(6)),
        call("Trilu", X, np.array(1), upper=0),
        call("UnfoldTensor", IMAGES, dim=2, size=2, step=2),
    )


@long
def test_operators_that_exporters_write():
    boxes = np.float32([[0, 0, 1, 1], [0.9, 0.125, -0.2, 1.3], [0.125, 0.1, 0.625, 0.5]])
    crops = IMAGES, boxes, np.int32([1, 0, 1])
    agree(
        call("TransposeMatMul", X, X, transA=1, alpha=0.5),
        call("Unique", np.float32([2, 1, 1, 3, 2]), outputs=3),
        call("Inverse", np.float32([[[0, 2, 1], [1, 0, 0], [3, 1, 4]], noise(3, 3)])),
        call("GridSample", IMAGES, noise(2, 3, 3, 2), padding_mode="border"),
        call("CropAndResize", *crops, np.int32([3, 4]), extrapolation_value=9.0),
        call("CropAndResize", *crops, np.int32([3, 1]), mode="nearest"),
        call("ConvTransposeWithDynamicPads", IMAGES, noise(4, 2, 3, 3), np.int64([1, 0, 2, 1]), strides=[2, 2]),
    )


@long
def test_gates_and_states():
    values = noise(2, 3, 12)
    keys = X / 4
    agree(
        call("GatedAdd", X, X * X, noise(2, 3, 1)),
        call("ScaledSiLU", X, alpha=0.5),
        call("ScaledSiLU", X, np.array(2, np.float32)),
        call("GatedRMSNorm", X, noise(4), -X),
        call("GatedRMSNorm", X, VECTOR, -X, activation="sigmoid", epsilon=0.5),
        call("BranchwiseRMSNorm", X, VECTOR, num_branches=2),
        call("BranchwiseRMSNorm", X, VECTOR),
        call("LinearAttentionGate", X, VECTOR, -VECTOR, X * X, outputs=2),
        call("CausalConvWithState", X, noise(3, 1, 3), noise(3), noise(2, 3, 2), activation="silu", outputs=2),
        call("LinearAttention", X, keys, values, q_num_heads=2, kv_num_heads=4, update_rule="linear", outputs=2),
        call(
            *(
                "LinearAttention",
                X,
                keys[..., :4].copy(),
                values,
                noise(2, 2, 2, 6),
                -(noise(2, 3, 2) ** 2),
                noise(2, 3, 2),
            ),
            q_num_heads=4,
            kv_num_heads=2,
            outputs=2,
        ),
    )


@long
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "swiglu"])
def test_mixture_of_experts(activation):
    attributes = {"k": 2, "activation_type": activation, "normalize_routing_weights": int(activation != "relu")}
    rows = 5
    if activation == "swiglu":
        attributes |= {"swiglu_fusion": 1, "swiglu_limit": 2.0, "activation_alpha": 1.7, "activation_beta": 1.0}
        rows *= 2
    agree(call("MoE", X, noise(6, 4), noise(4, rows, 8), noise(4, rows), noise(4, 8, 5), noise(4, 8), **attributes))


def test_packed_attention():
    q, k, v = (noise(2, 3, 2, 4, seed=seed) for seed in range(3))
    apart = [x.reshape(2, 3, 8) for x in (q, k, v)]
    packed = [
        call("MultiHeadAttention", np.stack([q, k, v], 3), num_heads=2),
        call("MultiHeadAttention", apart[0], np.stack([k, v], 3), num_heads=2),
    ]
    give(packed, in_onnx_runtime(call("MultiHeadAttention", *apart, num_heads=2)) * 2)


@long
def test_scores_masks_and_rotary_attributes():
    caches = noise(9, 2), noise(9, 2, seed=1)
    mask = np.int32([[1, 1, 0], [1, 1, 1]])
    agree(
        call(
            "MultiHeadAttention",
            X,
            -X,
            X * X,
            None,
            mask,
            noise(1, 2, 3, 3),
            num_heads=2,
            outputs=4,
            mask_filter_value=-9.0,
        ),
        call("Attention", X, noise(8, 24) / 3, noise(24), np.int32([2, 3, 0, 3, 6, 0, 2, 5]), num_heads=2),
        call("RotaryEmbedding", X, np.array([4]), *caches, scale=2.0, is_packed_batching=1),
    )


@long
def test_a_mask_of_every_position_and_a_past_in_a_buffer():
    """ONNX Runtime's CPU has neither, so it is given the part of each that counts."""
    projection = X, noise(8, 24) / 3, noise(24)
    mask = (noise(2, 1, 7, 7) > 0).astype(np.int32) | (np.arange(7) == 0)
    buffer = noise(2, 2, 2, 7, 4)
    filled = np.int32([2])
    past = buffer[:, :, :, :2].copy()
    settings = {"num_heads": 2, "unidirectional": 1}
    y, present, *of_heads = in_onnx_runtime(
        call("Attention", *projection, mask[:, 0, 2:5, :5].copy(), past, outputs=2, **settings),
        call("MultiHeadAttention", X, -X, X * X, None, None, None, *past, outputs=3, **settings),
    )
    calls = [
        call("Attention", *projection, mask, buffer, None, filled, past_present_share_buffer=1, outputs=2, **settings),
        call("MultiHeadAttention", X, -X, X * X, None, None, None, *buffer, filled, outputs=3, **settings),
    ]
    written = [np.concatenate([each, buffer[:, :, :, 5:]], 3) for each in (present, np.stack(of_heads[1:]))]
    give(calls, [y, written[0], of_heads[0], *written[1]])


@long
def test_attention_that_rotates():
    weights, past = noise(8, 36) / 3, noise(2, 2, 2, 2, 6)
    q, k, v = np.split(X @ weights, 3, -1)
    angles = np.arange(5)[:, None] * 10000.0 ** -np.array([0, 0.5])
    tables = np.array([2]), np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    q, k = in_onnx_runtime(*(call("RotaryEmbedding", x, *tables, num_heads=2, rotary_embedding_dim=4) for x in (q, k)))
    y, *present = in_onnx_runtime(call("MultiHeadAttention", q, k, v, None, None, None, *past, num_heads=2, outputs=3))
    rotating = call(
        "Attention", X, weights, None, None, past, num_heads=2, do_rotary=1, rotary_embedding_dim=4, outputs=2
    )
    give([rotating], [y, np.stack(present)])


def t5_bucket(ahead, buckets, farthest, bidirectional):
    if bidirectional:
        return t5_bucket(-abs(ahead), buckets // 2, farthest, False) + (buckets // 2 if ahead > 0 else 0)
    distance, exact = max(-ahead, 0), buckets // 2
    if distance < exact:
        return distance
    return min(exact + int(math.log(distance / exact) / math.log(farthest / exact) * (buckets - exact)), buckets - 1)


@long
@pytest.mark.parametrize("bidirectional", [0, 1])
def test_relative_position_bias(bidirectional):
    by_head, length = noise(3, 32), np.array(140)
    buckets = [[t5_bucket(key - query, 32, 128, bidirectional) for key in range(length)] for query in range(length)]
    bias = call(
        "RelativePositionBias", by_head.reshape(32, 3), length, length, max_distance=128, is_bidirectional=bidirectional
    )
    proto, feed = together([bias])
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 32
    assert_same(machine(proto).run(feed), [by_head[None, :, np.array(buckets)]])


@long
def test_operators_of_diffusion_models():
    gamma, beta, skip, bias = noise(6), noise(6, seed=1), noise(2, 6), noise(6, seed=2)

    def normalised(x):
        groups = x.reshape(2, 20, 2, 3)
        normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
        return normal.reshape(x.shape) * gamma + beta

    total = IMAGES + skip[:, None, None] + bias
    filters, matrix = noise(3, 2, 2, 6), noise(8, 8)
    gate, product, convolved = in_onnx_runtime(
        call("Gelu", (X + VECTOR)[..., 4:].copy()),
        call("FastGelu", X @ matrix, VECTOR),
        call("FusedConv", *(x.transpose(0, 3, 1, 2).copy() for x in (IMAGES, filters)), strides=[1, 2]),
    )
    cases = [
        (
            call("GroupNorm", IMAGES, gamma, beta, groups=2, activation=1),
            normalised(IMAGES) / (1 + np.exp(-normalised(IMAGES))),
        ),
        (
            call("SkipGroupNorm", IMAGES, gamma, beta, skip, bias, groups=2, activation=0, outputs=2),
            normalised(total),
            total,
        ),
        (call("BiasAdd", X, VECTOR, X * X), X + VECTOR + X * X),
        (call("BiasSplitGelu", X, VECTOR), (X + VECTOR)[..., :4] * gate),
        (call("GemmFastGelu", X, matrix, VECTOR), product),
        (call("NhwcConv", IMAGES, filters, strides=[1, 2]), convolved.transpose(0, 2, 3, 1)),
    ]
    give([case[0] for case in cases], [result for case in cases for result in case[1:]])
