"""Converters for the tree ensembles of `ai.onnx.ml`, whose attributes are lists with an entry for each node."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np

from dynvm.errors import ModelError
from dynvm.frontend.onnx.ml_attributes import TRANSFORMS, class_labels, floats, integers, transform_named
from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Array
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor
from dynvm.ops.classic import trees
from dynvm.ops.classic.forests import Forest, Splits, Test, Votes, check_range

_LEAF = -1
_MODES = {
    "BRANCH_LEQ": Test.AT_MOST,
    "BRANCH_LT": Test.BELOW,
    "BRANCH_GTE": Test.AT_LEAST,
    "BRANCH_GT": Test.ABOVE,
    "BRANCH_EQ": Test.EQUAL,
    "BRANCH_NEQ": Test.UNEQUAL,
    "LEAF": _LEAF,
}
_AGGREGATES = {"AVERAGE": "mean", "SUM": "add", "MIN": "min", "MAX": "max"}  # as TreeEnsemble numbers them


class _Nodes(TypedDict, total=False):
    """The attributes that the classifier and the regressor share. Hit rates are only hints, and are not used."""

    nodes_treeids: Sequence[int]
    nodes_nodeids: Sequence[int]
    nodes_featureids: Sequence[int]
    nodes_modes: Sequence[str]
    nodes_values: Sequence[float]
    nodes_values_as_tensor: Array
    nodes_truenodeids: Sequence[int]
    nodes_falsenodeids: Sequence[int]
    nodes_missing_value_tracks_true: Sequence[int]
    nodes_hitrates: Sequence[float]
    nodes_hitrates_as_tensor: Array


def _numbers(listed: Sequence[float], tensor: Array | None) -> np.ndarray:
    return floats(listed) if tensor is None else tensor.data.ravel()


def _need_one_length(what: str, *lists: np.ndarray) -> None:
    lengths = sorted({each.size for each in lists})
    if len(lengths) > 1:
        raise ModelError(f"the lists that describe the {what} differ in length: {lengths}")


def _flags(listed: Sequence[int], count: int) -> np.ndarray:
    """A list that ends early is false from there on."""
    return np.pad(integers(listed)[:count] != 0, (0, max(count - len(listed), 0)))


class _Numbering:
    """Finds a node in the lists, by the id of its tree and its own id in that tree."""

    def __init__(self, tree_ids: np.ndarray, node_ids: np.ndarray) -> None:
        self._tree_ids, self._node_ids = np.unique(tree_ids), np.unique(node_ids)
        keys = self._keys(tree_ids, node_ids)
        self._sorted_keys, self._places = np.unique(keys, return_index=True)
        self._listed = tree_ids, node_ids
        if self._places.size < keys.size:
            raise ModelError("two nodes of a tree have the same id")

    def _keys(self, tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        return self._tree_ids.searchsorted(tree_ids) * self._node_ids.size + self._node_ids.searchsorted(node_ids)

    def places(self, tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        found = self._places.take(self._sorted_keys.searchsorted(self._keys(tree_ids, node_ids)), mode="clip")
        listed_trees, listed_nodes = self._listed
        missing = np.flatnonzero((listed_trees[found] != tree_ids) | (listed_nodes[found] != node_ids))
        if missing.size:
            raise ModelError(f"tree {tree_ids[missing[0]]} has no node {node_ids[missing[0]]}")
        return found


def _forest(nodes: _Nodes, voters: Sequence[Sequence[int]], weights: np.ndarray, target_count: int) -> Forest:
    """`voters` are the tree, the node and the target of each weight. A tree's root is the first node listed for it."""
    tree_ids = integers(nodes.get("nodes_treeids", ()))
    node_ids = integers(nodes.get("nodes_nodeids", ()))
    features = integers(nodes.get("nodes_featureids", ()))
    children = integers(nodes.get("nodes_truenodeids", ())), integers(nodes.get("nodes_falsenodeids", ()))
    thresholds = _numbers(nodes.get("nodes_values", ()), nodes.get("nodes_values_as_tensor"))
    modes = nodes.get("nodes_modes", ())
    for mode in set(modes):
        one_of(mode, "a node's mode", *_MODES)
    tests = integers([_MODES[mode] for mode in modes])
    _need_one_length("nodes", tree_ids, node_ids, features, *children, thresholds, tests)
    if not tests.size:
        raise ModelError("the ensemble has no nodes")
    nan_passes = _flags(nodes.get("nodes_missing_value_tracks_true", ()), tests.size)

    numbering = _Numbering(tree_ids, node_ids)
    is_split = tests != _LEAF
    references = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))
    if_true, if_false = (references[numbering.places(tree_ids[is_split], ids[is_split])] for ids in children)
    splits = Splits(features[is_split], tests[is_split], thresholds[is_split], nan_passes[is_split], if_true, if_false)
    roots = references[np.sort(np.unique(tree_ids, return_index=True)[1])]

    voting_trees, voting_nodes, targets = map(integers, voters)
    _need_one_length("weights", voting_trees, voting_nodes, targets, weights)
    voting = references[numbering.places(voting_trees, voting_nodes)]
    counted = np.flatnonzero(voting < 0)  # Old exporters gave weights to splits too.
    if target_count == 1:
        # ONNX Runtime takes only a leaf's first weight here. skl2onnx relies on that: to report which leaf a classifier
        # reached, it lists the leaf's number once for each class.
        check_range(targets[counted], target_count, "target")
        counted = counted[np.unique(voting[counted], return_index=True)[1]]
    votes = Votes(~voting[counted], targets[counted], weights[counted])
    return Forest(roots, splits, votes, int((~is_split).sum()), target_count)


@converts("ai.onnx.ml.TreeEnsembleRegressor", also=_Nodes.__annotations__)
def tree_ensemble_regressor(
    x: Tensor,
    *,
    n_targets: int = 1,
    target_treeids: Sequence[int] = (),
    target_nodeids: Sequence[int] = (),
    target_ids: Sequence[int] = (),
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Array | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Unpack[_Nodes],
) -> Tensor:
    weights = _numbers(target_weights, target_weights_as_tensor)
    forest = _forest(nodes, (target_treeids, target_nodeids, target_ids), weights, n_targets)
    aggregate = _AGGREGATES[one_of(aggregate_function, "aggregate_function", *_AGGREGATES)]
    base = _numbers(base_values, base_values_as_tensor)
    return ew.cast(trees.regress(x, forest, aggregate, base, transform_named(post_transform)), float32)


@converts("ai.onnx.ml.TreeEnsembleClassifier", also=_Nodes.__annotations__)
def tree_ensemble_classifier(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    class_treeids: Sequence[int] = (),
    class_nodeids: Sequence[int] = (),
    class_ids: Sequence[int] = (),
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Array | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    **nodes: Unpack[_Nodes],
) -> tuple[Tensor, Tensor]:
    labels = class_labels(classlabels_int64s, classlabels_strings)
    weights = _numbers(class_weights, class_weights_as_tensor)
    classes = len(classlabels_int64s or classlabels_strings)
    forest = _forest(nodes, (class_treeids, class_nodeids, class_ids), weights, classes)
    base = _numbers(base_values, base_values_as_tensor)
    label, scores = trees.classify(x, forest, labels, base, transform_named(post_transform))
    return label, ew.cast(scores, float32)


@converts("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(
    x: Tensor,
    *,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    tests, thresholds = nodes_modes.data.ravel().astype(np.int64), nodes_splits.data.ravel()
    features, roots = integers(nodes_featureids), integers(tree_roots)
    targets, weights = integers(leaf_targetids), leaf_weights.data.ravel()
    _need_one_length("leaves", targets, weights)
    check_range(roots, tests.size, "node")

    def references(ids: np.ndarray, is_leaf: np.ndarray) -> np.ndarray:
        _need_one_length("nodes", tests, thresholds, features, ids, is_leaf)
        check_range(ids[is_leaf], targets.size, "leaf")
        check_range(ids[~is_leaf], tests.size, "node")
        return np.where(is_leaf, ~ids, ids)

    if_true = references(integers(nodes_truenodeids), integers(nodes_trueleafs) != 0)
    if_false = references(integers(nodes_falsenodeids), integers(nodes_falseleafs) != 0)
    nan_passes = _flags(nodes_missing_value_tracks_true, tests.size)
    members = _sets(np.flatnonzero(tests == Test.MEMBER), _numbers((), membership_values))
    splits = Splits(features, tests, thresholds, nan_passes, if_true, if_false, members)
    forest = Forest(roots, splits, Votes(np.arange(targets.size), targets, weights), targets.size, n_targets)
    aggregate = list(_AGGREGATES.values())[one_of(aggregate_function, "aggregate_function", *range(len(_AGGREGATES)))]
    transform = TRANSFORMS[one_of(post_transform, "post_transform", *range(len(TRANSFORMS)))]
    return ew.cast(trees.regress(x, forest, aggregate, floats(()), transform_named(transform)), x.dtype)


def _sets(splits: np.ndarray, values: np.ndarray) -> dict[int, np.ndarray]:
    """The set of each of `splits`. They follow each other in `values`, and a NaN ends each."""
    *sets, rest = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    if rest.size:
        sets.append(rest)
    if len(sets) != splits.size:
        raise ModelError(f"{splits.size} nodes test for membership, but there are {len(sets)} sets")
    return dict(zip(splits.tolist(), sets))
