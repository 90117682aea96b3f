"""Merging layers and computing fewer rows: as IR text, and against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import dynvm
from dynvm.compiler.passes.layers import merge_layers
from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.compiler.passes.slices import push_slices_up
from tests.compiler.texts import rewrites
from tests.support import assert_same, machine, model, noise, oracle

TWO_LAYERS = """
    def main(x: float32[3, 1]):
        wq: float32[1, 2] = Constant(array=array(float32[1, 2], (1.0, 2.0)))
        product: float32[3, 2] = MatMul(x, wq)
        bias: float32[2] = Constant(array=array(float32[2], (4.0, 5.0)))
        q: float32[3, 2] = Map(product, bias, function='add')
        y: float32[2, 3] = Transpose(q, order=(1, 0))
        wk: float32[1, 1] = Constant(array=array(float32[1, 1], (3.0,)))
        k: float32[3, 1] = MatMul(x, wk)
        z: float32[1, 3] = Transpose(k, order=(1, 0))
        return {'y': y, 'z': z}
    """


def test_a_layer_with_no_bias_is_merged_with_one_that_has_one():
    rewrites(
        merge_layers,
        TWO_LAYERS,
        """
        def main(x: float32[3, 1]):
            wq: float32[1, 2] = Constant(array=array(float32[1, 2], (1.0, 2.0)))
            bias: float32[2] = Constant(array=array(float32[2], (4.0, 5.0)))
            wk: float32[1, 1] = Constant(array=array(float32[1, 1], (3.0,)))
            w: float32[1, 3] = Concat(wq, wk, axis=1)
            product: float32[3, 3] = MatMul(x, w)
            zero: float32[()] = Constant(array=array(float32[()], (-0.0,)))
            zeros: float32[1] = Expand(zero, extents=(1,))
            biases: float32[3] = Concat(bias, zeros, axis=0)
            both: float32[3, 3] = Map(product, biases, function='add')
            q: float32[3, 2] = Window(both, starts=(0, 0), steps=(1, 1), extents=(3, 2))
            k: float32[3, 1] = Window(both, starts=(0, 2), steps=(1, 1), extents=(3, 1))
            y: float32[2, 3] = Transpose(q, order=(1, 0))
            z: float32[1, 3] = Transpose(k, order=(1, 0))
            return {'y': y, 'z': z}
        """,
    )


def test_weights_that_are_also_used_alone_are_not_joined():
    text = TWO_LAYERS.replace("return {", "again: float32[3, 2] = MatMul(other, wq)\n        return {'again': again, ")
    text = text.replace("[3, 1]):", "[3, 1], other: float32[3, 1]):")
    rewrites(merge_layers, text, text)


LAST_ROW = """
    def main(x: float32[4, 2], w: float32[2, 3], bias: float32[3]):
        normal: float32[4, 2] = Normalise(x, axes=(1,), epsilon=0.5, centres=False)
        product: float32[4, 3] = MatMul(normal, w)
        logits: float32[4, 3] = Map(product, bias, function='add')
        y: float32[1, 3] = Window(logits, starts=(3, 0), steps=(1, 1), extents=(1, 3))
        return {'y': y}
    """


def test_a_slice_of_rows_moves_above_a_norm_and_a_product():
    rewrites(
        lambda function: remove_dead_code(push_slices_up(function)),
        LAST_ROW,
        """
        def main(x: float32[4, 2], w: float32[2, 3], bias: float32[3]):
            last: float32[1, 2] = Window(x, starts=(3, 0), steps=(1, 1), extents=(1, 2))
            normal: float32[1, 2] = Normalise(last, axes=(1,), epsilon=0.5, centres=False)
            product: float32[1, 3] = MatMul(normal, w)
            logits: float32[1, 3] = Map(product, bias, function='add')
            y: float32[1, 3] = Reshape(logits, extents=(1, 3))
            return {'y': y}
        """,
    )


def test_a_slice_stays_if_the_rest_is_read():
    text = LAST_ROW.replace("'y': y", "'y': y, 'all': product")
    rewrites(push_slices_up, text, text)


def test_merged_layers_and_a_gathered_row_agree_with_onnx_runtime():
    graph = """g (float[b, n, 8] x, int64 at) => (float[] y, float[] z) {
        q0 = MatMul(x, wq)  q1 = Add(q0, bias)  q = Mul(q1, scale)  k = MatMul(x, wk)
        tq = Transpose<perm = [0, 2, 1]>(q)  tk = Transpose<perm = [0, 2, 1]>(k)  y = Concat<axis = 1>(tq, tk)
        e = Tanh(x)  h = MatMul(e, wo)  s = Sigmoid(h)  gated = Mul(h, s)  z = Gather<axis = 1>(gated, at)
    }"""
    proto = model(graph, wq=noise(8, 5), wk=noise(8, 3), wo=noise(8, 7), bias=noise(5), scale=np.float32(0.3))
    vm, expected = machine(proto), oracle(proto)
    for batch, length, at in (1, 1, 0), (3, 7, -1), (2, 9, 4):
        feed = {"x": noise(batch, length, 8), "at": np.array(at)}
        assert_same(vm.run(feed), expected(feed))
    with pytest.raises(dynvm.DynvmError, match="out of range"):
        vm(noise(1, 2, 8), np.array(2))


def test_a_gate_of_four_bit_layers_is_one_product():
    size = "K = 32, N = 32, bits = 4, block_size = 32"
    graph = f"""g (float[n, 32] x) => (float[] y) {{
        g = com.microsoft.MatMulNBits<{size}>(x, w0, s0)  u = com.microsoft.MatMulNBits<{size}>(x, w1, s1)
        s = Sigmoid(g)  silu = Mul(g, s)  h = Mul(silu, u)  y = com.microsoft.MatMulNBits<{size}>(h, w2, s2)
    }}"""
    rng = np.random.default_rng(0)
    weights = {f"w{n}": rng.integers(0, 256, (32, 1, 16), np.uint8) for n in range(3)}
    proto = model(graph, **weights, **{f"s{n}": noise(32, seed=n) / 20 for n in range(3)})
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    vm, expected = dynvm.VirtualMachine(dynvm.compile(proto)), oracle(proto)
    for rows in 1, 9:
        assert_same(vm.run({"x": noise(rows, 32)}), expected({"x": noise(rows, 32)}))
    kernels = dynvm.profile(vm, {"x": noise(1, 32)}).kernels
    assert sum(kernel.calls for kernel in kernels if "mat_mul" in kernel.title or "product" in kernel.title) == 2


def test_a_bad_index_in_a_row_that_is_not_read_still_fails():
    graph = """g (int64[n] ids) => (float[] y) <int64 last = {-1}> {
        x = Gather(table, ids)  h = MatMul(x, w)  y = Gather(h, last)
    }"""
    with pytest.raises(dynvm.DynvmError, match="out of range"):
        machine(model(graph, table=noise(4, 8), w=noise(8, 7)))(np.array([9, 0]))
