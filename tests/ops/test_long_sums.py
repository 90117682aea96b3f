"""Sums of very many terms of one sign, where a running total would drift, against float64."""

import numpy as np
import pytest

from dynvm import kernels as dk
from dynvm import lang as dv
from dynvm.targets.gpu import scan
from tests.support import DEVICE, GPU, compiled, machine, model, noise

# An emulator is slow. Even at its length, a running total of equal terms is ten times further off than is allowed.
LONG = 1_000_003 if DEVICE == "cpu" else 40_003
TERM = np.float32(0.1)


def assert_close(actual, expected, tolerance=5e-6):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=tolerance, atol=0)


def summing(rank, axes):
    shape = ", ".join("?" * rank)
    return compiled(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = ReduceSum<axes = {axes}>(x) }}", 11)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, LONG), [1]), ((LONG, 3), [0]), ((LONG, 2, 2), [0, 2]), ((2, LONG, 2), [0, 1, 2])],
)
def test_a_reduction_along_any_axes(shape, axes):
    x = np.full(shape, TERM)
    assert_close(summing(len(shape), axes)(x), x.sum(tuple(axes), np.float64, keepdims=True))


@pytest.mark.parametrize("axis", [0, 1])
def test_no_term_is_lost_at_the_end_of_a_block(axis):
    for length in 0, 1, 127, 128, 129, 1023, 1024, 1025, 2049, 4100:
        x = np.moveaxis(np.float32(noise(length, 9, dtype=np.int32)), 0, axis).copy()
        np.testing.assert_array_equal(summing(2, [axis])(x), x.sum(axis, keepdims=True))


def test_infinity_and_overflow_are_not_turned_into_nan():
    x = np.ones((1000, 5), np.float32)
    x[3, 0], x[300, 1], x[:, 2], x[3, 3], x[700, 3], x[5, 4] = np.inf, -np.inf, 1e36, np.inf, -np.inf, np.nan
    np.testing.assert_array_equal(summing(2, [0])(x)[0], [np.inf, -np.inf, np.inf, np.nan, np.nan])


def test_float64_does_not_drift_either():
    vm = compiled("g (double[n, 2] x) => (double[1, 2] y) { y = ReduceMean<axes = [0]>(x) }", 11)
    assert_close(vm(np.full((LONG, 2), 0.1)), 0.1, 1e-14)


def test_a_normalisation_with_channels_last():
    graph = """g (float[1, n, 2] x) => (float[1, n, 2] y) <float[2] one = {1, 1}, float[2] zero = {0, 0}> {
        planes = Transpose<perm = [0, 2, 1]>(x)  made = InstanceNormalization(planes, one, zero)
        y = Transpose<perm = [0, 2, 1]>(made) }"""
    x = noise(1, LONG, 2) / 100 + np.float32(1.1)
    centred = x - x.mean(1, np.float64)
    np.testing.assert_allclose(compiled(graph)(x), centred / np.sqrt((centred**2).mean(1) + 1e-5), atol=2e-4)


def test_a_long_pooling_window():
    graph = f"g (float[1, 2, n] x) => (float[1, 2, ?] y) {{ y = AveragePool<kernel_shape = [{LONG}]>(x) }}"
    assert_close(compiled(graph)(np.full((1, 2, LONG + 2), TERM)), TERM)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_running_sums_are_close_and_never_fall(exclusive, reverse):
    vm = compiled(f"""g (float[n, c] x) => (float[n, c] y) <int64 axis = {{0}}> {{
        y = CumSum<exclusive = {exclusive}, reverse = {reverse}>(x, axis) }}""")
    x = np.full((LONG, 2), TERM)
    x[:, 1] = np.maximum(noise(LONG), 0)
    order = slice(None, None, -1 if reverse else 1)
    y = vm(x[order].copy())[order]
    assert_close(y, np.cumsum(x, 0, np.float64) - exclusive * x)
    assert DEVICE != "cpu" or (np.diff(y, axis=0) >= 0).all()


def test_a_gpu_whose_lines_are_too_many_to_cut(monkeypatch):
    monkeypatch.setattr(scan, "THREADS_TO_FILL", 1)
    vm = machine(model("g (float[n, 16] x) => (float[n, 16] y) <int64 axis = {0}> { y = CumSum(x, axis) }"), GPU)
    x = np.full((10_001, 16), TERM)
    assert_close(vm(x), np.cumsum(x, 0, np.float64))


@pytest.mark.parametrize("rows", [1, 9])
def test_a_deep_product(rows):
    vm, depth = compiled("g (float[m, k] a, float[k, n] b) => (float[m, n] y) { y = MatMul(a, b) }"), LONG // 2
    assert_close(vm(np.full((rows, depth), TERM), np.ones((depth, 2), np.float32)), depth * float(TERM), 1e-5)
    for depth in 512, 513, 2049, 4103:
        a, b = np.float32(noise(rows, depth, dtype=np.int32)), np.float32(noise(depth, 17, dtype=np.int32))
        np.testing.assert_array_equal(vm(a, b), a @ b)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 2, 1, 10_001), 1), ((2, 3, 5001, 2), 1), ((2, 2, 3, 3001), 1), ((2, 1, 10_001, 2), 2)],
    ids=["one long line", "many short lines", "several long lines", "depthwise"],
)
def test_a_convolution_with_a_long_window(shape, groups):
    channels, w = shape[1] * groups, np.float32(1 + noise(*shape, dtype=np.uint8) % 2)
    graph = f"g (float[1, {channels}, ?, ?] x) => (float[1, 2, ?, ?] y) {{ y = Conv<group = {groups}>(x, w) }}"
    y = machine(model(graph, w=w))(np.full((1, channels, shape[2] + 1, shape[3] + 2), TERM))
    assert_close(y, w.sum((1, 2, 3), np.float64)[:, None, None] * TERM, 1e-5)


@pytest.mark.parametrize("rows", [1, 17])
def test_attention_to_very_many_keys(rows):
    vm = compiled("""g (float[1, s, 2] q, float[1, 2, t] k, float[1, t, 2] v) => (float[1, s, 2] y) {
        scores = MatMul(q, k)  p = Softmax(scores)  y = MatMul(p, v) }""")
    keys = LONG // 4
    q, k, v = np.ones((1, rows, 2), np.float32), np.zeros((1, 2, keys), np.float32), np.full((1, keys, 2), TERM)
    k[0, 0, [keys // 3, -2]], v[0, : keys // 2, 1] = (2, 3), 0.7  # the peak rises twice
    weights = np.exp(np.float64(q @ k))
    assert_close(vm(q, k, v), weights / weights.sum(-1, keepdims=True) @ v, 1e-5)


def test_a_users_schedule_that_splits_the_reduction():
    n = dv.dim("n")
    x, r = dk.placeholder((3, n), name="x"), dk.reduce_axis(n)
    sums = dk.compute((3,), lambda i: dk.sum(x[i, r], r), name="sums")
    schedule = dk.Schedule(sums)
    _, inner = schedule[sums].split(r, 4)
    schedule[sums].unroll(inner)
    y = np.empty(3, np.float32)
    dk.build(schedule, [x, sums])(np.full((3, LONG), TERM), y)
    assert_close(y, LONG * float(TERM))
