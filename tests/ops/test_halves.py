"""In an ONNX model, 16-bit floats stay in float32 from node to node."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import assert_same, machine, model, oracle

X = np.float16([300, 1.001, -3, 512])  # whose squares overflow, or need more bits than float16 has
BETWEEN = {
    "nothing": "r = Identity(m)",
    "moves": """both = Concat<axis = 0>(m, x)  turned = Transpose(both)  at = Constant<value_ints = [0, 1, 2, 3]>()
        picked = Gather(turned, at)  r = Where(yes, picked, x)""",
    "a cast that changes nothing": "r = Cast<to = 10>(m)",
    "a branch": """r = If(yes) <then_branch = a () => (float16[?] p) { p = Abs(m) },
        else_branch = b () => (float16[?] q) { q = Identity(x) }>""",
    "a loop's state": """r = Loop(twice, "", m) <body = b (int64 i, bool c, float16[?] s) => (bool d, float16[?] t) {
        d = Identity(c)  t = Neg(s) }>""",
    "a scan": "r = Scan<num_scan_inputs = 1, body = b (float16 e) => (float16 p) { p = Mul(e, e) }>(x)",
    "a function": "r = local.square(x)",
}


@pytest.mark.parametrize("between", BETWEEN)
def test_a_value_is_unrounded_after(between):
    graph = f"""g (float16[n] x, bool yes, int64 twice) => (float16[?] y, float16[?] m) {{
        m = Mul(x, x)  {BETWEEN[between]}  y = Sqrt(r) }}
        <domain: "local", opset_import: ["": 18]> square (a) => (b) {{ b = Mul(a, a) }}"""
    y, m = machine(model(graph))(X, True, 2)
    assert_same(y, abs(X), 0)
    with np.errstate(over="ignore"):
        assert_same(m, X * X, 0)


def test_a_norm_and_a_mask_give_what_onnx_runtime_gives():
    graph = """g (float16[n] x, float16[n] mask) => (float16[n] normal, float16[n] weights) {
        p = Pow(x, two)  m = ReduceMean(p)  s = Sqrt(m)  normal = Div(x, s)
        masked = Sub(mask, p)  weights = Softmax(masked) }"""
    proto, feed = model(graph, two=np.float16(2)), {"x": X + np.float16(10), "mask": np.full(4, -65504, np.float16)}
    assert_same(machine(proto).run(feed), oracle(proto)(feed), 1e-3)


def test_bfloat16_keeps_its_low_bits():
    x, big = (np.array([value], ml_dtypes.bfloat16) for value in (3, 4096))
    graph = "g (bfloat16[n] x, bfloat16[n] big) => (bfloat16[n] y) { s = Add(x, big)  y = Sub(s, big) }"
    assert machine(model(graph))(x, big) == x


def test_a_cast_and_a_reader_of_bits_get_the_rounded_value():
    graph = """g (float16[n] x) => (float[n] y, uint16[n] bits, float[n] eighth) {
        m = Mul(x, x)  wide = Cast<to = 1>(m)  half = Cast<to = 10>(wide)  root = Sqrt(half)  y = Cast<to = 1>(root)
        bits = BitCast<to = 4>(m)  small = Cast<to = 19, saturate = 0>(m)  eighth = Cast<to = 1>(small) }"""
    y, bits, eighth = machine(model(graph, 26))(X)
    with np.errstate(over="ignore"):
        assert_same(y, np.sqrt(np.float32(X * X)))
        assert_same(bits, (X * X).view(np.uint16))
    assert_same(eighth, np.square(X, dtype=np.float32).astype(ml_dtypes.float8_e5m2).astype(np.float32), 0)
