"""The tables that kernels walk, in which every split of a forest has become one comparison of unsigned integers.

A feature is compared by its *key*, an integer that is ordered as the floats are. A *column* is a feature together with
the key that stands for its NaN: the least if NaN is to go to the first child, and the greatest if to the second. A test
for equality or membership becomes a binary search among the keys at which its answer changes.

A node is three words. A row goes to node `LINK`, or to the one before if its key in `COLUMN` is below `LIMIT`. The
first nodes are the roots. A leaf has the column `LEAF`, links to itself, and holds its row of weights as its `LIMIT`.
So a kernel that gives that column the greatest key can take further steps from a leaf, and stays there.
"""

import attrs
import numpy as np

from dynvm.ops.classic.forests import Forest, Splits, Test, levels_of

COLUMN, LIMIT, LINK = range(3)  # the words of a node
FEATURE, NAN_KEY = range(2)  # the words of a column
LEAF = 0

IDENTITIES = {"add": 0.0, "min": np.inf, "max": -np.inf}
_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}


@attrs.frozen(eq=False)
class TreeTables:
    """Row `r` of `weights` is for the targets from `first_targets[r]` on, since many trees vote for only one."""

    columns: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray
    first_targets: np.ndarray


@attrs.frozen(eq=False)
class _Comparisons:
    """Splits that go to the reference `below` if the key is below the limit, and to `above` if it is not."""

    features: np.ndarray
    nan_is_least: np.ndarray
    limits: np.ndarray
    below: np.ndarray
    above: np.ndarray


def tree_tables(forest: Forest, dtype: np.dtype, combine: str) -> TreeTables:
    """For features and scores of the float `dtype`. The words have as many bits."""
    comparisons = _as_comparisons(forest.splits, dtype)
    word = comparisons.limits.dtype
    weights, first_targets, weight_rows = _leaf_weights(forest, dtype, combine)

    used, column_of = np.unique(2 * comparisons.features + comparisons.nan_is_least, return_inverse=True)
    columns = np.zeros((1 + used.size, 2), word)
    columns[1:, FEATURE] = used // 2
    columns[1:, NAN_KEY][used % 2 == 0] = np.iinfo(word).max

    # The two children of each split lie side by side. A shared child is repeated, but what it links to is not.
    order = _by_tree_and_level(comparisons, forest.roots)
    references = np.concatenate([forest.roots, np.stack([comparisons.below, comparisons.above], 1)[order].ravel()])
    links = forest.roots.size + 2 * np.argsort(order) + 1
    is_leaf = references < 0
    splits = references[~is_leaf]
    nodes = np.full((references.size, 3), LEAF, word)
    nodes[~is_leaf, COLUMN] = 1 + column_of[splits]
    nodes[~is_leaf, LIMIT] = comparisons.limits[splits]
    nodes[~is_leaf, LINK] = links[splits]
    nodes[is_leaf, LIMIT] = weight_rows[~references[is_leaf]]
    nodes[is_leaf, LINK] = np.flatnonzero(is_leaf)
    return TreeTables(columns, nodes, weights, first_targets)


def _keys(thresholds: np.ndarray) -> np.ndarray:
    """The magnitude's bits are counted up or down from the middle of the range, so both zeros have one key."""
    word = np.dtype(f"u{thresholds.itemsize}")
    middle = word.type(1 << (8 * word.itemsize - 1))
    magnitudes = np.abs(thresholds).view(word)
    return np.where(thresholds < 0, middle - magnitudes, middle + magnitudes)


def _as_comparisons(splits: Splits, dtype: np.dtype) -> _Comparisons:
    tests = splits.tests
    thresholds = splits.thresholds.astype(dtype)
    limits = _keys(thresholds) + np.isin(tests, (Test.AT_MOST, Test.ABOVE))
    greatest = np.iinfo(limits.dtype).max
    passes_below = np.isin(tests, (Test.AT_MOST, Test.BELOW))
    # No number passes a comparison with NaN. These limits leave only the key of a NaN on the side that passes.
    limits[np.isnan(thresholds) & passes_below] = 1
    limits[np.isnan(thresholds) & ~passes_below] = greatest
    below = np.where(passes_below, splits.if_true, splits.if_false)
    above = np.where(passes_below, splits.if_false, splits.if_true)
    is_set = tests >= Test.EQUAL
    nan_is_least = (splits.nan_passes == passes_below) & ~is_set

    searches = _Searches(first=tests.size)
    for split in np.flatnonzero(is_set).tolist():
        members = splits.members.get(split, thresholds[split : split + 1]).astype(dtype)
        keys = set(_keys(members[~np.isnan(members)]).tolist())
        outside, inside = int(splits.if_false[split]), int(splits.if_true[split])
        if tests[split] == Test.UNEQUAL:
            outside, inside = inside, outside
        elif splits.nan_passes[split]:
            keys.add(greatest)
        # The answer changes at each member and just after it. An empty set is an interval with nothing in it.
        changes = sorted(keys ^ {key + 1 for key in keys if key < greatest}) or [0, 0]
        top = searches.root(int(splits.features[split]), changes, (outside, inside), 0, len(changes))
        limits[split], below[split], above[split] = top
    return _Comparisons(
        np.concatenate([splits.features, np.array(searches.features, np.int64)]),
        np.concatenate([nan_is_least, np.zeros(len(searches.features), bool)]),
        np.concatenate([limits, np.array([limit for limit, _, _ in searches.splits], limits.dtype)]),
        np.concatenate([below, np.array([child for _, child, _ in searches.splits], np.int64)]),
        np.concatenate([above, np.array([child for _, _, child in searches.splits], np.int64)]),
    )


@attrs.define
class _Searches:
    """The splits that binary searches add, numbered from `first`. Each is a limit and two references."""

    first: int
    features: list[int] = attrs.Factory(list)
    splits: list[tuple[int, int, int]] = attrs.Factory(list)

    def root(
        self, feature: int, changes: list[int], answers: tuple[int, int], start: int, stop: int
    ) -> tuple[int, int, int]:
        """The top of a search in `changes[start:stop]`. Each change that a key passes swaps the `answers`."""

        def child(start: int, stop: int) -> int:
            if start == stop:
                return answers[start % 2]
            split = self.root(feature, changes, answers, start, stop)
            self.splits.append(split)
            self.features.append(feature)
            return self.first + len(self.splits) - 1

        middle = (start + stop) // 2
        return changes[middle], child(start, middle), child(middle + 1, stop)


def _by_tree_and_level(comparisons: _Comparisons, roots: np.ndarray) -> np.ndarray:
    """An order of the splits that keeps the top of each tree, which every row reads, in a few cache lines."""
    trees = np.full(comparisons.limits.size, roots.size)
    trees[roots[roots >= 0]] = np.flatnonzero(roots >= 0)
    depths = np.zeros_like(trees)
    for depth, level in enumerate(levels_of(comparisons.below, comparisons.above)):
        depths[level] = depth
        for children in comparisons.below[level], comparisons.above[level]:
            trees[children[children >= 0]] = trees[level[children >= 0]]
    return np.lexsort((depths, trees))


def _leaf_weights(forest: Forest, dtype: np.dtype, combine: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows of weights, the first target of each, and the row of each leaf."""
    votes = forest.votes
    firsts = np.full(forest.leaf_count, forest.target_count)
    np.minimum.at(firsts, votes.leaves, votes.targets)
    width = int((votes.targets - firsts[votes.leaves]).max(initial=0)) + 1
    firsts = np.minimum(firsts, forest.target_count - width)
    weights = np.full((forest.leaf_count, width), IDENTITIES[combine], dtype)
    _UFUNCS[combine].at(weights, (votes.leaves, votes.targets - firsts[votes.leaves]), votes.weights.astype(dtype))

    # The leaves of a random forest are mostly pure, so few rows differ, and those stay in the cache.
    words = np.column_stack([weights.view(f"i{dtype.itemsize}"), firsts.astype(f"i{dtype.itemsize}")])
    _, kept, rows = np.unique(words.view(f"V{words[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    order = np.argsort(kept)  # They stay in the order of the trees.
    return weights[kept[order]], firsts[kept[order]].astype(np.int32), np.argsort(order)[rows]
