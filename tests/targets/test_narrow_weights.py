"""Weights of 16-bit floats stay so on the CPU, and a table that is both gathered and multiplied is stored once."""

import ml_dtypes
import numpy as np
import pytest

import dynvm
from dynvm.bytecode.executable import program_of
from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.cpu import llvm, machine_code
from dynvm.cpu.detection import host
from dynvm.cpu.processor import Processor
from dynvm.targets.cpu.narrow_weights import keep_weights_narrow
from tests.compiler.texts import rewrites
from tests.support import assert_same, model, noise, oracle


def compiled_within(proto, *weights, **settings):
    """A VM, once the executable is seen to hold little more than the bytes of `weights`."""
    executable = dynvm.compile(proto, **settings)
    assert len(program_of(executable).weights) <= 1.1 * sum(each.nbytes for each in weights)
    return dynvm.VirtualMachine(executable, threads=2)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_products_agree_with_numpy_on_the_widened_weights(dtype):
    small, large = noise(37, 48).astype(dtype), noise(2100, 601).astype(dtype)
    graph = """g (float[m, 37] a, float[m, 601] b) => (float[] y, float[] z) {
        v = Cast<to = 1>(small) y = MatMul(a, v)
        w = Cast<to = 1>(large) t = Transpose(w) z = MatMul(b, t) }"""
    vm = compiled_within(model(graph, small=small, large=large), small, large)
    for rows in 0, 1, 2, 4, 5, 7, 9, 24, 25, 130:
        a, b = noise(rows, 37), noise(rows, 601)
        assert_same(vm(a, b), [a @ small.astype(np.float32), b @ large.astype(np.float32).T])


def test_a_scaled_convolution_keeps_its_weights():
    w, scale = noise(32, 20, 3, 3).astype(np.float16), noise(32, 1, 1)
    graph = """g (float[n, 20, h, w] x) => (float[] y) {
        wide = Cast<to = 1>(w) c = Conv<pads = [1, 1, 1, 1]>(x, wide) y = Mul(c, scale) }"""
    proto = model(graph, w=w, scale=scale)
    vm = compiled_within(proto, w, scale)
    for shape in (1, 20, 1, 1), (1, 20, 1, 3), (2, 20, 9, 11):
        assert_same(vm.run({"x": noise(*shape)}), oracle(proto)({"x": noise(*shape)}))


@pytest.mark.skipif(not host().is_x86, reason="every Arm processor has the instruction")
def test_every_float16_is_widened_exactly_without_the_instruction():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    proto = model("g (float16[n] x) => (float[n] y) { y = Cast<to = 1>(x) }")
    executable = dynvm.compile(proto, cpu="x86-64")
    assert_same(dynvm.VirtualMachine(executable)(every), every.astype(np.float32), 0)
    (kernel,) = program_of(executable).kernels
    assert b"__extendhfsf2" not in kernel.machine_code
    assert b"__extendhfsf2" not in machine_code.to_object(kernel.bitcode, Processor("aarch64-linux-gnu", "generic", ""))
    with llvm.prepared(kernel.bitcode, Processor(host().triple, "x86-64", "+avx,+f16c")) as (module, machine):
        assert "vcvtph2ps" in machine.emit_assembly(module)


@pytest.mark.parametrize("dtype, is_copy", [(np.float32, True), (np.float16, False)])
def test_a_tied_table_is_stored_once(dtype, is_copy):
    table = noise(1001, 40).astype(dtype)
    wide = table.astype(np.float32)
    graph = f"""g (int64[b, n] ids) => (float[] x, float[] y) {{
        wide = Cast<to = 1>(table) x = Gather(wide, ids)
        matrix = {"Identity(copy)" if is_copy else "Transpose(wide)"} y = MatMul(x, matrix) }}"""
    vm = compiled_within(model(graph, table=table, copy=table.T.copy()), table)
    for ids in [[7]], [[0, 1000, -1], [-1001, 16, 15]], np.zeros((2, 0), np.int64):
        x, y = vm(np.array(ids))
        assert_same(x, wide[np.array(ids)], 0)
        assert_same(y, x @ wide.T)
    with pytest.raises(dynvm.DataError, match="index 1001 is out of range for an axis of size 1001"):
        vm(np.array([[1001]]))  # That row is among the padding of the last panel.


def test_tables_that_differ_in_one_element_are_not_tied():
    table = noise(1001, 40)
    matrix = table.T.copy()
    matrix[-1, -1] += 1
    graph = "g (int64[b, n] ids) => (float[] x, float[] y) { x = Gather(table, ids) y = MatMul(x, matrix) }"
    vm = compiled_within(model(graph, table=table, matrix=matrix), table, matrix)
    assert_same(vm(np.array([[1000]])), [table[None, -1:], table[None, -1:] @ matrix])


TIED = "g (int64[n] ids) => (float[] x, float[] y) { x = Gather(table, ids) y = MatMul(x, matrix) }"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_float32_weights_that_are_exact_in_16_bits_are_stored_so(dtype):
    narrow = noise(20001, 40).astype(dtype)
    narrow[0, :2] = -0.0, ml_dtypes.finfo(dtype).smallest_subnormal
    table = narrow.astype(np.float32)
    vm = compiled_within(model(TIED, table=table, matrix=table.T.copy()), narrow)
    for rows in 1, 4, 9:
        x, y = vm(np.arange(rows))
        assert x.tobytes() == table[:rows].tobytes()
        assert_same(y, x @ table.T)


@pytest.mark.parametrize("odd", [1 + 2**-23, 65537.0])
def test_one_element_that_needs_float32_keeps_the_weight_wide(odd):
    table = noise(20001, 40).astype(np.float16).astype(np.float32)
    table[-1, -1] = odd
    vm = compiled_within(model(TIED, table=table, matrix=table.T.copy()), table)
    assert_same(vm(np.array([-1]))[0], table[-1:], 0)


def test_decoding_sinks_below_the_moves_of_a_constant():
    rewrites(
        lambda function: remove_dead_code(keep_weights_narrow(function)),
        """
        def main(at: int64[2]):
            w: bfloat16[4, 3] = Constant(array=array(bfloat16[4, 3]))
            wide: float32[4, 3] = Decode(w, source=bfloat16)
            turned: float32[3, 4] = Transpose(wide, order=(1, 0))
            y: float32[2, 4] = Take(turned, at, axis=0)
            return {'y': y}
        """,
        """
        def main(at: int64[2]):
            w: bfloat16[4, 3] = Constant(array=array(bfloat16[4, 3]))
            turned: bfloat16[3, 4] = Transpose(w, order=(1, 0))
            picked: bfloat16[2, 4] = Take(turned, at, axis=0)
            y: float32[2, 4] = WidenHalf(picked, source=bfloat16)
            return {'y': y}
        """,
    )
