"""Large products go to cuBLAS, and the same file runs without it."""

import ml_dtypes
import numpy as np
import pytest

import dynvm
from dynvm.bytecode import opcodes
from dynvm.targets.cuda.launching import blas
from dynvm.vm.observing import Observer
from tests.support import CUDA, assert_same, model, noise

LAYER = "g ({0}[b, n, 24] x) => ({0}[b, n, 40] y) {{ p = MatMul(x, w) q = Add(p, bias) y = Relu(q) }}"
STACKS = "g (double[b, n, k] x, double[b, k, m] w) => (double[b, n, m] y) { y = MatMul(x, w) }"
TWO = """g (float[?, 24] x, float[24, ?] w, float[?, 24] u, float[24, ?] v) => (float[?, ?] y, float[?, ?] z) {
    y = MatMul(x, w) z = MatMul(u, v) }"""
CHOSEN = """g (float[n, 24] x, bool[n] keep) => (float[?, 40] y, float[?, 40] z) {
    rows = Compress<axis = 0>(x, keep) y = MatMul(rows, w) z = MatMul(rows, v) }"""


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(blas, "_LARGE", {})
    monkeypatch.setattr(blas, "_LARGE_ON_TENSOR_CORES", 1)


def run(vm, feed):
    """The outputs, and how many products the library did."""
    seen = Observer(vm, [opcodes.MATMUL]).run(feed)
    assert not seen.error
    return seen.outputs, len(seen.events)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("float", np.float32, 1e-6), ("float16", np.float16, 2e-3), ("bfloat16", ml_dtypes.bfloat16, 2e-2)],
)
def test_a_layer_gives_the_same_either_way(name, dtype, tolerance, monkeypatch, tmp_path):
    w, bias, x = (noise(*shape).astype(dtype) for shape in [(24, 40), (40,), (2, 35, 24)])
    dynvm.compile(model(LAYER.format(name), w=w, bias=bias), "cuda").save(tmp_path / "m.dvm")
    expected = np.maximum(x.astype(float) @ w.astype(float) + bias.astype(float), 0)
    for setting, rows, products in ("1", 35, 1), ("1", 2, 0), ("0", 35, 0):
        monkeypatch.setenv("DYNVM_CUBLAS", setting)
        (y,), count = run(dynvm.VirtualMachine(dynvm.load(tmp_path / "m.dvm"), device=CUDA), {"x": x[:, :rows].copy()})
        assert count == products and y.dtype == dtype
        assert_same(y.astype(float), expected[:, :rows], tolerance)


def test_stacks_of_matrices():
    vm = dynvm.VirtualMachine(dynvm.compile(model(STACKS), "cuda"), device=CUDA)
    for left, right, depth in (3, 3, 5), (1, 1, 7), (3, 1, 5), (3, 3, 0), (0, 0, 2):
        x, w = noise(left, 33, depth, dtype=float), noise(right, depth, 9, dtype=float)
        outputs, count = run(vm, {"x": x, "w": w})
        assert count == (left == right and x.size > 0)
        assert_same(outputs, [x @ w], 1e-14)


def test_a_member_of_a_group_may_be_empty():
    vm, w = dynvm.VirtualMachine(dynvm.compile(model(TWO), "cuda"), device=CUDA), noise(24, 40)
    for u, v in (noise(33, 24), w[:, :0]), (noise(0, 24), w):
        outputs, count = run(vm, {"x": noise(35, 24), "w": w, "u": u, "v": v.copy()})
        assert count == 2
        assert_same(outputs, [noise(35, 24) @ w, u @ v])


def test_a_count_goes_to_the_library_only_once_the_host_has_it():
    w, v, x, keep = noise(24, 40), noise(24, 40, seed=1), noise(90, 24), np.arange(90) % 3 > 0
    executable = dynvm.compile(model(CHOSEN, w=w, v=v), "cuda")
    for limit in None, 1 << 20:
        vm = dynvm.VirtualMachine(executable, device=CUDA, memory_limit=limit)
        outputs, count = run(vm, {"x": x, "keep": keep})
        assert (count > 0) == bool(limit)
        assert_same(outputs, [x[keep] @ w, x[keep] @ v])
    assert "cuBLAS" in dynvm.profile(vm, {"x": x, "keep": keep}, seconds=0).table()
