"""A model in 16-bit floats keeps its tensor cores, and no activation overflows on the way to them."""

import numpy as np
import pytest

from dynvm.compiler import pipeline
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.ir.dtypes import BY_NAME, float16, float32
from dynvm.ir.graph import all_nodes
from dynvm.targets.cuda.target import CudaTarget
from tests.support import CUDA, machine, model, noise


def operators(proto):
    function = pipeline.optimise(import_onnx(proto), pipeline.passes(CudaTarget()))
    return [node.op for node in all_nodes(function.body)]


def operand_types(ops):
    """Of each product and attention."""
    kernels = [op for op in ops if hasattr(op, "arithmetic") or getattr(op, "title", "") == "tiled_attention"]
    return [op.arithmetic.operand if hasattr(op, "arithmetic") else op.stored for op in kernels]


def is_scaled(ops):
    return any(getattr(op, "title", "") == "reinterpret" for op in ops)


def assert_each_close(actual, expected):
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=3e-3)


def test_rows_beyond_the_range_of_float16_pass_through_a_product():
    w, x = abs(noise(32, 8, dtype=np.float16)), abs(noise(4, 32, dtype=np.float16)) + np.float16(1)
    x[1], x[2, 3] = x[1] * 1000, np.inf
    proto = model("g (float16[n, 32] x) => (float16[n, 8] y) { s = Mul(x, x)  p = MatMul(s, w)  y = Sqrt(p) }", w=w)
    assert operand_types(operators(proto)) == [float16]
    assert_each_close(machine(proto, CUDA)(x), np.sqrt(np.float64(x) ** 2 @ w))


def test_an_image_beyond_the_range_of_float16_passes_through_a_convolution():
    w, x = abs(noise(4, 8, 1, dtype=np.float16)), abs(noise(2, 8, 5, dtype=np.float16)) + np.float16(1)
    x[1] *= 1000
    graph = "g (float16[2, 8, 5] x) => (float16[2, 4, 5] y) { s = Mul(x, x)  p = Conv(s, w)  y = Sqrt(p) }"
    assert operand_types(operators(model(graph, w=w))) == [float16]
    assert_each_close(machine(model(graph, w=w), CUDA)(x), np.sqrt(w[..., 0] @ np.float64(x) ** 2))


@pytest.mark.parametrize(
    ("name", "first", "gain", "attends_in", "scales"),
    [
        ("float16", "LayerNormalization(x, gain)", 1, "float16", False),
        ("float16", "Mul(normal, gain)", 1, "float16", False),
        ("float16", "Mul(normal, gain)", 5000, "float32", True),
        ("float16", "Mul(x, x)", 1, "float32", True),
        ("bfloat16", "Mul(x, x)", 1, "bfloat16", False),
    ],
)
def test_an_operand_is_simply_rounded_only_if_its_range_is_proved(name, first, gain, attends_in, scales):
    graph = f"""g ({name}[2, n, 32] x) => ({name}[2, n, 32] y) {{
        squares = Mul(x, x)  mean = ReduceMean(squares, last)  root = Sqrt(mean)  normal = Div(x, root)
        h = {first}  q = MatMul(h, w)  k = Transpose<perm = [0, 2, 1]>(q)
        raw = MatMul(q, k)  p = Softmax(raw)  mixed = MatMul(p, q)  y = MatMul(mixed, w) }}"""
    half = BY_NAME[name]
    weights = {"w": noise(32, 32).astype(half.numpy), "gain": np.full(32, gain, half.numpy), "last": np.int64([-1])}
    ops = operators(model(graph, **weights))
    assert operand_types(ops) == [half, BY_NAME[attends_in], half]
    assert is_scaled(ops) == scales


def test_a_product_that_is_declared_in_float32_stays_so():
    graph = """g (float16[n, 32] x) => (float[n, 8] y) {
        t = Tanh(x)  a = Cast<to = 1>(t)  b = Cast<to = 1>(w)  y = MatMul(a, b) }"""
    assert operand_types(operators(model(graph, w=noise(32, 8, dtype=np.float16)))) == [float32]
