"""Evaluates shallow trees with a row in each lane of a vector.

Each tree is padded to a complete one. Every split is compared for every row, and picks between the values of its two
subtrees. That is more comparisons than a walk makes, but all lanes read the same node, so nothing is gathered and no
load waits for another. Small batches, which would leave most lanes empty, are walked.
"""

import numpy as np

from dynvm.hybrid.intrinsics import allocate, bitcast, cast, const_range, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.exprs import Expr, Integer, select
from dynvm.ir.sizes import ceildiv
from dynvm.ops.classic.tree_tables import COLUMN, LEAF, LIMIT, LINK
from dynvm.ops.classic.trees import key_of
from dynvm.ops.primitive import operator
from dynvm.targets.cpu.trees.walking import CYCLES_PER_STEP, FEW_ROWS, WalkTrees

_VECTORS = 4  # Each node that is loaded serves this many vectors of rows.


def complete_trees(nodes: np.ndarray, trees: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """For each tree, its splits as a column and a signed limit, and its leaves' rows of weights.

    The children of split `i` are `2 * i + 1` and `2 * i + 2`. A leaf above the bottom is both of its own children.
    """
    level = np.arange(trees).reshape(trees, 1)
    levels = []
    for _ in range(depth):
        levels.append(level)
        second = nodes[level, LINK].astype(np.int64)
        level = np.stack([second - (nodes[level, COLUMN] != LEAF), second], axis=2).reshape(trees, -1)
    splits = nodes[np.concatenate(levels, axis=1)][..., [COLUMN, LIMIT]].view(f"i{nodes.itemsize}")
    splits[..., LIMIT] ^= np.iinfo(splits.dtype).min  # x86 compares only signed vectors.
    return splits, nodes[level, LIMIT].astype(np.int64)


@operator
class SweepTrees(WalkTrees):
    """It also takes the `complete_trees`, with a weight for each leaf, and the one target that each tree votes for."""

    depth: int
    lanes: int

    @script
    def kernel(
        self,
        x: KernelTensor,
        columns: KernelTensor,
        nodes: KernelTensor,
        weights: KernelTensor,
        first_targets: KernelTensor,
        steps: KernelTensor,
        splits: KernelTensor,
        leaves: KernelTensor,
        tree_targets: KernelTensor,
        out: KernelTensor,
    ) -> None:
        rows = x.shape[0]
        block = _VECTORS * self.lanes
        if rows < FEW_ROWS and rows * self.mean_steps * CYCLES_PER_STEP < _VECTORS << self.depth:
            self.by_sections(x, columns, nodes, weights, first_targets, steps, out, has_few_rows=True)
            return
        for task in parallel(ceildiv(rows, block), cost=self.trees * _VECTORS << self.depth):
            start = task * block
            count = min(block, rows - start)
            keys = allocate((columns.shape[0], block), splits.dtype)
            scores = allocate((self.targets, block), out.dtype)
            self.start_block(x, columns, start, count, keys, scores)
            for tree in range(self.trees):
                target = int(tree_targets[tree])
                for lane in vectorize(self.lanes):
                    votes = self.votes_under(0, splits[tree], leaves[tree], keys, lane)
                    for i, vote in enumerate(votes):
                        place = i * self.lanes + lane
                        scores[target, place] = self.combined(scores[target, place], vote)
            for row in range(count):
                for j in range(self.targets):
                    out[start + row, j] = scores[j, row]

    @script
    def start_block(
        self,
        x: KernelTensor,
        columns: KernelTensor,
        start: Integer,
        count: Integer,
        keys: KernelTensor,
        scores: KernelTensor,
    ) -> None:
        """The lanes beyond `count` repeat the last row."""
        block = keys.shape[1]
        for row in vectorize(block):
            keys[LEAF, row] = 0
        for column in range(1, columns.shape[0]):
            for row in vectorize(block):
                key = key_of(x, columns, start + min(row, count - 1), column)
                keys[column, row] = bitcast(key, keys.dtype) ^ keys.dtype.lowest
        for target in range(self.targets):
            for row in vectorize(block):
                scores[target, row] = cast(self.identity, scores.dtype)

    @script
    def votes_under(
        self, node: int, splits: KernelTensor, leaves: KernelTensor, keys: KernelTensor, lane: Integer
    ) -> tuple[Expr, ...]:
        """For this lane of each vector, the weight of the leaf that its row reaches from `node`."""
        if node >= splits.shape[0]:
            weight = leaves[node - splits.shape[0]]
            return tuple(weight for _ in const_range(_VECTORS))
        firsts = self.votes_under(2 * node + 1, splits, leaves, keys, lane)
        seconds = self.votes_under(2 * node + 2, splits, leaves, keys, lane)
        column, limit = int(splits[node, COLUMN]), splits[node, LIMIT]
        votes = tuple(
            select(keys[column, i * self.lanes + lane] < limit, firsts[i], seconds[i]) for i in const_range(_VECTORS)
        )
        return votes
