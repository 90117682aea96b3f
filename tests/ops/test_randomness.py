import functools
import math

import numpy as np
import pytest
from hypothesis import given

import dynvm
from dynvm.errors import ModelError, ShapeError
from tests.support import assert_same, compiled, model, noise, sizes, small_sizes

COUNT = 100_000
LIMIT = 2.2 / math.sqrt(COUNT)  # chance exceeds this Kolmogorov-Smirnov distance once in 8000 tries
DROPOUT = "g (float[n] x, float r, bool t) => (float[] y, bool[] kept) { y, kept = Dropout<seed = 1>(x, r, t) }"


def like(call, dtype="float"):
    return f"g (float[a, b] x) => ({dtype}[] y) {{ y = {call}(x) }}"


@functools.cache
def executable(graph):
    return dynvm.compile(model(graph))


def fresh(graph, **settings):
    return dynvm.VirtualMachine(executable(graph), **settings)


def draw(graph, **settings):
    return fresh(graph, **settings)(np.zeros((100, COUNT // 100), np.float32)).ravel()


def distance_from_uniform(levels):
    return abs(np.sort(levels) - (np.arange(len(levels)) + 0.5) / len(levels)).max()


def correlation(a, b):
    return abs(np.corrcoef(a, b)[0, 1])


@pytest.mark.parametrize(("code", "name", "dtype"), [(1, "float", np.float32), (11, "double", np.float64)])
def test_distributions(code, name, dtype):
    flat = draw(like(f"RandomUniformLike<dtype = {code}, low = -2.0, high = 3.0, seed = 1.0>", name))
    bell = draw(like(f"RandomNormalLike<dtype = {code}, mean = 4.0, scale = 0.5, seed = 2.0>", name))
    assert flat.dtype == bell.dtype == dtype
    assert flat.min() >= -2
    assert flat.max() < 3
    assert distance_from_uniform((flat + 2) / 5) < LIMIT
    assert distance_from_uniform(np.vectorize(math.erfc)((bell - 4) / 0.5 / math.sqrt(2)) / 2) < LIMIT
    assert abs((((bell - 4) / 0.5) ** 4).mean() - 3) < 0.15
    assert all(correlation(x[lag:], x[:-lag]) < 2 * LIMIT for x in (flat, bell) for lag in (1, 2, 16, 1000))


@given(a=small_sizes, b=sizes)
def test_every_size(a, b):
    y = compiled(like("RandomNormalLike"))(noise(a, b))
    assert y.shape == (a, b)
    assert np.isfinite(y).all()


def test_a_seed_decides_the_series_whatever_the_threads():
    graph = like("RandomNormalLike<seed = 7.0>")
    assert_same(draw(graph, threads=1), draw(graph, threads=2), 0)
    assert correlation(draw(graph), draw(like("RandomNormalLike<seed = 8.0>"))) < 2 * LIMIT
    vm, x = fresh(graph), np.zeros((1, COUNT), np.float32)
    assert correlation(vm(x)[0], vm(x)[0]) < 2 * LIMIT


def test_without_a_seed_every_machine_and_node_differs():
    graph = """g () => (float[] a, float[] b, float[] c) {
        a = RandomUniform<shape = [4, 5]>() b = RandomUniform<shape = [4, 5]>() c = RandomNormal<shape = [4, 5]>() }"""
    drawn = [*fresh(graph).run({}), *fresh(graph).run({})]
    assert {each.shape for each in drawn} == {(4, 5)}
    assert len({each.tobytes() for each in drawn}) == 6


def test_every_reader_sees_the_same_numbers():
    vm = compiled("g (float[a, b] x) => (float[] y, float[] z) { r = RandomNormalLike(x) y = Neg(r) z = Transpose(r) }")
    y, z = vm(noise(5, 33))
    assert_same(-y.T, z, 0)


def test_bernoulli():
    chances = np.float32([0, 0.1, 0.5, 1])
    y = fresh(like("Bernoulli<dtype = 9, seed = 1.0>", "bool"))(chances[:, None].repeat(COUNT, 1))
    assert y.dtype == bool
    assert y[3].all()
    assert not y[0].any()
    assert abs(y.mean(1) - chances).max() < LIMIT


def test_multinomial():
    chances = np.float32([[0, 0.2, 0.8, 0], [0.25, 0.25, 0.1, 0.4]])
    with np.errstate(divide="ignore"):
        y = fresh(like(f"Multinomial<sample_size = {COUNT}, seed = 1.0>", "int32"))(np.log(chances) + 50)
    assert (y.shape, y.dtype) == ((2, COUNT), np.int32)
    shares = np.array([np.bincount(row, minlength=4) for row in y]) / COUNT
    assert abs(shares - chances).max() < LIMIT
    assert not shares[chances == 0].any()


@given(n=sizes)
def test_dropout_does_nothing_unless_it_trains(n):
    x, expected = noise(n), [noise(n), np.ones(n, bool)]
    assert_same(compiled("g (float[n] x) => (float[] y, bool[] kept) { y, kept = Dropout(x) }")(x), expected, 0)
    assert_same(compiled(DROPOUT)(x, np.float32(0.5), np.array(False)), expected, 0)


def test_dropout_in_training():
    x = noise(COUNT)
    y, kept = fresh(DROPOUT)(x, np.float32(0.25), np.array(True))
    assert abs(kept.mean() - 0.75) < LIMIT
    assert_same(y, x * kept / np.float32(0.75))


def test_errors():
    with pytest.raises(ShapeError, match="the ratio of Dropout must be at least 0 and below 1"):
        compiled(DROPOUT)(noise(3), np.float32(1), np.array(True))
    with pytest.raises(ModelError, match="random numbers must be floats, not int32"):
        dynvm.compile(model(like("RandomUniformLike<dtype = 6>", "int32")))
    with pytest.raises(ModelError, match=r"cannot draw numbers from 2\.0 up to 1\.0"):
        dynvm.compile(model(like("RandomUniformLike<low = 2.0, high = 1.0>")))
    with pytest.raises(ShapeError, match="a size is negative"):
        dynvm.compile(model("g () => (float[] y) { y = RandomNormal<shape = [-1]>() }"))
