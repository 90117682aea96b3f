"""Picks the CPU's kernel for a tree ensemble from the shapes of its trees."""

import numpy as np

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.ir.graph import Node, applies
from dynvm.ops.classic.forests import fold_up
from dynvm.ops.classic.tree_tables import COLUMN, LEAF, LINK
from dynvm.ops.classic.trees import TreeEnsemble
from dynvm.targets.cpu.trees.sweeping import SweepTrees, complete_trees
from dynvm.targets.cpu.trees.walking import CYCLES_PER_STEP, GROUP, WalkTrees

# A group is walked to its full depth if that is at most this many steps beyond its typical path, since finishing
# stragglers costs about as much.
_SPARE_STEPS = 3
# A block needs some rows to repay fetching each tree, and gains nothing from very many.
_FEWEST_ROWS = 64
_MOST_ROWS = 256
_DEEPEST_SWEPT = 7  # A sweep's code doubles with each level. It takes about a cycle for each split and vector.


def select_trees(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    if not applies(node, TreeEnsemble):
        return None
    op = node.op
    columns, nodes, weights, first_targets = map(graph.array, node.inputs[1:])
    if columns is None or nodes is None or weights is None or first_targets is None:
        return None
    longest, typical = _path_lengths(nodes, op.trees)
    starts = np.arange(0, op.trees, GROUP)
    longest_of_group = np.maximum.reduceat(longest, starts)
    typical_of_group = np.rint(np.add.reduceat(typical, starts) / np.diff(starts, append=op.trees))
    steps = np.where(longest_of_group <= typical_of_group + _SPARE_STEPS, longest_of_group, typical_of_group)

    # Stragglers read the keys of any row of the block, so those get half of the first-level cache.
    row_bytes = len(columns) * columns.itemsize
    most_rows = min(max(machine.caches.level1 // 2 // row_bytes, _FEWEST_ROWS), _MOST_ROWS)
    most_rows -= most_rows % (2 * GROUP)
    is_ragged = bool((steps < longest_of_group).any())
    mean_steps = int(steps.mean()) + 1
    walking = op.trees, op.features, op.targets, op.combine, most_rows, mean_steps, is_ragged
    replacement = Replacement(node)
    inputs = (*node.inputs, replacement.constant(steps.astype(np.int32)))

    depth = int(longest.max())
    lanes = machine.vector_bits // (8 * nodes.itemsize)
    is_shallow = 1 <= depth <= _DEEPEST_SWEPT and 2**depth / lanes <= mean_steps * CYCLES_PER_STEP
    if is_shallow and weights.shape[1] == 1:
        splits, leaves = complete_trees(nodes, op.trees, depth)
        targets = first_targets[leaves]
        if (targets == targets[:, :1]).all():
            tables = map(replacement.constant, (splits, weights[leaves, 0], targets[:, 0]))
            return replacement.finish(SweepTrees(*walking, depth, lanes), *inputs, *tables)
    return replacement.finish(WalkTrees(*walking), *inputs)


def _path_lengths(nodes: np.ndarray, trees: int) -> tuple[np.ndarray, np.ndarray]:
    """For each tree, the steps to its deepest leaf, and an estimate of those that a row takes.

    The estimate is the mean depth of the leaves: training splits a node further the more samples reach it.
    """
    is_leaf = nodes[:, COLUMN] == LEAF
    references = np.where(is_leaf, -1, np.cumsum(~is_leaf) - 1)
    links = nodes[~is_leaf, LINK].astype(np.int64)

    def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        both = np.empty_like(first)
        both["longest"] = np.maximum(first["longest"], second["longest"]) + 1
        # Shared children can double the number of paths at each level, so it is kept as a logarithm.
        both["paths"] = np.logaddexp(first["paths"], second["paths"])
        share = np.exp(first["paths"] - both["paths"])
        both["mean"] = share * first["mean"] + (1 - share) * second["mean"] + 1
        return both

    leaf = np.zeros(1, [("longest", np.int64), ("paths", np.float64), ("mean", np.float64)])
    of_roots = fold_up(references[links - 1], references[links], leaf, joined)[references[:trees]]
    return of_roots["longest"], of_roots["mean"]
