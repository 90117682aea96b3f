import math

import numpy as np
import pytest

from dynvm import lang as dv
from tests.frontend.python.comparing import Table, machine
from tests.support import assert_same, model, noise, oracle

SHAPES = [(0, 3), (1, 1), (5, 0), (4, 17)]


def check(cases, shapes=SHAPES, **constants):
    table = Table(cases, constants, x=dv.float32["n", "m"], i=dv.int32["n", "m"])
    for shape in shapes:
        table.check(x=noise(*shape), i=noise(*shape, dtype=np.int32) // 4)


def test_creation():
    check(
        [
            *("xp.zeros(x.shape)", "xp.ones((2, x.shape[0]), xp.int8)", "xp.full(x.shape[1], 7)", "xp.zeros(())"),
            *(
                "xp.full((2, x.shape[1]), x.sum(0))",
                "xp.zeros_like(i)",
                "xp.ones_like(x, bool)",
                "xp.full_like(i, 2.7)",
            ),
            *("xp.arange(x.shape[0])", "xp.arange(x.shape[1], -2, -3)", "xp.arange(0.5, x.shape[0], 0.25)"),
            *("xp.arange(2, x.shape[0], dtype='float32')", "xp.asarray([x, i])", "xp.asarray(x, np.float64)"),
        ]
    )


def test_reductions():
    check(
        [
            *("x.sum()", "x.sum(0)", "i.sum(-1, keepdims=True)", "(i > 0).sum((0, 1))", "x.sum(())", "i.prod(0)"),
            *("x.sum(1, np.float64)", "x.mean(1)", "i.mean()", "x.var(0)", "i.std(1, ddof=1)", "i.any(1)", "i.all(0)"),
            *("x.cumsum()", "i.cumsum(0)", "(i > 0).cumsum(-1)", "x.max(1, initial=-0.5)", "i.min(initial=9)"),
        ]
    )


def test_extremes():
    cases = ["x.max()", "i.min(0)", "(i > 0).max(1)", "i.argmax()", "i.argmin(1)", "x.argmax(keepdims=True)"]
    check([*cases, "(i > 0).argmax(0, keepdims=True)", "xp.log(x).max(1)", "xp.log(x).argmin(1)"], [(1, 1), (4, 17)])


def test_shapes():
    check(
        [
            *("x.T", "x.reshape(-1)", "x.reshape(x.shape[::-1])", "x.ravel()", "x[None].transpose(2, 0, 1)", "x.mT"),
            *("xp.moveaxis(x[None], (0, 1), (-1, 0))", "xp.expand_dims(x, (0, -1))", "x[:, None].squeeze(1)"),
            *("xp.broadcast_to(x[:, None], (x.shape[0], 2, x.shape[1]))", "xp.concatenate([x, i], 1)", "xp.flip(x)"),
            *("xp.concatenate([x, x.T], None)", "xp.stack([x, -x], -1)", "xp.split(xp.tile(x, 3), 3, 1)"),
            *("xp.split(x, [1, x.shape[0] // 2, -1])", "xp.tile(x, (2, 1, x.shape[0]))", "xp.flip(i, -1)"),
            *(
                "xp.pad(x, 1)",
                "xp.pad(i, ((0, 2), (x.shape[0], 1)), constant_values=7)",
                "xp.ones((1, 2, 1)).squeeze()",
            ),
        ]
    )


def test_padding_modes():
    check([f"xp.pad(x, (2, 6), '{mode}')" for mode in ("edge", "reflect", "wrap")], [(1, 1), (4, 3)])


def test_selection():
    check(
        [
            *("xp.argwhere(i)", "xp.nonzero(x > 0)", "xp.unique(i)", "xp.unique(i, True, True, True)", "xp.sort(x)"),
            *("xp.sort(i > 0, 0)", "xp.sort(i, None)", ("i.argsort(0)", "i.argsort(0, kind='stable')")),
            *("xp.take_along_axis(i, x.argsort(), 1)", "xp.take(x, xp.arange(x.size)[::-2].astype('uint8'))"),
            ("xp.topk(i, i.shape[1] // 2)[1]", "(-i).argsort(kind='stable')[:, : i.shape[1] // 2]"),
            ("xp.topk(x, x.shape[0] // 2, 0, largest=False)[0]", "np.sort(x, 0)[: x.shape[0] // 2]"),
        ]
    )


def test_selection_along_axes():
    cases = ["xp.unique(i[:, :2] > 0, return_counts=True, axis=0)", "x.take([[0, -1]], 1)"]
    check([*cases, "xp.take_along_axis(x, np.array([[0, -1, 0]]), 1)"], [(1, 1), (9, 4)])


def test_activations():
    normal = "(x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)"
    check(
        [
            ("xp.relu(x)", "np.maximum(x, 0)"),
            ("xp.leaky_relu(x, 0.3)", "np.where(x < 0, 0.3 * x, x)"),
            ("xp.sigmoid(i)", "1 / (1 + np.exp(-i))"),
            ("xp.gelu(x)", "x * (1 + erf(x / 2**0.5)) / 2"),
            ("xp.erf(x)", "erf(x)"),
            ("xp.softmax(x)", "np.exp(x) / np.exp(x).sum(-1, keepdims=True)"),
            ("xp.log_softmax(x, 0)", "x - np.log(np.exp(x).sum(0))"),
            ("xp.layer_norm(x, x.sum(0), -x.sum(0))", f"{normal} * x.sum(0) - x.sum(0)"),
        ],
        erf=np.vectorize(math.erf, [np.float32]),
    )


W, B = noise(4, 2, 3, 2), noise(4)
LAYERS = [
    (
        lambda x: dv.conv2d(x, W, B, (2, 1), 1, (1, 2), 2),
        "Conv<strides=[2,1], pads=[1,1,1,1], dilations=[1,2], group=2>(x, w, b)",
    ),
    (lambda x: dv.conv2d(x, W, padding="same", groups=2), 'Conv<auto_pad="SAME_UPPER", group=2>(x, w)'),
    (
        lambda x: dv.conv_transpose2d(x, W, B, 2, (1, 0), 1, 2),
        "ConvTranspose<strides=[2,2], pads=[1,0,1,0], output_padding=[1,1], group=2>(x, w, b)",
    ),
    (
        lambda x: dv.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
    ),
    (
        lambda x: dv.avg_pool2d(x, 2, padding=1),
        "AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], count_include_pad=1>(x)",
    ),
]


@pytest.mark.parametrize(("layer", "node"), LAYERS, ids=[node.split("<")[0] for _, node in LAYERS])
def test_layers_agree_with_onnx_runtime(layer, node):
    vm = machine(lambda x: [layer(x)], x=dv.float32[None, 4, None, None])
    expected = oracle(model(f"g (float[n, 4, h, v] x) => (float[a, c, d, e] y) {{ y = {node} }}", w=W, b=B))
    for shape in (1, 4, 3, 4), (2, 4, 8, 7):
        assert_same(vm.run({"x": noise(*shape)}), expected({"x": noise(*shape)}))


def test_conv1d_without_a_batch():
    x, weight = noise(1, 9), noise(1, 1, 3)
    vm = machine(lambda x: [dv.conv1d(x, weight, padding=1)], x=dv.float32[1, None])
    assert_same(vm(x), np.correlate(x[0], weight[0, 0], "same")[None])


def test_nms():
    vm = machine(
        lambda boxes, scores: [
            dv.nms(boxes, scores, 0.5),
            dv.nms(boxes, scores, 0.9, score_threshold=0.2, max_boxes=2),
        ],
        boxes=dv.float32["n", 4],
        scores=dv.float32["n"],
    )
    boxes, scores = np.float32([[0, 0, 4, 4], [0, 0, 4, 5], [8, 8, 9, 9]]), np.float32([0.5, 0.9, 0.1])
    assert [kept.tolist() for kept in vm(boxes, scores)] == [[1, 2], [1, 0]]
    assert [kept.shape for kept in vm(boxes[:0], scores[:0])] == [(0,), (0,)]
