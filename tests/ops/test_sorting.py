import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynvm
from dynvm.compiler.pipeline import compile_function
from dynvm.errors import ShapeError
from dynvm.ir import dtypes
from dynvm.ir.graph import Function, TensorType, Value
from dynvm.ir.sizes import Symbol
from dynvm.ops import sorting
from dynvm.ops.builder import Builder, Tensor
from dynvm.targets.cpu.target import CpuTarget
from tests.support import assert_same, compiled, noise, sizes, small_sizes

DTYPES = {"float": "float32", "double": "float64"} | {
    f"{u}int{n}": f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)
}
# Repeated extraction; then ranking by pairs and the radix sort, each without and with a threshold.
LENGTHS = [(1, 1), (8, 2), (60, 16), (100, 50), (192, 192), (193, 193), (700, 300), (3000, 1), (3000, 40), (5000, 500)]


def top_k(kind="float", axis=-1, largest=1):
    return compiled(f"""g ({kind}[a, b] x, int64[1] k) => ({kind}[] values, int64[] indices) {{
        values, indices = TopK<axis = {axis}, largest = {largest}>(x, k) }}""")


def ordered(x, k, axis=-1, largest=True):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    indices = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return [np.take_along_axis(x, indices, axis), indices]


def awkward_rows(n, dtype):
    """Rows of any bits, of ties, of extremes, of one value, and in order both ways."""
    rng, dtype = np.random.default_rng(n), np.dtype(dtype)
    if dtype.kind == "f":
        spread, special = noise(n, dtype=dtype), np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], dtype)
    else:
        info = np.iinfo(dtype)
        spread, special = rng.integers(info.min, info.max, n, dtype), np.array([info.min, info.max, 0], dtype)
    ties, same = rng.integers(0, 9, n).astype(dtype), [np.full(n, value) for value in special]
    return np.stack([spread, ties, rng.choice(special, n), np.sort(spread), np.sort(spread)[::-1], *same])


@pytest.mark.parametrize(
    "kind, largest", [(kind, 1) for kind in DTYPES] + [(k, 0) for k in ("float", "int64", "uint8")]
)
def test_each_algorithm_is_stable_and_ranks_nan_highest(kind, largest):
    for n, k in LENGTHS:
        x = awkward_rows(n, DTYPES[kind])
        assert_same(top_k(kind, largest=largest)(x, np.array([k])), ordered(x, k, largest=largest), 0)


@pytest.mark.parametrize("axis", [0, -1])
@given(shape=st.tuples(sizes, sizes), data=st.data())
def test_k_goes_from_zero_to_the_whole_axis(axis, shape, data):
    x, k = noise(*shape).round(1), data.draw(st.integers(0, shape[axis]))
    assert_same(top_k(axis=axis)(x, np.array([k])), ordered(x, k, axis), 0)


@pytest.mark.parametrize("k", [-1, 4])
def test_k_must_fit_the_axis(k):
    with pytest.raises(ShapeError, match=f"topk cannot take k = {k} from an axis of size 3"):
        top_k()(noise(2, 3), np.array([k]))


@functools.cache
def sort(axis, descending):
    shape, builder = (Symbol("a"), Symbol("b")), Builder()
    x = Value(TensorType(dtypes.float32, shape), "x")
    with builder.active():
        body = builder.block(list(sorting.sort(Tensor(x), axis, descending)), (x,), shape)
    return dynvm.VirtualMachine(compile_function(Function(body, ("values", "indices")), CpuTarget()), threads=2)


@pytest.mark.parametrize("axis, descending", [(0, True), (-1, False)])
@given(shape=st.tuples(small_sizes, sizes | st.just(1000)))
def test_sort(axis, descending, shape):
    x = noise(*shape).round(1)
    assert_same(sort(axis, descending)(x), ordered(x, shape[axis], axis, descending), 0)
