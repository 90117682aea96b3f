import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dynvm
from dynvm.errors import ShapeError, UnsupportedError
from dynvm.ops.padding import Pad
from tests.support import assert_same, compiled, launches, machine, model, noise, sizes, small_sizes

MODES = ["constant", "edge", "reflect", "wrap"]


def padded(x, pads, mode, value=0):
    """None where there is nothing to repeat, or less than nothing."""
    pairs = list(zip(pads[: x.ndim], pads[x.ndim :]))
    if any(n + a + b < 0 for n, (a, b) in zip(x.shape, pairs)):
        return None
    grow = [(max(a, 0), max(b, 0)) for a, b in pairs]

    def crop(y):
        return y[tuple(slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (a, b) in zip(y.shape, pairs))]

    if mode == "constant":
        return crop(np.pad(x, grow, constant_values=value))
    shape = [n + a + b for n, (a, b) in zip(x.shape, pairs)]
    if any(kept == 0 and total for kept, total in zip(crop(x).shape, shape)):
        return None
    return np.zeros(shape, x.dtype) if 0 in shape else np.pad(crop(x), grow, mode)


def check(run, expected):
    if expected is None:
        with pytest.raises(ShapeError, match="cannot pad axis"):
            run()
    else:
        assert_same(run(), expected, 0)


def by_pads(mode):
    return compiled(
        f'g (float[a, b] x, int64[4] pads, float v) => (float[] y) {{ y = Pad<mode = "{mode}">(x, pads, v) }}', 19
    )


@pytest.mark.parametrize("mode", MODES)
@given(shape=st.tuples(small_sizes, sizes), pads=st.lists(st.integers(-2, 9), min_size=4, max_size=4))
@example(shape=(1, 1), pads=[3, 3, 3, 3])
@example(shape=(3, 33), pads=[-1, -2, 7, 40])
@example(shape=(3, 4), pads=[5, 9, -1, -2])
@example(shape=(2, 2), pads=[-3, 0, 4, 0])
@example(shape=(0, 2), pads=[0, 1, 0, 1])
def test_pads_given_at_run_time(mode, shape, pads):
    x = noise(*shape)
    check(lambda: by_pads(mode)(x, np.array(pads), np.float32(7)), padded(x, pads, mode, 7))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pads", [[0, 0, 2, 0, 0, 3], [0, 2, 0, 0, 1, 0], [1, -1, 1, 0, 2, -1]], ids=str)
@given(shape=st.tuples(small_sizes, small_sizes, sizes))
def test_constant_pads_between_other_operators(mode, pads, shape):
    vm = compiled(
        f"""g (int32[a, b, c] x) => (int32[] y) {{ pads = Constant<value_ints = {pads}>()
        n = Neg(x) p = Pad<mode = "{mode}">(n, pads) y = Neg(p) }}""",
        19,
    )
    x = noise(*shape, dtype=np.int32)
    check(lambda: vm(x), padded(x, pads, mode))


BY_AXES = "g (float[a, b, c] x, int64[4] pads, int64[2] axes) => (float[] y) { y = Pad(x, pads, , axes) }"


@given(shape=st.tuples(small_sizes, small_sizes, sizes), order=st.permutations(range(3)), back=st.sampled_from([0, 3]))
def test_axes_given_at_run_time(shape, order, back):
    x, full = noise(*shape), np.zeros((2, 3), int)
    full[:, order[:2]] = [[1, 2], [3, 0]]
    actual = compiled(BY_AXES)(x, np.array([1, 2, 3, 0]), np.array(order[:2]) - back)
    assert_same(actual, padded(x, full.ravel(), "constant"))


def test_the_old_attributes():
    vm = compiled("g (double[n] x) => (double[] y) { y = Pad<pads = [1, 2], value = 1.5>(x) }", 9)
    assert_same(vm(np.array([4.0])), np.array([1.5, 4, 1.5, 1.5]))


def test_padding_a_shape_needs_no_kernel_of_its_own():
    graph = """g (float[a, b] x) => (float[] y) {
        s = Shape(x) pads = Constant<value_ints = [1, 0]>() one = Constant<value_int = 1>()
        t = Pad(s, pads, one) y = Reshape(x, t) }"""
    assert_same(compiled(graph)(noise(2, 3)), noise(2, 3)[None])
    assert not any("pad" in title for title in launches(dynvm.compile(model(graph))))


def test_another_layout():
    assert Pad((0, 1, 2), (3, 4, 5), "edge").permuted((0, 2, 1)) == Pad((0, 2, 1), (3, 5, 4), "edge")


def test_errors():
    with pytest.raises(ShapeError, match="name one axis twice"):
        compiled(BY_AXES)(noise(1, 1, 1), np.zeros(4, int), np.array([2, -1]))
    with pytest.raises(ShapeError, match="axis 3 is out of range for rank 3"):
        compiled(BY_AXES)(noise(1, 1, 1), np.zeros(4, int), np.array([0, 3]))
    with pytest.raises(ShapeError, match="that is too many"):
        by_pads("edge")(noise(1, 1), np.array([0, 0, 0, 2**62]), np.float32(0))
    with pytest.raises(ShapeError, match="the number of pads is 3, but must be 2"):
        machine(model("g (float[n] x, int64[3] pads) => (float[] y) { y = Pad(x, pads) }"))
    with pytest.raises(UnsupportedError, match="mode = 'mirror'"):
        machine(model('g (float[n] x, int64[2] pads) => (float[] y) { y = Pad<mode = "mirror">(x, pads) }'))


@pytest.mark.parametrize(("upper", "reference"), [(1, np.triu), (0, np.tril)])
@given(shape=st.tuples(small_sizes, small_sizes, sizes), k=st.integers(-6, 20))
def test_trilu(upper, reference, shape, k):
    vm = compiled(f"g (float[a, b, c] x, int64 k) => (float[] y) {{ y = Trilu<upper = {upper}>(x, k) }}")
    assert_same(vm(noise(*shape), np.array(k)), reference(noise(*shape), k))


def one_hot(axis, opset=18):
    text = f"g (int32[a, b] i, int64 depth, float[2] v) => (float[] y) {{ y = OneHot<axis = {axis}>(i, depth, v) }}"
    return compiled(text, opset)


@pytest.mark.parametrize(("axis", "opset"), [(0, 18), (1, 18), (-1, 18), (-1, 9)])
@given(shape=st.tuples(small_sizes, sizes), depth=sizes)
def test_one_hot(axis, opset, shape, depth):
    indices, values = noise(*shape, dtype=np.int32), np.float32([2, 5])
    wrapped = np.where(indices < 0, indices + depth, indices)
    expected = np.moveaxis(values[(wrapped[..., None] == np.arange(depth)) * 1], -1, axis)
    assert_same(one_hot(axis, opset)(indices, np.array(depth), values), expected)


def test_one_hot_refuses_a_negative_depth():
    with pytest.raises(ShapeError, match="the depth of OneHot cannot be -2"):
        one_hot(0)(noise(1, 1, dtype=np.int32), np.array(-2), np.float32([0, 1]))
