"""Chains of operators, each of whose sizes is made of several copies of the one before."""

import numpy as np
import pytest

from tests.support import assert_same, machine, model, noise, oracle

STEPS = {
    "Slice({}, first, end, last)": 150,
    "Slice({}, zero, stop, last)": 150,
    "Reshape({}, shape)": 25,
    "MaxPool<kernel_shape = [2], strides = [2], ceil_mode = 1, pads = [1, 1]>({})": 80,
}


@pytest.mark.parametrize(("step", "length"), STEPS.items())
def test_sizes_do_not_grow_without_bound(step, length):
    nodes = " ".join(f"x{n + 1} = {step.format(f'x{n}')}" for n in range(length))
    proto = model(
        f"g (float[?, ?, ?] x0, int64[1] stop, int64[3] shape) => (float[] x{length}) {{ {nodes} }}",
        **{name: np.array([value]) for name, value in {"zero": 0, "first": 1, "last": 2, "end": 2**63 - 1}.items()},
    )
    vm, expected = machine(proto), oracle(proto)
    for width, stop in (200, -1), (6, 4):
        feed = {"x0": noise(2, 3, width), "stop": np.array([stop]), "shape": np.array([0, -1, 2])}
        assert_same(vm.run(feed), expected(feed))
