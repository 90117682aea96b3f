"""CUDA's kernels for fused formulas, in which a thread holds several elements or part of a row in registers."""

import numpy as np
import pytest

import dynvm
from dynvm import DataError
from dynvm.bytecode.executable import program_of
from dynvm.gpu.cuda.assembler import assemble
from tests.gpu.foreign import Foreign
from tests.support import CUDA, assert_same, model, noise, oracle


def one_kernel(graph, **weights):
    """A VM for a model that is one kernel, and its PTX."""
    executable = dynvm.compile(model(graph, **weights), target="cuda")
    (kernel,) = program_of(executable).kernels
    assert "held" in kernel.source and assemble(kernel.machine_code, "sm_90").stack_bytes == 0
    return dynvm.VirtualMachine(executable, device=CUDA), kernel.machine_code


def test_a_flat_formula_moves_vectors_wherever_it_can():
    vm, ptx = one_kernel("g (float16[n] x, float16[m] z) => (float16[n] y) { y = Sub(x, z) }")
    assert ptx.count(b"ld.global.v4") == 2 and ptx.count(b"st.global.v4") == 1
    for n, m in (0, 0), (1, 1), (7, 7), (8, 1), (1, 9), (2051, 2051):
        x, z = noise(n, dtype=np.float16), noise(m, dtype=np.float16, seed=1)
        np.testing.assert_array_equal(vm(x, z), x - z, strict=True)
    np.testing.assert_array_equal(vm(x, Foreign(z)).numpy(), x - z)  # which is not aligned


def test_a_run_may_mix_dtypes_of_any_width():
    graph = """g (int8[n, 8] x, bool[n, 8] on, double[8] floor) => (int8[n, 8] y) {
        wide = Cast<to = 11>(x) high = Less(floor, wide) both = And(on, high) less = Neg(x)
        y = Where(both, x, less) }"""
    vm, _ = one_kernel(graph)
    x, on, floor = noise(37, 8, dtype=np.int8), noise(37, 8, dtype=bool), noise(8, dtype=np.float64) * 9
    assert_same(vm(x, on, floor), np.where(on & (floor < x), x, -x))


def test_lines_of_any_length_share_their_divisions():
    vm, _ = one_kernel("g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Mul(x, gain) }", gain=noise(3, 1, 1))
    for shape in (0, 3, 2, 2), (2, 3, 0, 2), (2, 3, 1, 1), (1, 3, 2, 3), (2, 3, 17, 19):
        assert_same(vm(noise(*shape)), noise(*shape) * noise(3, 1, 1))


def test_a_gather_checks_each_index_before_it_loads():
    vm, _ = one_kernel("g (float[m] x, int64[n] at) => (float[n] y) { y = Gather(x, at) }")
    at = noise(301, dtype=np.int64)
    assert_same(vm(noise(20), at), noise(20)[at])
    for length, index in (20, 1 << 40), (0, 0):
        with pytest.raises(DataError, match=f"index {index} is out of range"):
            vm(noise(length), np.where(np.arange(301) == 299, index, at) * min(length, 1))


@pytest.mark.parametrize("length", [6, 600], ids=["two lanes", "a block"])
def test_a_softmax_computes_each_element_of_its_row_once(length):
    graph = (
        f"g (float[n, {length}] x, float[m, {length}] z) => (float[n, {length}] y) {{ s = Add(x, z) y = Softmax(s) }}"
    )
    (vm, ptx), expected = one_kernel(graph), oracle(model(graph))
    assert ptx.count(b"ex2.approx") == {6: 4, 600: 12}[length]  # the elements of one thread
    for n, m in (0, 0), (1, 1), (67 if length == 6 else 3, 1):
        x, z = noise(n, length), noise(m, length, seed=1)
        x[1:2, -1], x[2:3, 0] = np.nan, -np.inf
        assert_same([vm(x, z)], expected({"x": x, "z": z}))
    assert_same([vm(Foreign(x), z).numpy()], expected({"x": x, "z": z}))


def test_a_few_lanes_find_the_first_maximum_of_a_short_row():
    vm, ptx = one_kernel("g (float[n, 80] x) => (int64[n] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }")
    x = noise(35, 80).round()
    x[3, 50], x[4, :], x[5, 79] = np.nan, -np.inf, 9
    assert b"ld.global.v4" in ptx
    assert_same(vm(x), x.argmax(1))
    if costs := dynvm.profile(vm, {"x": x[:32]}).kernels[0].costs:  # which only the emulator counts
        assert costs.sectors == costs.least_sectors < 1.5 * x[:32].nbytes / 32
