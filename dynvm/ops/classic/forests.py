"""Decision trees as a model describes them, and the checks that make them safe to walk.

Everything is an array with an entry for each split or each vote, so the time that this takes hardly depends on the
number of trees. A *reference* names a node: split `s` is `s`, and leaf `l` is `~l`. Several splits may share a child.
"""

import enum
from collections.abc import Callable

import attrs
import numpy as np

from dynvm.errors import ModelError

_MOST_FEATURES = 1 << 31


class Test(enum.IntEnum):
    """What a split asks of its feature."""

    AT_MOST = 0
    BELOW = 1
    AT_LEAST = 2
    ABOVE = 3
    EQUAL = 4
    UNEQUAL = 5
    MEMBER = 6


@attrs.frozen(eq=False)
class Splits:
    features: np.ndarray
    tests: np.ndarray
    thresholds: np.ndarray
    nan_passes: np.ndarray  # whether a NaN passes the test, whatever the comparison gives
    if_true: np.ndarray  # references
    if_false: np.ndarray
    members: dict[int, np.ndarray] = attrs.Factory(dict)  # the set of each split whose test is `MEMBER`


@attrs.frozen(eq=False)
class Votes:
    """A row that reaches `leaves[i]` has `weights[i]` combined into its score for `targets[i]`."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@attrs.frozen(eq=False)
class Forest:
    """It is refused unless every walk from a root ends at a leaf."""

    roots: np.ndarray  # references
    splits: Splits
    votes: Votes
    leaf_count: int
    target_count: int

    def __attrs_post_init__(self) -> None:
        splits = self.splits
        if not self.roots.size or self.target_count < 1:
            raise ModelError("a tree ensemble needs at least one tree and one target")
        references = np.concatenate([self.roots, splits.if_true, splits.if_false])
        check_range(references[references >= 0], splits.tests.size, "node")
        check_range(~references[references < 0], self.leaf_count, "leaf")
        check_range(splits.features, _MOST_FEATURES, "feature")
        check_range(splits.tests, len(Test), "branch mode")
        check_range(self.votes.targets, self.target_count, "target")
        levels_of(splits.if_true, splits.if_false)

    @property
    def feature_count(self) -> int:
        """How many features a row needs."""
        return int(self.splits.features.max(initial=-1)) + 1

    def always_votes(self) -> bool:
        """Whether every target is sure to get a vote: from every leaf, or from all the leaves of some tree."""
        votes = self.votes
        pairs = np.unique(votes.leaves * self.target_count + votes.targets)
        is_covered = np.bincount(pairs % self.target_count, minlength=self.target_count) == self.leaf_count
        if not is_covered.all():
            targets = np.full(self.leaf_count, -1)
            targets[votes.leaves] = votes.targets
            shared = fold_up(self.splits.if_true, self.splits.if_false, targets, lambda a, b: np.where(a == b, a, -1))
            of_trees = shared[self.roots]
            is_covered[of_trees[of_trees >= 0]] = True
        return bool(is_covered.all())


def check_range(indices: np.ndarray, count: int, what: str) -> None:
    wrong = indices[(indices < 0) | (indices >= count)]
    if wrong.size:
        raise ModelError(f"a tree refers to {what} {wrong[0]}, which does not exist")


def levels_of(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """The splits with these children, in levels: each split comes in a later level than all its parents."""
    children = np.stack([first, second], axis=1)
    parents_left = np.bincount(children[children >= 0], minlength=first.size)
    levels = []
    level = np.flatnonzero(parents_left == 0)
    while level.size:
        levels.append(level)
        below = children[level]
        reached, times = np.unique(below[below >= 0], return_counts=True)
        parents_left[reached] -= times
        level = reached[parents_left[reached] == 0]
    if parents_left.any():
        raise ModelError("the nodes of a tree form a cycle")
    return levels


def fold_up(
    first: np.ndarray,
    second: np.ndarray,
    of_leaves: np.ndarray,
    combine: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """A value for each node, to be indexed by reference. That of a split combines those of its children."""
    values = np.concatenate([np.zeros(first.size, of_leaves.dtype), of_leaves[::-1]])
    for level in reversed(levels_of(first, second)):
        values[level] = combine(values[first[level]], values[second[level]])
    return values
