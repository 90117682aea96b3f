import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynvm
from dynvm.errors import ShapeError, UnsupportedError
from tests.support import assert_same, compiled, launches, machine, model, noise, sizes, small_sizes

shapes = st.tuples(small_sizes, small_sizes, st.integers(1, 4), sizes.filter(bool))
CHANNELS = "float[n, c, h, w] x, float[c] s, float[c] b"
BATCH = f"g ({CHANNELS}, float[c] m, float[c] v) => (float[] y) {{ y = BatchNormalization(x, s, b, m, v) }}"


def standardised(x, axes):
    if not x.size:
        return x
    wide = x.astype(np.float64)
    return ((wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + 1e-5)).astype(x.dtype)


def parameters(*shape):
    return [noise(*shape, seed=1), noise(*shape, seed=2), noise(*shape, seed=3), abs(noise(*shape, seed=4)) + 0.1]


@given(shape=shapes)
def test_batch_normalization(shape):
    x, given = noise(*shape), parameters(shape[1])
    s, b, m, v = (each[:, None, None] for each in given)
    assert_same(compiled(BATCH)(x, *given), (x - m) / np.sqrt(v + 1e-5) * s + b)


def test_constant_statistics_leave_a_product_and_a_sum():
    graph = "g (float[n, 3, w] x) => (float[] y) { y = BatchNormalization(x, s, b, m, v) }"
    assert launches(dynvm.compile(model(graph, **dict(zip("sbmv", parameters(3)))))) == ["mul+add"]


def test_statistics_per_element():
    graph = "g (float[n, 3, 4] x) => (float[] y) { y = BatchNormalization<spatial = 0>(x, s, b, m, v) }"
    x, (s, b, m, v) = noise(2, 3, 4), parameters(3, 4)
    assert_same(machine(model(graph, 7, s=s, b=b, m=m, v=v))(x), (x - m) / np.sqrt(v + 1e-5) * s + b)


def test_training_updates_the_statistics():
    graph = """g (float[n, 3] x) => (float[] y, float[] mean, float[] variance) {
        y, mean, variance = BatchNormalization<training_mode = 1, momentum = 0.75>(x, s, b, m, v) }"""
    x, (s, b, m, v) = noise(9, 3), parameters(3)
    expected = [standardised(x, 0) * s + b, 0.75 * m + 0.25 * x.mean(0), 0.75 * v + 0.25 * x.var(0)]
    assert_same(machine(model(graph, s=s, b=b, m=m, v=v))(x), expected)


@given(shape=shapes)
def test_instance_normalization(shape):
    vm = compiled(f"g ({CHANNELS}) => (float[] y) {{ y = InstanceNormalization(x, s, b) }}")
    x, (s, b, *_) = noise(*shape), parameters(shape[1])
    assert_same(vm(x, s, b), standardised(x, (2, 3)) * s[:, None, None] + b[:, None, None], 1e-4)


def groups(opset):
    return compiled(f"g ({CHANNELS}) => (float[] y) {{ y = GroupNormalization<num_groups = 3>(x, s, b) }}", opset)


@pytest.mark.parametrize("opset", [18, 21])
@given(shape=shapes)
def test_group_normalization(opset, shape):
    n, c, h, w = shape
    x, given = noise(n, 3 * c, h, w), parameters(3 * c if opset == 21 else 3)[:2]
    s, b = (each.repeat(1 if opset == 21 else c)[:, None, None] for each in given)
    assert_same(groups(opset)(x, *given), standardised(x.reshape(n, 3, c * h * w), 2).reshape(x.shape) * s + b, 1e-4)


@pytest.mark.parametrize(("p", "axis"), [(1, 0), (2, -1)])
@given(shape=st.tuples(sizes, sizes))
def test_lp_normalization(p, axis, shape):
    vm = compiled(f"g (float[a, b] x) => (float[] y) {{ y = LpNormalization<p = {p}, axis = {axis}>(x) }}")
    x = noise(*shape)
    x[:1], x[:, :1] = 0, 0
    norm = np.linalg.norm(x, p, axis, keepdims=True)
    assert_same(vm(x), x / np.where(norm == 0, 1, norm))


def test_errors():
    with pytest.raises(ShapeError, match=r"the scale is \[1\], but an input of \[1, 2, 1, 1\] needs \[2\]"):
        compiled(BATCH)(noise(1, 2, 1, 1), *parameters(1))
    with pytest.raises(ShapeError, match="do not make 3 groups"):
        groups(21)(noise(1, 4, 1, 1), *parameters(4)[:2])
    with pytest.raises(UnsupportedError, match="p = 3"):
        compiled("g (float[n] x) => (float[] y) { y = LpNormalization<p = 3>(x) }")
