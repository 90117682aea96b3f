import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dynvm.errors import ModelError, ShapeError
from tests.support import assert_same, compiled, model, noise, oracle, sizes, small_sizes

DTYPES = ["int8", "uint8", "int16", "uint16", "int32"]
# The attributes; the declared shape of the scale; its shape for a matrix; and how it then meets that matrix.
GRAINS = {
    "tensor": ("axis = 1", "", lambda a, b: (), lambda s, a, b: s),
    "rows": ("axis = 0", "[k]", lambda a, b: (a,), lambda s, a, b: s[:, None]),
    "columns": ("axis = -1", "[k]", lambda a, b: (b,), lambda s, a, b: s),
    "blocks": (
        "axis = 1, block_size = 4",
        "[k, l]",
        lambda a, b: (a, -(-b // 4)),
        lambda s, a, b: s.repeat(4, 1)[:, :b],
    ),
}
CASES = [(dtype, "tensor") for dtype in DTYPES] + [("int8", "rows"), ("uint8", "columns"), ("int16", "blocks")]
DYNAMIC = "g (float[a, b] x) => (uint8[] q, float[] s, uint8[] z) { q, s, z = DynamicQuantizeLinear(x) }"


def round_trip(dtype, grain):
    attributes, declared, *_ = GRAINS[grain]
    graph = f"""g (float[a, b] x, float{declared} s, {dtype}{declared} z) => ({dtype}[] q, float[] y) {{
        q = QuantizeLinear<{attributes}>(x, s, z) y = DequantizeLinear<{attributes}>(q, s, z) }}"""
    return compiled(graph, 21)


@pytest.mark.parametrize(("dtype", "grain"), CASES)
@given(shape=st.tuples(small_sizes, sizes), spread=st.sampled_from([3, 100, 1e5, 1e10]))
def test_bit_for_bit(dtype, grain, shape, spread):
    *_, shaped, met = GRAINS[grain]
    scale, zero = np.asarray(abs(noise(*shaped(*shape))) + np.float32(0.1)), noise(*shaped(*shape), dtype=dtype)
    s, z, limits = met(scale, *shape), met(zero, *shape), np.iinfo(dtype)
    x = ((noise(*shape) * spread).round() / 2 * s).astype(np.float32)  # near ties, where a reciprocal would go wrong
    q = np.clip(np.rint(x / s).astype(np.float64) + z, limits.min, limits.max).astype(dtype)
    y = (q.astype(np.int64) - z).astype(np.float32) * s
    assert_same(round_trip(dtype, grain)(x, scale, zero), [q, y], 0)


def test_no_zero_point():
    graph = """g (float[n] x, float s) => (uint8[] u, int8[] i, float[] y) {
        u = QuantizeLinear(x, s) i = QuantizeLinear<output_dtype = 3>(x, s) y = DequantizeLinear(i, s) }"""
    outputs = compiled(graph, 21)(np.float32([-np.inf, -3, 1, 5, np.inf]), np.float32(2))
    assert [each.tolist() for each in outputs] == [[0, 0, 0, 2, 255], [-128, -2, 0, 2, 127], [-256, -4, 0, 4, 254]]


@given(shape=st.tuples(small_sizes, sizes), shift=st.sampled_from([0, -9, 9]), scale=st.sampled_from([0, 1, 1e-3]))
def test_dynamic_quantisation(shape, shift, scale):
    x = (noise(*shape) + shift) * np.float32(scale)
    assert_same(compiled(DYNAMIC)(x), oracle(model(DYNAMIC))({"x": x}), 0)


def test_errors():
    with pytest.raises(ShapeError, match="one for each entry of axis 0"):
        round_trip("int8", "rows")(noise(1, 3), np.ones(3, np.float32), np.zeros(3, np.int8))
    with pytest.raises(ShapeError, match=r"the scale is \[2, 1\], but an input of \[2, 5\] needs \[2, 2\]"):
        round_trip("int16", "blocks")(noise(2, 5), np.ones((2, 1), np.float32), np.zeros((2, 1), np.int16))
    with pytest.raises(ModelError, match="output_dtype is int8, but the zero point is uint8"):
        compiled("g (float x, float s, uint8 z) => (int8 q) { q = QuantizeLinear<output_dtype = 3>(x, s, z) }", 21)


@pytest.mark.parametrize("at", [0, 8191, 8192, 40_006])
def test_the_dynamic_range_is_found_wherever_its_ends_lie(at):
    x = noise(1, 40_007)
    x[0, at], x[0, at - 1] = 11.75, -20.125
    _, scale, zero = compiled(DYNAMIC)(x)
    assert (scale, zero) == (0.125, 161)
