"""Reductions that feed one another over the same segments, as in graph attention, beside NumPy."""

import functools

import numpy as np
import pytest

import dynvm
from dynvm import DataError
from tests.cpu.targets import TARGETS, machine_for
from tests.support import assert_same, launches, model, noise, oracle


def attention(heads, width, back="target", outputs=""):
    return model(f"""g (float[n, {heads}, {width}] x, float[e, {heads}] given, int64[3, e] ends)
        => (float[] y {outputs}) <int64 first = {{0}}, int64 second = {{1}}, int64 third = {{2}},
        int64[1] one = {{1}}, int64[1] two = {{2}}, float lowest = {{-1e30}}, float tiny = {{1e-16}}> {{
        source = Gather(ends, first) target = Gather(ends, second) other = Gather(ends, third)
        edges = Shape(target) heads = Shape<start = 1>(given) per_edge = Concat<axis = 0>(edges, heads)
        scores = Reshape<allowzero = 1>(given, per_edge)
        column = Unsqueeze(target, one) index = Expand(column, per_edge)
        per_node = Shape<end = 2>(x) lows = Expand(lowest, per_node) zeros = ConstantOfShape(per_node)
        peaks = ScatterElements<reduction = "max">(lows, index, scores) peak = Gather(peaks, {back})
        shifted = Sub(scores, peak) powers = Exp(shifted)
        sums = ScatterElements<reduction = "add">(zeros, index, powers) padded = Add(sums, tiny)
        total = GatherElements(padded, index) weights = Div(powers, total) each = Unsqueeze(weights, two)
        picked = Gather(x, source) sent = Mul(each, picked) shape = Shape(x) start = ConstantOfShape(shape)
        y = ScatterND<reduction = "add">(start, column, sent) }}""")


def graph(nodes, edges, heads, width):
    ends = np.random.default_rng(edges).integers(-nodes, max(nodes, 1), (3, edges))
    return {"x": noise(nodes, heads, width), "given": noise(edges, heads) * 3, "ends": ends}


def attended(x, given, ends):
    scores, (source, target, _) = given, ends
    peaks, sums, y = np.full(x.shape[:2], -1e30), np.full(x.shape[:2], 1e-16), np.zeros(x.shape)
    with np.errstate(invalid="ignore"):
        np.maximum.at(peaks, target, scores)
        powers = np.exp(scores - peaks[target])
        np.add.at(sums, target, powers)
        np.add.at(y, target, (powers / sums[target])[..., None] * x[source])
    return y.astype(np.float32)


@pytest.mark.parametrize(("heads", "width", "target"), [(4, 8, "host"), (3, 32, "avx2"), (6, 1, "sse2")])
def test_a_segment_softmax_and_its_sum_are_one_kernel(heads, width, target):
    vm = machine_for(attention(heads, width), TARGETS.get(target, TARGETS["host"]))
    grouping, folding = (kernel.title for kernel in vm._program.kernels)
    assert grouping.endswith("group_by_destination") and folding.endswith("segment_max_add_add")
    for nodes, edges in (0, 0), (3, 0), (1, 1), (40, 30), (9, 3000):
        feed = graph(nodes, edges, heads, width)
        feed["given"][1:4, 0] = [np.nan, np.inf, -np.inf][: max(edges - 1, 0)]
        np.testing.assert_allclose(vm.run(feed)[0], attended(**feed), rtol=1e-4, atol=1e-5)


@functools.cache
def small_attention():
    return dynvm.compile(attention(2, 2))


def test_threads_and_long_segments_change_nothing():
    feed = graph(3000, 200_000, 2, 2)
    feed["ends"][1, ::2] = 7
    feed["x"] = np.abs(feed["x"])
    alone, together = (dynvm.VirtualMachine(small_attention(), threads=threads).run(feed)[0] for threads in (1, 3))
    np.testing.assert_array_equal(alone, together)
    np.testing.assert_allclose(alone, attended(**feed), rtol=3e-6)


@pytest.mark.parametrize("end", [0, 1])
def test_both_ends_of_every_edge_are_checked(end):
    feed = graph(7, 20, 2, 2)
    feed["ends"][end, -2] = 7
    with pytest.raises(DataError, match="index 7 is out of range for an axis of size 7"):
        dynvm.VirtualMachine(small_attention()).run(feed)


@pytest.mark.parametrize("change", [{"back": "other"}, {"outputs": ", float[] weights"}])
def test_another_index_or_another_reader_keeps_reductions_apart(change):
    proto = attention(2, 3, **change)
    executable = dynvm.compile(proto)
    assert any(title.endswith("segment_max") for title in launches(executable))
    feed = graph(5, 60, 2, 3)
    assert_same(dynvm.VirtualMachine(executable).run(feed), oracle(proto)(feed))


def test_a_variance_is_taken_about_each_segments_own_mean():
    text = """g (float[9, 20] x, float[50, 20] u, int64[50] i, float[9, 1] counts, float[50, 1] weight)
        => (float[] y) <int64[1] one = {1}> {
        column = Unsqueeze(i, one) sums = ScatterND<reduction = "add">(x, column, u) means = Div(sums, counts)
        mean = Gather(means, i) scaled = Mul(mean, gain) centred = Sub(u, scaled) squares = Mul(centred, centred)
        weighed = Mul(squares, weight) y = ScatterND<reduction = "add">(x, column, weighed) }"""
    proto = model(text, gain=noise(20))
    executable = dynvm.compile(proto)
    assert launches(executable)[-1].endswith("segment_add_add")
    feed = {"x": noise(9, 20), "u": noise(50, 20), "i": np.arange(50) % 7}
    feed |= {"counts": noise(9, 1) + 7, "weight": noise(50, 1)}
    assert_same(dynvm.VirtualMachine(executable).run(feed), oracle(proto)(feed))
