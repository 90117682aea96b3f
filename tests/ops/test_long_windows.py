"""A window costs no more than the data that it covers."""

import numpy as np
import pytest

import dynvm
from tests.support import model, noise, oracle


@pytest.mark.parametrize("size", [1 << 32, (1 << 63) - 1])
def test_a_huge_lrn_window_covers_every_channel(size):
    text = f"g (float[n, c, h] x) => (float[n, c, h] y) {{ y = LRN<size = {size}, alpha = {size}.0>(x) }}"
    x = noise(2, 5, 3)
    expected = x / (1 + (x * x).sum(1, keepdims=True)) ** 0.75
    np.testing.assert_allclose(dynvm.VirtualMachine(dynvm.compile(model(text)))(x), expected, rtol=1e-5)


@pytest.mark.parametrize("node", ["MaxPool<dilations = [2], ", "AveragePool<"])
def test_a_long_window_pools_as_a_short_one_does(node):
    node += "kernel_shape = [300], pads = [251, 280], strides = [7]>"
    proto = model(f"g (float[n, c, h] x) => (float[n, c, ?] y) {{ y = {node}(x) }}")
    vm, reference = dynvm.VirtualMachine(dynvm.compile(proto)), oracle(proto)
    for length in 70, 300, 900:
        x = noise(1, 2, length)
        np.testing.assert_allclose(vm(x), reference({"x": x})[0], atol=1e-5)
