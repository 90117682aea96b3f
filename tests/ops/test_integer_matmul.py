"""ONNX Runtime saturates this product on some processors, so NumPy is the judge."""

import numpy as np
import pytest
from hypothesis import given

import dynvm
from dynvm.compiler.pipeline import compile_function
from dynvm.cpu.detection import host
from dynvm.cpu.processor import Processor
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.targets.cpu.target import CpuTarget
from tests.support import assert_same, compiled, launches, machine, model, oracle, sizes

PAIRS = [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8"), ("int8", "uint8")]


def full_range(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape, dtype)


def exact(a, b, a_zero=0, b_zero=0):
    return ((a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)).astype(np.int32)


@pytest.mark.parametrize(("left", "right"), PAIRS)
@given(rows=sizes, depth=sizes, columns=sizes)
def test_run_time_operands_with_zero_points(left, right, rows, depth, columns):
    graph = f"""g ({left}[2, ?, ?] a, {right}[?, ?] b, {left} a_zero, {right}[?] b_zero) => (int32[2, ?, ?] y) {{
        y = MatMulInteger(a, b, a_zero, b_zero) }}"""
    operands = full_range(left, 2, rows, depth), full_range(right, depth, columns)
    zeros = full_range(left, 1).reshape(()), full_range(right, columns)
    assert_same(compiled(graph)(*operands, *zeros), exact(*operands, *zeros))


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (67, 50)])
def test_packed_weights(left, right, depth, columns):
    b = full_range(right, depth, columns)
    vm = machine(model(f"g ({left}[?, {depth}] a) => (int32[?, ?] y) {{ y = MatMulInteger(a, b) }}", b=b))
    for rows in 0, 1, 7, 200:
        assert_same(vm(a := full_range(left, rows, depth)), exact(a, b))


def test_a_zero_point_for_each_row():
    graph = "g (uint8[?, ?] a, int8[?, ?] b, uint8[?] zero) => (int32[?, ?] y) { y = MatMulInteger(a, b, zero) }"
    a, b, zero = full_range("uint8", 5, 9), full_range("int8", 9, 5), full_range("uint8", 5)
    assert_same(compiled(graph)(a, b, zero), exact(a, b, zero[:, None]))


@pytest.mark.parametrize("features", [None, "", "+avx,+avx2,+fma"])
def test_extremes_do_not_saturate_on_any_processor(features):
    target = host() if features is None else Processor(host().triple, "x86-64", features)
    if features is not None and not (host().is_x86 and target.runs_on(host())):
        pytest.skip("this processor cannot run that code")
    b = np.tile(np.int8([-128, 127]), (256, 20))
    proto = model("g (uint8[?, 256] a) => (int32[?, ?] y) { y = MatMulInteger(a, b) }", b=b)
    a = np.vstack([np.full((3, 256), 255, np.uint8), full_range("uint8", 8, 256)])
    assert_same(dynvm.VirtualMachine(compile_function(import_onnx(proto), CpuTarget(target)))(a), exact(a, b))


def test_dynamic_quantisation_scales_in_the_epilogue():
    graph = """g (float[?, 32] x) => (float[?, 20] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, b, zero)
        real = Cast<to = 1>(sums)
        y = Mul(real, scale)
    }"""
    b, x = full_range("int8", 32, 20), np.random.default_rng(0).standard_normal((9, 32), np.float32)
    executable = dynvm.compile(model(graph, b=b))
    scale = (x.max() - x.min()) / np.float32(255)
    zero = np.rint(-x.min() / scale)
    q = np.clip(np.rint(x / scale) + zero, 0, 255)
    np.testing.assert_array_equal(
        dynvm.VirtualMachine(executable)(x), exact(q, b, int(zero)).astype(np.float32) * scale
    )
    assert "packed_mat_mul" in launches(executable)[-1]


def test_requantised_product():
    graph = """g (uint8[?, 9] a) => (uint8[?, 5] y)
        <float s = {0.02}, uint8 z = {120}, float t = {0.01}, uint8 w = {3}, float u = {0.05}> {
        y = QLinearMatMul(a, s, z, b, t, w, u, z) }"""
    proto, feed = model(graph, b=full_range("uint8", 9, 5) // 8), {"a": full_range("uint8", 40, 9)}
    assert_same(machine(proto).run(feed), oracle(proto)(feed))
