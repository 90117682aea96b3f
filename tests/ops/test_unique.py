import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dynvm.errors import ShapeError
from tests.support import assert_same, compiled, noise, sizes, small_sizes


def unique(kind, attributes):
    outputs = f"{kind.split('[')[0]}[] y, int64[] first, int64[] inverse, int64[] counts"
    return compiled(f"g ({kind} x) => ({outputs}) {{ y, first, inverse, counts = Unique<{attributes}>(x) }}")


def expected(x, axis, ascending):
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if ascending else np.argsort(first)
    return [values.take(order, axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]]


@pytest.mark.parametrize("ascending", [0, 1])
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("int64", np.int64), ("bool", np.bool_)])
@given(shape=st.tuples(small_sizes, sizes))
@example(shape=(100, 130))
def test_elements(name, dtype, ascending, shape):
    x = noise(*shape, dtype=dtype)
    x = x.round(1) if name == "float" else x
    assert_same(unique(f"{name}[a, b]", f"sorted = {ascending}")(x), expected(x, None, ascending), 0)


@pytest.mark.parametrize(("axis", "ascending"), [(0, 1), (1, 0), (-1, 1)])
@given(count=sizes, others=st.lists(st.integers(1, 2), min_size=2, max_size=2))
def test_slices(axis, ascending, count, others):
    x = np.ascontiguousarray(np.moveaxis(noise(count, *others, dtype=np.int32) % 3 - 1, 0, axis))
    assert_same(unique("int32[a, b, c]", f"axis = {axis}, sorted = {ascending}")(x), expected(x, axis, ascending))


def test_empty_slices_are_all_equal():
    y, first, inverse, counts = unique("int32[a, b, c]", "axis = 0, sorted = 1")(np.zeros((3, 0, 2), np.int32))
    assert (y.shape, first.tolist(), inverse.tolist(), counts.tolist()) == ((1, 0, 2), [0], [0, 0, 0], [3])


def test_nans_are_one_value_and_so_are_the_zeros():
    x = np.float32([[np.nan, 0.0, np.inf, -0.0, -np.nan, -1]])
    assert_same(unique("float[a, b]", "sorted = 1")(x), expected(x, None, True))
    assert_same(unique("float[a, b]", "axis = 1")(x)[1:], expected(x, None, True)[1:])


def test_the_axis_must_exist():
    with pytest.raises(ShapeError, match="axis 2 is out of range for rank 2"):
        unique("float[a, b]", "axis = 2")
