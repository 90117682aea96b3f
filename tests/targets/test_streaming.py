"""The kernels that are bound by memory read it in one stream or in several, as the processor prefers."""

import numpy as np
import onnx
import pytest

import dynvm
from dynvm.compiler.pipeline import compile_function
from dynvm.cpu.detection import host
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.targets.cpu.target import CpuTarget
from tests.support import assert_same, model, noise, oracle

STEP = """
g (float[1, 1, 96] x, float[1, 1, T, 16] k, float[1, 1, T, 16] v) => (float[1, 1, 43] y) {
    joined = com.microsoft.MatMulNBits<K = 96, N = 112, block_size = 32>(x, levels, scales)
    shape = Constant<value_ints = [1, 7, 1, 16]>()
    q = Reshape(joined, shape)
    mixed = Attention(q, k, v)
    flat = Constant<value_ints = [1, 1, 112]>()
    row = Reshape(mixed, flat)
    y = MatMul(row, weights)
}
"""


@pytest.mark.skipif(not host().is_x86, reason="names processors of x86")
def test_the_way_that_this_processor_does_not_prefer():
    """All other tests take the way that it prefers."""
    other = host().replace(cpu="x86-64" if host().has_deep_miss_queue else "znver5")
    assert other.has_deep_miss_queue != host().has_deep_miss_queue
    levels = np.random.default_rng(0).integers(0, 256, (112, 3, 16), np.uint8)
    proto = model(STEP, 23, levels=levels, scales=noise(336) / 40, weights=noise(112, 43))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    vm = dynvm.VirtualMachine(compile_function(import_onnx(proto), CpuTarget(other)))
    for keys in 1, 203:
        feed = {"x": noise(1, 1, 96), "k": noise(1, 1, keys, 16, seed=1), "v": noise(1, 1, keys, 16, seed=2)}
        assert_same(vm.run(feed), oracle(proto)(feed))
