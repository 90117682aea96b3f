"""However a model spells attention, it is one kernel on the CPU. So is GELU, with its cheaper step."""

import numpy as np
import pytest

import dynvm
from tests.support import assert_same, launches, model, noise, oracle

# Queries and keys: one query alone, a few, part of a panel, and several panels.
SIZES = (1, 1), (3, 20), (9, 9), (70, 41), (530, 7)


def one_kernel(proto):
    executable = dynvm.compile(proto)
    (title,) = launches(executable)
    return title, dynvm.VirtualMachine(executable)


def attention_kernel(proto):
    title, vm = one_kernel(proto)
    assert title.endswith("attention")
    return vm


def spelled(middle, batch="2, ", dtype="float", opset=18):
    """Two products with `middle` between them, which goes from `raw` to `p`."""
    return model(
        f"""g ({dtype}[{batch}s, 8] q, {dtype}[{batch}8, t] k, {dtype}[{batch}t, 5] v) => ({dtype}[{batch}s, 5] y)
        <int64[1] last = {{-1}}, int64 zero = {{0}}, int64 one = {{1}}, float never = {{-inf}}, float three = {{3}}> {{
        raw = MatMul(q, k) {middle} y = MatMul(p, v) }}""",
        opset,
    )


def feed_for(rows, keys, batch=(2,), dtype=np.float32):
    shapes = {"q": (rows, 8), "k": (8, keys), "v": (keys, 5)}
    return {name: noise(*batch, *shape, dtype=dtype) for name, shape in shapes.items()}


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


POSITIONS = "size = Shape(raw) rows = Gather(size, one) keys = Gather(size, last) count = Squeeze(keys)"
MIDDLES = {
    "softmax in five steps": """scores = Div(raw, three) peak = ReduceMax(scores, last) lower = Sub(scores, peak)
        powers = Exp(lower) total = ReduceSum(powers, last) p = Div(powers, total)""",
    "axes dropped and put back": """peak = ReduceMax<keepdims = 0>(raw, last) peaks = Unsqueeze(peak, last)
        lower = Sub(raw, peaks) powers = Exp(lower) total = ReduceSum(powers, last) inverse = Reciprocal(total)
        p = Mul(inverse, powers)""",
    "causal by ranges": f"""{POSITIONS} i = Range(zero, rows, one) j = Range(zero, count, one)
        column = Unsqueeze(i, last) seen = LessOrEqual(j, column) scores = Where(seen, raw, never)
        p = Softmax(scores)""",
    "causal by a triangle": """size = Shape<start = 1>(raw) hidden = Expand(never, size) mask = Trilu(hidden, one)
        scores = Add(raw, mask) p = Softmax(scores)""",
}


@pytest.mark.parametrize("name", MIDDLES)
def test_a_spelled_out_softmax_or_causal_mask(name):
    proto = spelled(MIDDLES[name])
    vm, expected = attention_kernel(proto), oracle(proto)
    for rows, keys in SIZES:
        assert_same(vm.run(feed_for(rows, keys)), expected(feed_for(rows, keys)))


def test_rank_2():
    proto = spelled("p = Softmax(raw)", batch="")
    vm, expected = attention_kernel(proto), oracle(proto)
    for rows, keys in SIZES:
        assert_same(vm.run(feed_for(rows, keys, ())), expected(feed_for(rows, keys, ())))


@pytest.mark.parametrize(
    "middle",
    ["p = Softmax(raw)", "wide = Cast<to = 1>(raw) weights = Softmax(wide) p = Cast<to = 10>(weights)"],
    ids=["throughout", "with a softmax in float32"],
)
def test_float16(middle):
    vm = attention_kernel(spelled(middle, dtype="float16"))
    for rows, keys in SIZES:
        feed = feed_for(rows, keys, dtype=np.float16)
        q, k, v = (x.astype(np.float64) for x in feed.values())
        assert_same(vm.run(feed), [(softmax(q @ k) @ v).astype(np.float16)], 2e-3)


def test_weights_are_rounded_if_the_model_asks():
    vm = attention_kernel(spelled("exact = Softmax(raw) half = Cast<to = 10>(exact) p = Cast<to = 1>(half)"))
    for rows in 1, 9:
        q, k, v = np.zeros((2, rows, 8), np.float32), noise(2, 8, 3), noise(2, 3, 5)
        assert_same(vm(q, k, v), np.full((rows, 3), np.float16(1 / 3), np.float32) @ v, 1e-6)


def test_the_operator_with_grouped_heads_a_cap_and_a_causal_mask():
    graph = """g (float[b, s, 32] q, float[b, s, 16] k, float[b, s, 16] v) => (float[b, s, 32] y) {
        y = Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1, softcap = 2.0>(q, k, v) }"""
    vm, expected = attention_kernel(model(graph, 23)), oracle(model(graph, 23))
    for rows, _ in SIZES:
        feed = {"q": noise(2, rows, 32), "k": noise(2, rows, 16), "v": noise(2, rows, 16, seed=1)}
        assert_same(vm.run(feed), expected(feed))


@pytest.mark.parametrize("inner", ["Div(x, root)", "Mul(x, inverse)", "Mul(inverse, x)"])
@pytest.mark.parametrize(
    "outer",
    [
        "step = Add(e, one) whole = Mul(x, step) y = Mul(whole, half)",
        "step = Add(one, e) part = Mul(half, x) y = Mul(step, part)",
    ],
)
def test_gelu_with_its_constants_on_either_side(inner, outer):
    proto = model(f"""g (float[n] x) => (float[n] y)
        <float root = {{1.4142135}}, float inverse = {{0.70710678}}, float one = {{1}}, float half = {{0.5}}> {{
        s = {inner} e = Erf(s) {outer} }}""")
    title, vm = one_kernel(proto)
    assert "erf_plus_one" in title
    assert_same(vm.run({"x": noise(100)}), oracle(proto)({"x": noise(100)}), 1e-6)
