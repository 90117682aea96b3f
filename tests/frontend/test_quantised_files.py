"""Files that ONNX Runtime's quantiser writes, against ONNX Runtime. Their weights have 7 bits, or it would saturate."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.quantised import in_integers, long
from tests.support import machine, model, noise, oracle

NETWORK = """g (float[n, 3, h, w] x) => (float[n, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, bias) b = Relu(a) c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1], group = 8>(c, depthwise) e = LeakyRelu(d) f = Add(e, c)
    gate = Sigmoid(f) gated = Mul(f, gate) both = Concat<axis = 1>(gated, c)
    smooth = AveragePool<kernel_shape = [2, 2]>(both) whole = GlobalAveragePool(smooth) rows = Flatten(whole)
    hidden = MatMul(rows, dense) logits = Gemm<transB = 1>(hidden, last, offset) y = Softmax(logits) }"""
WEIGHTS = {
    "first": noise(8, 3, 3, 3) / 5,
    "bias": noise(8) / 3,
    "depthwise": noise(8, 1, 3, 3) / 3,
    "dense": noise(16, 12) / 4,
    "last": noise(5, 12) / 4,
    "offset": noise(5),
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": noise(4, 3, 8, 8, seed=seed)} for seed in range(3))

    def get_next(self):
        return next(self.feeds, None)


def assert_close_to_onnx_runtime(proto, feeds, tolerance):
    """A rounding that falls the other way early on moves the results by a few steps."""
    vm, expected = machine(proto), oracle(proto)
    for feed in feeds:
        for actual, wanted in zip(vm.run(feed), expected(feed), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, strict=True)


IMAGES = [{"x": noise(1, 3, 8, 8)}, {"x": noise(3, 3, 9, 12)}]


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, QuantType.QInt8, True),
        *(
            pytest.param(*case, marks=long)
            for case in [
                (QuantFormat.QDQ, QuantType.QUInt8, QuantType.QUInt8, False),
                (QuantFormat.QDQ, QuantType.QUInt8, QuantType.QInt4, True),
                (QuantFormat.QDQ, QuantType.QUInt16, QuantType.QInt8, False),
                (QuantFormat.QOperator, QuantType.QUInt8, QuantType.QInt8, True),
                (QuantFormat.QOperator, QuantType.QUInt8, QuantType.QUInt8, False),
                (QuantFormat.QOperator, QuantType.QInt8, QuantType.QInt8, False),
            ]
        ),
    ],
)
def test_static_quantisation(tmp_path, form, activations, weights, per_channel):
    path = tmp_path / "quantised.onnx"
    quantization.quantize_static(
        model(NETWORK, **WEIGHTS),
        path,
        Calibration(),
        form,
        per_channel=per_channel,
        reduce_range=True,
        activation_type=activations,
        weight_type=weights,
    )
    proto = onnx.load(path)
    assert in_integers(proto) == (0 if activations == QuantType.QUInt16 else 4)
    assert_close_to_onnx_runtime(proto, IMAGES, 0.02)


@long
def test_dynamic_quantisation(tmp_path):
    path = tmp_path / "quantised.onnx"
    quantization.quantize_dynamic(model(NETWORK, **WEIGHTS), path, weight_type=QuantType.QUInt8, reduce_range=True)
    proto = onnx.load(path)
    assert in_integers(proto) == 4
    assert_close_to_onnx_runtime(proto, IMAGES, 0.005)


@long
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(tmp_path, per_channel):
    path = tmp_path / "quantised.onnx"
    graph = """g (float[t, n, 6] x, int32[n] lengths) => (float[t, 2, n, 7] y) {
        y = LSTM<hidden_size = 7, direction = "bidirectional">(x, w, r, b, lengths) }"""
    floats = model(graph, w=noise(2, 28, 6) / 3, r=noise(2, 28, 7) / 3, b=noise(2, 56) / 3)
    quantization.quantize_dynamic(floats, path, per_channel=per_channel, reduce_range=True)
    proto = onnx.load(path)
    assert in_integers(proto) == 4
    assert_close_to_onnx_runtime(proto, [{"x": noise(5, 3, 6), "lengths": np.int32([5, 2, 4])}], 0.01)
