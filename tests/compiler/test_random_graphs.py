import os

import numpy as np
import onnxruntime
import pytest

from tests.compiler.random_graphs import RandomGraph
from tests.support import machine

SIZES = [(1, 1, 1), (2, 3, 5), (4, 4, 4), (17, 1, 9), (1, 33, 2), (3, 2, 70)]


def unoptimised_oracle(proto):
    """The oracle's own rewrites would be under test too otherwise."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DYNVM_RANDOM_GRAPHS", "40"))))
def test_a_random_graph_agrees_with_onnx_runtime(seed):
    graph = RandomGraph(seed)
    proto = graph.model()
    vm, session = machine(proto), unoptimised_oracle(proto)
    for sizes in SIZES:
        feed = graph.feed(*sizes)
        for value, actual, expected in zip(graph.outputs, vm.run(feed), session.run(None, feed), strict=True):
            tolerance, case = 2e-4 * np.abs(expected).max(initial=1), f"{value.name} at {sizes} in\n{graph.text()}"
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=case, strict=True)
