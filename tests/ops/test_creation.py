import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm.errors import DynvmError, ShapeError
from tests.support import assert_same, compiled, machine, model, small_sizes

DTYPES = {"float": np.float32, "double": np.float64, "int16": np.int16, "int32": np.int32, "int64": np.int64}


def arange(kind):
    return compiled(f"g ({kind} start, {kind} stop, {kind} step) => ({kind}[] y) {{ y = Range(start, stop, step) }}")


@pytest.mark.parametrize("kind", DTYPES)
@given(start=st.integers(-40, 40), stop=st.integers(-40, 40), step=st.integers(-7, 7).filter(bool))
def test_range(kind, start, stop, step):
    limits = np.array([start, stop, step], DTYPES[kind])
    limits = limits / 4 if limits.dtype.kind == "f" else limits
    assert_same(arange(kind)(*limits), np.arange(*limits, dtype=limits.dtype), 0)


def test_a_range_may_span_more_than_its_dtype_holds():
    assert_same(arange("int16")(*np.int16([-30000, 30000, 7000])), np.arange(-30000, 30000, 7000).astype(np.int16))


def test_a_range_of_constants_or_sizes():
    graph = "g (float[n] x) => (int64[] y, float[] z) { n = Size(x) y = Range(n, zero, down) z = Range(a, b, c) }"
    vm = machine(model(graph, zero=0, down=-2, a=np.float32(1), b=np.float32(2), c=np.float32(0.3)))
    for n in range(5):
        assert_same(vm(np.zeros(n, np.float32)), [np.arange(n, 0, -2), np.float32([1, 1.3, 1.6, 1.9])])


@pytest.mark.parametrize(
    "kind, limits, message",
    [
        ("int64", [0, 5, 0], "the step of a range cannot be 0"),
        ("float", [0, 5, 0], "the step of a range cannot be 0"),
        ("float", [0, np.inf, 1], "infinite, not a number, or too large"),
        ("float", [np.nan, 1, 1], "infinite, not a number, or too large"),
        ("int64", [0, 2**63 - 1, 2**62], "must lie within"),
    ],
)
def test_impossible_ranges_are_refused(kind, limits, message):
    limits = np.array(limits, DTYPES[kind])
    with pytest.raises(DynvmError, match=message):
        arange(kind)(*limits)
    with pytest.raises(DynvmError, match=message):
        machine(model("g () => (float[] y) { y = Range(a, b, c) }", **dict(zip("abc", limits)))).run({})


def filled():
    return compiled("g (int64[2] shape) => (int32[] y) { y = ConstantOfShape<value = int32[1] {7}>(shape) }")


@given(shape=st.tuples(small_sizes, small_sizes))
def test_constant_of_shape(shape):
    assert_same(filled()(np.array(shape)), np.full(shape, 7, np.int32))


def test_a_negative_size_is_refused():
    with pytest.raises(ShapeError, match=r"cannot expand to \[2, -1\]: a size is negative"):
        filled()(np.array([2, -1]))


@pytest.mark.parametrize("shape", [(2**32, 2**32), (2**31, 2**31), (2**62, 4), (2**40, 2**10)])
def test_a_size_beyond_all_memory_is_an_error(shape):
    with pytest.raises(DynvmError, match=r"memory|too large"):
        filled()(np.array(shape))
