"""Models of `ai.onnx.ml` for the tests: several nodes side by side, and random trees."""

import numpy as np
import onnx
from onnx import helper

from tests.support import assert_same, machine, oracle

COMPARISONS = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT")
# Thresholds and features are drawn from these, so that they are often equal.
NUMBERS = (-np.inf, -2.5, -1, -1e-40, -0.0, 0, 1e-40, 0.1, 1, 2, 3, np.inf)


def node(op, *inputs, outputs=None, domain="ai.onnx.ml", **attributes):
    """Its outputs are named when it joins a model, unless they are given."""
    given = {name: value for name, value in attributes.items() if not isinstance(value, list) or value}
    return helper.make_node(op, inputs, outputs or [""] * (2 if "Classifier" in op else 1), domain=domain, **given)


def side_by_side(nodes, feed, version=3):
    """A model that returns every output of the nodes, for inputs like `feed` of any sizes."""
    results = []
    for each in nodes:
        for place, name in enumerate(each.output):
            each.output[place] = name or f"y{len(results)}"
            results.append(onnx.ValueInfoProto(name=each.output[place]))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in feed.items()
    ]
    imports = [helper.make_opsetid(*pair) for pair in (("", 18), ("ai.onnx.ml", version), ("com.microsoft", 1))]
    return helper.make_model(helper.make_graph(nodes, "g", inputs, results), opset_imports=imports, ir_version=10)


def agrees(nodes, *feeds, version=3, tolerance=1e-5, **settings):
    """Compare with ONNX Runtime, and give the VM."""
    proto = side_by_side(nodes, feeds[0], version)
    vm, expected = machine(proto, **settings), oracle(proto)
    for feed in feeds:
        for output, actual, wanted in zip(proto.graph.output, vm.run(feed), expected(feed), strict=True):
            try:
                assert_same(actual, wanted, tolerance)
            except AssertionError as error:
                raise AssertionError(next(each for each in nodes if output.name in each.output)) from error
    return vm


def samples(rows, dtype=np.float32, features=5):
    return np.random.default_rng(rows).choice([*NUMBERS, np.nan], (rows, features)).astype(dtype)


def random_trees(trees, depth, targets_of, prefix="target", modes=COMPARISONS, stop=0.25, features=5):
    """The attributes of an ensemble. `targets_of(tree, rng)` are those that one leaf votes for."""
    rng = np.random.default_rng([trees, depth])
    nodes, votes = [], []
    for tree in range(trees):
        depths = [0]
        for own, level in enumerate(depths):
            if level == depth or rng.random() < stop:
                nodes.append((tree, own, 0, "LEAF", 0.0, 0, 0, 0))
                votes += [(tree, own, int(target), rng.normal()) for target in targets_of(tree, rng)]
            else:
                test = int(rng.integers(features)), str(rng.choice(modes)), float(rng.choice([*NUMBERS, np.nan]))
                nodes.append((tree, own, *test, len(depths), len(depths) + 1, int(rng.integers(2))))
                depths += [level + 1] * 2
    return listed(nodes, votes, prefix)


def listed(nodes, votes, prefix):
    of_nodes = "treeids nodeids featureids modes values truenodeids falsenodeids missing_value_tracks_true".split()
    names = [f"nodes_{name}" for name in of_nodes] + [
        f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")
    ]
    return dict(zip(names, map(list, [*zip(*nodes), *zip(*votes)]), strict=True))


def stump(votes, prefix="class"):
    """One split on whether feature 0 is at most a half. A vote is a leaf, which is 1 or 2, a target and a weight."""
    nodes = [(0, 0, 0, "BRANCH_LEQ", 0.5, 1, 2, 0), (0, 1, 0, "LEAF", 0.0, 0, 0, 0), (0, 2, 0, "LEAF", 0.0, 0, 0, 0)]
    return listed(nodes, [(0, *vote) for vote in votes], prefix)
