"""Walks trees of any shape without branching.

Each step of a walk waits for two loads, so a *group* of walks goes in lockstep, to keep the processor busy. They are
those of several rows in one tree, which then stays in the first-level cache, or else of one row in several trees.
A walk that has reached its leaf stays there. The group takes as many steps as a typical path has, and the walks that
are then unfinished join a list of *stragglers*. Those are advanced together, a few steps at a time, until none is left.

Threads share out the *blocks* of rows of a large batch, and the *sections* of the trees for a small one.
"""

from operator import index

from dynvm.hybrid.intrinsics import allocate, cast, const_range, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import int64, uint32
from dynvm.ir.exprs import Integer
from dynvm.ir.sizes import ceildiv
from dynvm.ops.classic.tree_tables import COLUMN, LEAF, LIMIT, LINK
from dynvm.ops.classic.trees import TreeEnsemble, key_of
from dynvm.ops.primitive import operator

GROUP = 8  # With the addresses that they share, this many walks fill x86's registers.
CYCLES_PER_STEP = 3  # an estimate
FEW_ROWS = 3 * GROUP  # Fewer rows than this leave too few stragglers in one tree to advance them together.
_SECTION = 4 * GROUP  # It is a power of two, and small enough that a hundred trees make several.
_STRAGGLERS_AT_ONCE = 4  # Each of these needs a second register, for its row.
_STRAGGLER_STEPS = 3  # between two looks at which stragglers have arrived
_FEWEST_BLOCKS = 8  # Blocks are halved for a batch that has fewer than this many, so that threads can share it.
_MOST_IN_REGISTERS = 6  # The scores of more targets are quicker to add as vectors, in memory.


@operator
class WalkTrees(TreeEnsemble):
    """It also takes the steps for each `GROUP` trees. A block has up to `most_rows` rows, a multiple of two groups.

    Only `is_ragged` forests have paths that are longer than their steps. `mean_steps` is for estimating costs.
    """

    most_rows: int
    mean_steps: int
    is_ragged: bool

    @script
    def kernel(
        self,
        x: KernelTensor,
        columns: KernelTensor,
        nodes: KernelTensor,
        weights: KernelTensor,
        first_targets: KernelTensor,
        steps: KernelTensor,
        out: KernelTensor,
    ) -> None:
        rows = x.shape[0]
        if rows <= self.most_rows:
            self.by_sections(x, columns, nodes, weights, first_targets, steps, out, has_few_rows=False)
            return
        block = self.most_rows // 2 if rows < _FEWEST_BLOCKS * self.most_rows else self.most_rows
        for task in parallel(ceildiv(rows, block), cost=block * self.trees * self.mean_steps * CYCLES_PER_STEP):
            start = task * block
            count = min(block, rows - start)
            keys = allocate((self.most_rows, columns.shape[0]), columns.dtype)
            scores = allocate((self.most_rows, self.targets), out.dtype)
            reached = allocate((self.most_rows, GROUP), uint32)
            self.start_rows(x, columns, start, count, _in_whole_groups(count), keys, scores)
            for first in range(0, self.trees, GROUP):
                trees = min(GROUP, self.trees - first)
                self.descend_rows(keys, count, nodes, steps, first, trees, reached)
                for row in range(count):
                    self.add_votes(reached[row], trees, nodes, weights, first_targets, scores[row])
            self.store_rows(scores, start, count, out)

    @script
    def by_sections(
        self,
        x: KernelTensor,
        columns: KernelTensor,
        nodes: KernelTensor,
        weights: KernelTensor,
        first_targets: KernelTensor,
        steps: KernelTensor,
        out: KernelTensor,
        has_few_rows: bool,
    ) -> None:
        """The threads only find the leaves. The votes are combined afterwards, so their order is that of the trees.

        A caller that knows that there are under `FEW_ROWS` says so, which saves the code for more.
        """
        rows = x.shape[0]
        sections = ceildiv(self.trees, _SECTION)
        padded = rows if has_few_rows or rows < FEW_ROWS else _in_whole_groups(rows)
        keys = allocate((padded, columns.shape[0]), columns.dtype)
        scores = allocate((padded, self.targets), out.dtype)
        reached = allocate((sections, padded, _SECTION), uint32)
        self.start_rows(x, columns, 0, rows, padded, keys, scores)
        for task in parallel(sections, cost=rows * _SECTION * self.mean_steps * CYCLES_PER_STEP):
            first = task * _SECTION
            count = min(_SECTION, self.trees - first)
            if has_few_rows or rows < FEW_ROWS:
                self.descend_trees(keys, rows, nodes, steps, first, count, reached[task])
            else:
                self.descend_rows(keys, rows, nodes, steps, first, count, reached[task])
        for section in range(sections):
            trees = min(_SECTION, self.trees - section * _SECTION)
            for row in range(rows):
                self.add_votes(reached[section, row], trees, nodes, weights, first_targets, scores[row])
        self.store_rows(scores, 0, rows, out)

    @script
    def start_rows(
        self,
        x: KernelTensor,
        columns: KernelTensor,
        start: Integer,
        count: Integer,
        padded: Integer,
        keys: KernelTensor,
        scores: KernelTensor,
    ) -> None:
        """The last of the `count` rows is repeated until there are `padded`."""
        for row in range(padded):
            keys[row, LEAF] = ~cast(0, keys.dtype)
            for column in range(1, columns.shape[0]):
                keys[row, column] = key_of(x, columns, start + min(row, count - 1), column)
            for target in range(self.targets):
                scores[row, target] = cast(self.identity, scores.dtype)

    @script
    def store_rows(self, scores: KernelTensor, start: Integer, count: Integer, out: KernelTensor) -> None:
        for row in range(count):
            for target in range(self.targets):
                out[start + row, target] = scores[row, target]

    @script
    def descend_rows(
        self,
        keys: KernelTensor,
        rows: Integer,
        nodes: KernelTensor,
        steps: KernelTensor,
        first_tree: Integer,
        trees: Integer,
        reached: KernelTensor,
    ) -> None:
        """Set `reached[row, i]` to the row's leaf in tree `first_tree + i`, for a group of rows at a time."""
        stragglers = allocate((self.most_rows + _STRAGGLERS_AT_ONCE,), uint32)
        for tree in range(trees):
            count = 0
            depth = int(steps[(first_tree + tree) // GROUP])
            for row in range(0, rows, GROUP):
                walks = tuple((i, tree) for i in const_range(GROUP))
                count = self.walk_group(walks, row, first_tree, depth, keys, nodes, reached, stragglers, count)
            if self.is_ragged:
                _finish(stragglers, count, keys, nodes, reached)

    @script
    def descend_trees(
        self,
        keys: KernelTensor,
        rows: Integer,
        nodes: KernelTensor,
        steps: KernelTensor,
        first_tree: Integer,
        trees: Integer,
        reached: KernelTensor,
    ) -> None:
        """As `descend_rows`, for a group of trees at a time."""
        stragglers = allocate((FEW_ROWS * _SECTION + _STRAGGLERS_AT_ONCE,), uint32)
        count = 0
        for tree in range(0, trees, GROUP):
            depth = int(steps[(first_tree + tree) // GROUP])
            for row in range(rows):
                walks = tuple((0, tree + i) for i in const_range(GROUP))
                count = self.walk_group(walks, row, first_tree, depth, keys, nodes, reached, stragglers, count)
        if self.is_ragged:
            _finish(stragglers, count, keys, nodes, reached)

    @script
    def walk_group(
        self,
        walks: tuple[tuple[int, Integer], ...],
        first_row: Integer,
        first_tree: Integer,
        depth: Integer,
        keys: KernelTensor,
        nodes: KernelTensor,
        reached: KernelTensor,
        stragglers: KernelTensor,
        count: Integer,
    ) -> Integer:
        """Take `depth` steps from the root for each of `walks`, and give the new `count` of stragglers.

        A walk is a row and a tree, counted from the first ones. The last tree stands in for any beyond it.
        """
        at = allocate((GROUP,), int64)
        for i, (_row, tree) in enumerate(walks):
            at[i] = min(first_tree + tree, self.trees - 1)
        for _ in range(depth):
            for i, (row, _tree) in enumerate(walks):
                at[i] = _step(nodes, at[i], keys, first_row, row)
        for i, (row, tree) in enumerate(walks):
            reached[first_row + row, tree] = cast(at[i], uint32)
            if self.is_ragged:
                stragglers[count] = cast((first_row + row) * reached.shape[1] + tree, uint32)
                count = count + int(nodes[at[i], COLUMN] != LEAF)
        return count

    @script
    def add_votes(
        self,
        reached: KernelTensor,
        trees: Integer,
        nodes: KernelTensor,
        weights: KernelTensor,
        first_targets: KernelTensor,
        scores: KernelTensor,
    ) -> None:
        """Combine into one row's `scores` the votes of the first `trees` leaves that it has `reached`."""
        width = weights.shape[1]
        if width == self.targets <= _MOST_IN_REGISTERS:
            # Unlike a variable, scratch is never summed in blocks, and with constant indices it is still registers.
            held = allocate((width,), scores.dtype)
            for j in const_range(width):
                held[j] = scores[j]
            for tree in range(trees):
                leaf = int(nodes[int(reached[tree]), LIMIT])
                for j in const_range(width):
                    held[j] = self.combined(held[j], weights[leaf, j])
            for j in const_range(width):
                scores[j] = held[j]
        else:
            for tree in range(trees):
                leaf = int(nodes[int(reached[tree]), LIMIT])
                first = int(first_targets[leaf])
                for j in vectorize(width):
                    scores[first + j] = self.combined(scores[first + j], weights[leaf, j])


@script
def _in_whole_groups(rows: Integer) -> Integer:
    return (rows + GROUP - 1) & -GROUP


@script
def _step(nodes: KernelTensor, at: Integer, keys: KernelTensor, first_row: Integer, row: int) -> Integer:
    """The constant `row` is added last, so that it becomes part of the instruction and takes no register."""
    node = nodes[at]
    in_first_row = int(node[COLUMN]) + first_row * keys.shape[1]
    key = keys.reshape(keys.size)[in_first_row + row * keys.shape[1]]
    return int(node[LINK]) - int(key < node[LIMIT])


@script
def _finish(
    stragglers: KernelTensor, count: Integer, keys: KernelTensor, nodes: KernelTensor, reached: KernelTensor
) -> None:
    """Take the walks at the first `count` of these places in `reached` to their leaves."""
    row_shift = index(reached.shape[1]).bit_length() - 1  # The width is a power of two.
    walks = reached.reshape(reached.size)
    at = allocate((_STRAGGLERS_AT_ONCE,), int64)
    left = count
    while left > 0:
        # The last place is repeated to fill a batch. Its copies read before any of them writes, so they agree.
        for i in const_range(_STRAGGLERS_AT_ONCE - 1):
            stragglers[left + i] = stragglers[left - 1]
        kept = 0
        for start in range(0, left, _STRAGGLERS_AT_ONCE):
            places = tuple(int(stragglers[start + i]) for i in const_range(_STRAGGLERS_AT_ONCE))
            for i, place in enumerate(places):
                at[i] = int(walks[place])
            for _ in const_range(_STRAGGLER_STEPS):
                for i, place in enumerate(places):
                    at[i] = _step(nodes, at[i], keys, place >> row_shift, 0)
            for i, place in enumerate(places):
                walks[place] = cast(at[i], uint32)
                stragglers[kept] = cast(place, uint32)
                kept += int(nodes[at[i], COLUMN] != LEAF)
        left = kept
