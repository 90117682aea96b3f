"""Matrix products and convolutions on a GPU. Each model is compiled once, and run at sizes that reach each way."""

import re

import ml_dtypes
import numpy as np
import pytest

import dynvm
from dynvm.bytecode.executable import program_of
from dynvm.gpu.cuda.assembler import assemble
from tests.gpu.foreign import Foreign
from tests.support import CUDA, GPU, assert_same, machine, model, noise, oracle, single_node

ROWS = 0, 1, 11, 70  # none, part of a patch, two patches, and more than a tile
TYPES = {np.float32: "float", np.float16: "float16"}


def exact(x):
    return np.asarray(x).astype(np.float64)


def assert_rounded(actual, expected, dtype):
    assert actual.dtype == dtype
    assert_same(exact(actual), expected, max(2 * float(ml_dtypes.finfo(dtype).eps), 1e-5))


def products_of(executable):
    """Its other kernels may be epilogues for where cuBLAS multiplies."""
    return [kernel for kernel in program_of(executable).kernels if re.search("mat_mul|conv", kernel.title)]


def one_kernel(proto, on_tensor_cores):
    """A VM for a model that is one product, and the bytes of its weights."""
    executable = dynvm.compile(proto, target="cuda")
    (kernel,) = products_of(executable)
    assert (b"mma.sync" in kernel.machine_code) == on_tensor_cores
    code = assemble(kernel.machine_code, "sm_90")
    assert code.spill_bytes == code.stack_bytes == 0
    return dynvm.VirtualMachine(executable, device=CUDA), len(program_of(executable).weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_layer_is_one_kernel_for_any_number_of_rows(dtype):
    w, bias, kind = noise(328, 75, dtype=dtype), noise(75, dtype=dtype), TYPES[dtype]
    graph = f"g ({kind}[?, 328] x) => ({kind}[?, ?] y) {{ y = Gemm(x, w, bias) }}"
    vm, stored = one_kernel(model(graph, w=w, bias=bias), dtype is np.float16)
    assert stored < 1.1 * w.nbytes
    for rows in ROWS:
        x = noise(rows, 328, dtype=dtype)
        x[3:4, -1] = np.nan  # which must reach no other row
        assert_rounded(vm(x), exact(x) @ exact(w) + exact(bias), dtype)
        if rows:
            np.testing.assert_array_equal(vm(Foreign(x)).numpy(), vm(x))  # which is not aligned
    if costs := dynvm.profile(vm, {"x": x}).kernels[0].costs:  # which only the emulator counts
        assert costs.sectors < 1.2 * costs.least_sectors and costs.bank_conflicts < 0.02 * costs.wavefronts


def test_bfloat16_weights_stay_narrow():
    x, w = (noise(*shape).astype(ml_dtypes.bfloat16) for shape in ((3, 40), (40, 24)))
    vm, stored = one_kernel(model("g (bfloat16[3, 40] x) => (bfloat16[3, 24] y) { y = MatMul(x, w) }", w=w), True)
    assert stored == w.nbytes
    assert_rounded(vm(x), exact(x) @ exact(w), ml_dtypes.bfloat16)


def test_bytes_are_multiplied_exactly_on_tensor_cores():
    rng = np.random.default_rng(0)
    w = rng.integers(-128, 128, (272, 75), np.int8)
    vm, _ = one_kernel(model("g (uint8[?, 272] x) => (int32[?, ?] y) { y = MatMulInteger(x, w) }", w=w), True)
    for rows in ROWS:
        x = rng.integers(0, 256, (rows, 272), np.uint8)
        assert_same(vm(x), x.astype(np.int32) @ w.astype(np.int32))


def test_operands_of_unknown_sizes_are_read_by_the_element():
    dtype = np.float16
    proto, feed = single_node("MatMul", [noise(1, 1, 1, dtype=dtype)] * 2)
    vm = machine(proto, CUDA)
    for stacks, rows, depth, columns in ((2, 2), 3, 141, 9), ((1, 2), 35, 67, 66), ((1, 1), 2, 0, 2), ((1, 1), 9, 0, 2):
        a, b = noise(stacks[0], rows, depth, dtype=dtype), noise(stacks[1], depth, columns, dtype=dtype)
        assert_rounded(vm.run(feed([a, b]))[0], exact(a) @ exact(b), dtype)
    for rows, depth in (1, 300_001), (9, 20_001):  # several blocks, of equal terms that would make one total drift
        a, b = np.full((1, rows, depth), 0.1, dtype), np.ones((1, depth, 1), dtype)
        assert_rounded(vm.run(feed([a, b]))[0], exact(a) @ exact(b), dtype)


def test_a_float16_convolution_uses_tensor_cores():
    channels, groups = 16, 2
    x, w = noise(2, 7, 6, channels, dtype=np.float16), noise(36, channels // groups, 3, 3, dtype=np.float16)
    graph = f"""g (T[?, ?, ?, {channels}] x) => (T[?, ?, ?, ?] y) {{
        planes = Transpose<perm = [0, 3, 1, 2]>(x)  made = Conv<pads = [1, 1, 1, 1], group = {groups}>(planes, w)
        y = Transpose<perm = [0, 2, 3, 1]>(made) }}"""
    vm, _ = one_kernel(model(graph.replace("T[", "float16["), w=w), True)
    (expected,) = oracle(model(graph.replace("T[", "float["), w=np.float32(w)))({"x": np.float32(x)})
    assert_rounded(vm(x), exact(expected), np.float16)


def assert_packed_product(proto, weights, dtype, heights=ROWS):
    vm, stored = one_kernel(proto, dtype is np.float16)
    assert stored < 0.9 * weights.size
    for rows in heights:
        x = noise(rows, len(weights), dtype=dtype)
        assert_rounded(vm(x), exact(x) @ weights, dtype)


def test_the_weights_of_mat_mul_n_bits_stay_packed():
    dtype = np.float16
    depth, columns, block, blocks, rng = 296, 44, 32, 10, np.random.default_rng(0)
    levels = rng.integers(0, 16, (columns, blocks, block), np.uint8)
    zeros = rng.integers(0, 16, (columns, blocks), np.uint8)
    scales = noise(columns, blocks, dtype=dtype)
    packed, packed_zeros = (each[..., ::2] | each[..., 1::2] << 4 for each in (levels, zeros))
    inputs = [noise(1, depth, dtype=dtype), packed, scales.ravel(), packed_zeros.ravel()]
    attributes = {"K": depth, "N": columns, "block_size": block}
    proto, _ = single_node("MatMulNBits", inputs, domain="com.microsoft", fixed=(1, 2, 3), **attributes)
    weights = (exact(levels) - zeros[..., None]) * scales[..., None]
    assert_packed_product(proto, weights.reshape(columns, -1)[:, :depth].T, dtype)


@pytest.mark.parametrize(("dtype", "transposed", "rows"), [(np.float32, False, "?"), (np.float16, True, 3)])
def test_dequantised_blocks_stay_packed(dtype, transposed, rows):
    depth, columns, block, rng = 200, 44, 16, np.random.default_rng(0)
    levels, zeros = (rng.integers(-8, 8, (height, columns)).astype(ml_dtypes.int4) for height in (depth, 13))
    scales, kind = noise(13, columns, dtype=dtype), TYPES[dtype]
    graph = f"""g ({kind}[{rows}, {depth}] x) => ({kind}[?, ?] y) {{
        w = DequantizeLinear<axis = {int(transposed)}, block_size = {block}>(levels, scales, zeros)
        y = Gemm<transB = {int(transposed)}>(x, w) }}"""
    parts = {"levels": levels, "scales": scales, "zeros": zeros}
    proto = model(graph, 21, **{name: part.T if transposed else part for name, part in parts.items()})
    by_row = np.arange(depth) // block
    assert_packed_product(
        proto, (exact(levels) - exact(zeros)[by_row]) * scales[by_row], dtype, ROWS if rows == "?" else [rows]
    )


def test_layers_with_one_input_become_one_product():
    graph = """g (float[9, 12] x) => (float[?, ?] y) {
        q0 = Gemm(x, wq, bq)  q1 = Mul(q0, half)  q = Transpose(q1)
        k0 = Gemm(x, wk, bk)  k1 = Mul(k0, third)  k = Transpose(k1)
        y = Concat<axis = 0>(q, k) }"""
    weights = {"wq": noise(12, 5), "wk": noise(12, 7), "bq": noise(5), "bk": noise(1)}
    proto = model(graph, half=np.float32(1 / 2), third=np.float32(1 / 3), **weights)
    assert [kernel.title for kernel in products_of(dynvm.compile(proto, target="cuda"))] == ["block_mat_mul+add+mul"]
    assert_same([machine(proto, GPU)(x := noise(9, 12))], oracle(proto)({"x": x}))


def test_an_epilogue_is_fused_across_a_reshape():
    graph = """g (float[4, 3, 12] x) => (float[?, 3, 5] y) <int64[2] flat = {-1, 12}, int64[3] split = {-1, 3, 5}> {
        rows = Reshape(x, flat)  made = Gemm(rows, w, bias)  back = Reshape(made, split)  y = Relu(back) }"""
    proto = model(graph, w=noise(12, 5), bias=noise(1, 5))
    assert products_of(dynvm.compile(proto, target="cuda"))[0].title == "reshape+block_mat_mul+add+max"
    assert_same([machine(proto, GPU)(x := noise(4, 3, 12))], oracle(proto)({"x": x}))
