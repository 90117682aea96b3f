"""The run in float64 passes right results, and catches those that are right only on the whole."""

import numpy as np
import pytest

import dynvm
from dynvm.targets.cpu.winograd import kernel as winograd
from dynvm.testing import Fault, check
from dynvm.testing.audit import Audit
from dynvm.testing.harsh import STYLES, harsh
from dynvm.testing.strategies import Space
from tests.support import model, noise, oracle

CONV = "g (float[1, 32, n] x) => (float[1, 32, n] y) { y = Conv<pads = [1, 1]>(x, w) }"
NETWORK = """g (float[1, 4, h, v] x) => (float[1, 4, ?, ?] y) {
    a = Conv<pads = [1, 0, 1, 2], group = 2, dilations = [1, 2]>(x, w, b)
    c = BatchNormalization(a, b, b, b, variance)
    d = LeakyRelu(c)
    e = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], group = 2>(d, w)
    f = AveragePool<kernel_shape = [2, 3], pads = [0, 1, 1, 1]>(e)
    g = InstanceNormalization(f, b, b)
    y = Softmax(g)
}"""


@pytest.mark.parametrize("style", STYLES)
def test_onnx_runtime_passes(style):
    proto = model(NETWORK, w=noise(4, 2, 3, 3), b=noise(4), variance=noise(4) ** 2)
    feed = {"x": harsh(style, np.random.default_rng(0), (1, 4, 9, 11), np.dtype(np.float32))}
    audit = Audit(proto)
    finding = audit.judge(feed, {"y": oracle(proto)(feed)[0]})
    assert not finding.problem and (finding.judged or style not in ("holes", "counts"))
    assert audit.checkpoints({"x"}) == ["d"]


def test_a_leak_between_neighbours_is_found(monkeypatch):
    proto = model(CONV, w=noise(32, 32, 3))
    assert "could be judged against float64, and agree" in check(proto, examples=24, seconds=8, sizes={"n": (20, 30)})
    monkeypatch.setattr(winograd, "is_even", lambda *given: True)
    monkeypatch.setattr("dynvm.testing.searching._LEAST_SHRINKING", 0)
    with pytest.raises(Fault, match="dynvm and a run in float64 differ") as caught:
        check(proto, examples=24, seconds=8, sizes={"n": (20, 30)})
    assert caught.value.node.endswith("(Conv)")


def test_small_integers_must_add_exactly():
    x, proto = np.ones((1, 32, 1), np.float32), model(CONV, w=np.ones((32, 32, 3), np.float32))
    assert Audit(proto).judge({"x": x}, {"y": 32 * x}) == (32, "", "")
    assert "it must be exact" in Audit(proto).judge({"x": x}, {"y": 32.000002 * x}).problem


def test_a_sum_that_drifts_on_a_long_axis_is_found():
    proto = model("g (float[n, 2] x) => (float[1, 2] y) <int64[1] axes = {0}> { y = ReduceSum(x, axes) }")
    space = Space(dynvm.compile(proto))
    (feed,) = space.long_feeds()
    assert len(feed["x"]) > 2_000_000
    assert Audit(proto).judge(feed, {"y": space.vm(feed["x"])}) == (2, "", "")
    assert "its terms allow" in Audit(proto).judge(feed, {"y": feed["x"].cumsum(0)[-1:]}).problem


def test_float16_may_round_between_nodes_but_not_overflow():
    audit = Audit(model("g (float16[n] x) => (float16[n] y) { square = Mul(x, x) y = Sqrt(square) }"))
    x = np.float16([0.3, 7.7, 512])
    assert audit.judge({"x": x}, {"y": x}) == audit.judge({"x": x}, {"y": x * np.float16(1.001)}) == (3, "", "")
    assert "element [2] is inf" in audit.judge({"x": x}, {"y": np.float16([0.3, 7.7, np.inf])}).problem
