"""The CPU's attention for many queries, whose second product depends on how the values lie in memory."""

import numpy as np
import pytest

from tests.support import assert_same, machine, model, noise


@pytest.mark.parametrize("declared, order", [("n, 64", (0, 1)), ("64, n", (1, 0))])
def test_values_in_either_layout(declared, order):
    graph = f"""g (float[m, 3] q, float[3, n] k, float[{declared}] stored, float[1, n] mask) => (float[m, 64] y) {{
        raw = MatMul(q, k)  scores = Add(raw, mask)  weights = Softmax(scores)
        v = Transpose<perm = {list(order)}>(stored)  y = MatMul(weights, v) }}"""
    vm = machine(model(graph))
    for queries, keys in (4, 1), (9, 40), (33, 7), (77, 1100):
        q, k, v = noise(queries, 3), noise(3, keys), noise(keys, 64)
        at = np.arange(keys)[None]
        mask = np.where((keys // 5 <= at) & (at <= keys * 4 // 5), 0, -np.inf).astype(np.float32)
        powers = np.exp(q.astype(np.float64) @ k + mask)
        expected = (powers / powers.sum(1, keepdims=True) @ v).astype(np.float32)
        assert_same(vm(q, k, np.ascontiguousarray(v.transpose(order)), mask), expected)
