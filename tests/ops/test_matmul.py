import functools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dynvm.errors import ShapeError
from tests.support import assert_same, compiled, machine, model, noise, sizes

DTYPES = {"float": np.float32, "double": np.float64, "int32": np.int32, "uint64": np.uint64}


def whole(*shape, dtype=np.float32, seed=0):
    """Whole numbers, whose products sum exactly in any order."""
    return noise(*shape, dtype=np.int8, seed=seed).astype(dtype)


def product(left, right, kind="float"):
    a, b = (f"{kind}[{', '.join('?' * rank)}]" for rank in (left, right))
    return compiled(f"g ({a} a, {b} b) => ({kind}[] y) {{ y = MatMul(a, b) }}")


@pytest.mark.parametrize("kind", DTYPES)
@given(m=sizes, k=sizes, n=sizes)
@example(m=3, k=0, n=5)
@example(m=300, k=70, n=100)
def test_matrices(kind, m, k, n):
    a, b = whole(m, k, dtype=DTYPES[kind]), whole(k, n, dtype=DTYPES[kind], seed=1)
    assert_same(product(2, 2, kind)(a, b), a @ b, 0)


def test_every_tail_of_rows_and_columns():
    for m in range(18):
        for n in range(67):
            a, b = whole(m, 3), whole(3, n)
            assert_same(product(2, 2)(a, b), a @ b, 0)


@pytest.mark.parametrize("dtype, kind", [(np.float32, "float"), (np.float64, "double")])
@pytest.mark.parametrize("k, n", [(0, 3), (3, 0), (1, 1), (5, 3), (7, 16), (33, 17), (2, 75)])
def test_constant_weights(dtype, kind, k, n):
    weights = whole(k, n, dtype=dtype)
    vm = machine(model(f"g ({kind}[b, m, k] a) => ({kind}[] y) {{ y = MatMul(a, w) }}", w=weights))
    for shape in [(1, m) for m in range(18)] + [(0, 3), (3, 5), (2, 131)]:
        a = whole(*shape, k, dtype=dtype)
        assert_same(vm(a), a @ weights, 0)


@pytest.mark.parametrize("left, right", [(1, 1), (1, 2), (2, 1), (1, 3), (3, 1), (2, 3), (3, 2), (4, 3), (4, 4)])
@given(m=sizes, k=sizes, n=sizes, data=st.data())
def test_vectors_and_stacks_broadcast(left, right, m, k, n, data):
    batch = data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    own = [[data.draw(st.sampled_from([size, 1])) for size in batch] for _ in range(2)]
    a, b = whole(*(*own[0], m, k)[-left:]), whole(*((*own[1], k, n)[-right:] if right > 1 else (k,)), seed=1)
    assert_same(product(left, right)(a, b), a @ b, 0)


@pytest.mark.parametrize("flip_a, flip_b", [(0, 0), (0, 1), (1, 0), (1, 1)])
@given(m=sizes, k=sizes, n=sizes, bias=st.tuples(st.booleans(), st.booleans()))
def test_gemm(flip_a, flip_b, m, k, n, bias):
    vm = compiled(f"""g (float[?, ?] a, float[?, ?] b, float[?, ?] c) => (float[] y) {{
        y = Gemm<transA = {flip_a}, transB = {flip_b}, alpha = 0.5, beta = 2.0>(a, b, c) }}""")
    a, b, c = whole(m, k), whole(k, n, seed=1), whole(m if bias[0] else 1, n if bias[1] else 1, seed=2)
    assert_same(vm(a.T if flip_a else a, b.T if flip_b else b, c), a @ b / 2 + 2 * c, 0)


@functools.cache
def layer():
    graph = """g (float[b, m, 9] x, float[b, m, 37] skip) => (float[] y, bool[] positive) {
        flipped = Transpose(w) h = MatMul(x, flipped) biased = Add(h, bias) active = Relu(biased) y = Sub(active, skip)
        again = MatMul(skip, w) positive = Greater(again, x) }"""
    return machine(model(graph, w=whole(37, 9), bias=whole(37)))


@given(b=st.integers(0, 3), m=sizes, spread=st.booleans())
def test_epilogues_may_broadcast_and_change_the_dtype(b, m, spread):
    x, skip, w = whole(b, m, 9), whole(b, 1 if spread else m, 37), whole(37, 9)
    assert_same(layer()(x, skip), [np.maximum(x @ w.T + whole(37), 0) - skip, skip @ w > x], 0)


@given(t=sizes, heads=st.integers(1, 3))
def test_attention_scores_read_their_operands_through_views(t, heads):
    vm = compiled("""g (float[1, t, h, 8] q) => (float[] y) {
        a = Transpose<perm = [0, 2, 1, 3]>(q) b = Transpose<perm = [0, 2, 3, 1]>(q) s = MatMul(a, b) y = Mul(s, s) }""")
    q = whole(1, t, heads, 8)
    assert_same(vm(q), np.einsum("bihd,bjhd->bhij", q, q) ** 2, 0)


def test_gemm_takes_a_stack_on_the_left():
    vm = compiled("g (float[s, k, m] a, float[k, n] b) => (float[] y) { y = Gemm<transA = 1>(a, b) }", 29)
    assert_same(vm(whole(2, 3, 4), whole(3, 5)), whole(2, 3, 4).swapaxes(1, 2) @ whole(3, 5), 0)


def test_inner_sizes_must_match():
    with pytest.raises(ShapeError, match=r"cannot multiply \[2, 3\] by \[1, 5\]: the inner sizes are 3 and 1"):
        product(2, 2)(noise(2, 3), noise(1, 5))


def test_the_bias_of_gemm_cannot_enlarge_the_result():
    vm = compiled("g (float[m, k] a, float[?, ?] c) => (float[] y) { y = Gemm<transB = 1>(a, a, c) }")
    with pytest.raises(ShapeError, match=r"cannot broadcast \[2, 2\] to \[1, 1\]"):
        vm(noise(1, 3), noise(2, 2))


def test_weights_too_deep_for_the_cache():
    weights = noise(20_001, 70)
    vm = machine(model("g (float[n, 20001] x) => (float[] y) { p = MatMul(x, w) y = Relu(p) }", w=weights))
    x = noise(300, 20_001, seed=1)
    expected = np.maximum(x.astype(np.float64) @ weights, 0)
    for rows in 0, 1, 3, 13, 300:
        np.testing.assert_allclose(vm(x[:rows]), expected[:rows], atol=1e-3)
    np.testing.assert_array_equal(vm(x[:3]), vm(x)[:3])
