"""Tree ensembles, against ONNX Runtime on one thread, whose sums they match to the bit."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import dynvm
from dynvm.compiler.passes.selection import select_patterns
from dynvm.cpu.detection import host
from dynvm.frontend.onnx.importer import import_onnx
from dynvm.targets.cpu.target import PATTERNS
from tests.frontend.classic import COMPARISONS, agrees, listed, node, random_trees, samples, side_by_side, stump

# No rows, and both sides of the sizes at which the CPU's kernels share out their work in another way.
BATCHES = [{"x": samples(rows)} for rows in (1, 0, 7, 23, 24, 33, 300)]
HALVES = {"x": np.float32([[0], [1]])}


def regressor(targets, **attributes):
    return node("TreeEnsembleRegressor", "x", n_targets=targets, **attributes)


def test_ragged_trees_with_every_test_and_missing_values():
    modes = (*COMPARISONS, "BRANCH_EQ", "BRANCH_NEQ")
    trees = random_trees(70, 14, lambda tree, rng: range(3), "class", modes, stop=0.47)
    classifier = node("TreeEnsembleClassifier", "x", classlabels_int64s=[7, 5, 9], **trees)
    vm = agrees([classifier], *BATCHES, tolerance=0)
    with pytest.raises(dynvm.ShapeError, match="the trees read 5 features"):
        vm(samples(2, features=4))


def test_shallow_trees_that_each_vote_for_one_target():
    trees = random_trees(21, 4, lambda tree, rng: [tree % 3], stop=0.1)
    agrees([regressor(3, base_values=[0.5, -1.0, 2.0], **trees)], *BATCHES, tolerance=0)


@pytest.mark.parametrize("depth, kernel", [(3, "SweepTrees"), (9, "WalkTrees")])
def test_the_cpu_sweeps_only_shallow_trees(depth, kernel):
    proto = side_by_side([regressor(1, **random_trees(1, depth, lambda tree, rng: [0], stop=0))], HALVES)
    function = select_patterns(import_onnx(proto), PATTERNS, host())
    assert type(function.body.nodes[-1].op).__name__ == kernel


def test_doubles_keep_their_precision():
    trees = random_trees(9, 3, lambda tree, rng: [0], stop=0)
    for name in "nodes_values", "target_weights":
        trees[f"{name}_as_tensor"] = from_array(np.float64(trees.pop(name)))
    feeds = [{"x": samples(rows, np.float64) + nudge} for rows, nudge in ((40, 0), (40, 1e-12), (3, -1e-12))]
    agrees([regressor(1, aggregate_function="AVERAGE", **trees)], *feeds, tolerance=0)


def test_a_target_without_a_vote_is_zero_and_is_never_the_best_class():
    def any_two(tree, rng):
        return rng.choice(4, 2, replace=False)

    extreme = regressor(4, aggregate_function="MIN", **random_trees(2, 2, any_two))
    votes = [(1, 1, -0.2), (2, 2, -1.0)]
    classifier = node("TreeEnsembleClassifier", "x", classlabels_strings=["a", "b", "c"], **stump(votes))
    agrees([extreme], BATCHES[-2])
    agrees([classifier], {"x": np.int64([[0], [1]])})


@pytest.mark.parametrize(
    "votes",
    [
        [(1, 0, 0.2), (2, 0, 0.7)],
        [(1, 0, -0.2), (2, 0, 0.3)],
        [(1, 0, 0.8), (1, 1, -0.2), (2, 0, -0.7), (2, 1, 0.3)],
        [(1, 1, 0.2), (2, 1, 0.7)],
    ],
    ids=["probabilities", "margins", "both classes", "second class"],
)
def test_two_classes_follow_the_rules_of_onnx_runtime(votes):
    cases = [([], "NONE"), ([0.25], "LOGISTIC"), ([0.05, 0.11], "NONE")]
    nodes = [
        node("TreeEnsembleClassifier", "x", classlabels_int64s=[5, 7], base_values=b, post_transform=t, **stump(votes))
        for b, t in cases
    ]
    agrees(nodes, HALVES)


def test_only_a_lone_target_ignores_a_leafs_later_weights():
    votes = [(2, 0, 5.0), (1, 0, -3.0), (2, 0, 1.0), (1, 0, 7.0)]
    regressors = [regressor(targets, **stump(votes, "target")) for targets in (1, 2)]
    classifiers = [node("TreeEnsembleClassifier", "x", classlabels_int64s=c, **stump(votes)) for c in ([0], [0, 1])]
    vm = agrees(regressors + classifiers, HALVES)
    assert vm.run(HALVES)[0].tolist() == [[-3], [5]]


def test_sets():
    ensemble = node(
        "TreeEnsemble",
        "x",
        n_targets=2,
        aggregate_function=3,
        tree_roots=[0, 2],
        nodes_modes=from_array(np.uint8([6, 1, 6])),
        nodes_featureids=[0, 1, 2],
        nodes_splits=from_array(np.float32([0, 1, 0])),
        nodes_truenodeids=[1, 0, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 2],
        nodes_falseleafs=[1, 1, 1],
        nodes_missing_value_tracks_true=[1, 0, 0],
        membership_values=from_array(np.float32([-1, 2, 3, np.nan, 0, 100, np.nan])),
        leaf_targetids=[0, 1, 0, 1],
        leaf_weights=from_array(np.float32([-1, 2, -3, 4])),
    )
    whole = np.random.default_rng(0).choice([-1, 0, 1, 2, 3, 4, 100, np.nan], (200, 3)).astype(np.float32)
    agrees([ensemble], {"x": whole}, version=5, tolerance=0)


@pytest.mark.parametrize(
    "changes, problem",
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "form a cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "tree 0 has no node 3"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_values": [0.5]}, "differ in length"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "mode = 'BRANCH'"),
        ({"target_ids": [0, 1]}, "target 1"),
        ({"target_treeids": [0, 4]}, "tree 4 has no node 2"),
        ({"base_values": [1.0, 2.0]}, "2 base values for 1 targets"),
    ],
)
def test_malformed_trees_are_refused(changes, problem):
    malformed = regressor(1, **stump([(1, 0, 1.0), (2, 0, 2.0)], "target") | changes)
    with pytest.raises(dynvm.DynvmError, match=problem):
        dynvm.compile(side_by_side([malformed], HALVES))


def test_trees_that_are_only_a_leaf_read_no_feature():
    leaves = listed([(0, 0, 0, "LEAF", 0.0, 0, 0, 0)], [(0, 0, 0, 1.5)], "target")
    agrees([regressor(1, **leaves)], *BATCHES[-3:])
