"""Walks trees of any shape without branching.

Each step of a walk waits for two loads, so a *group* of trees is walked in lockstep, which keeps the processor busy.
A walk that has reached its leaf stays there. The group takes as many steps as a typical path has, and the walks that
are then unfinished join a list of *stragglers*. Those are advanced together, a few steps at a time, until none is left.

A task takes a block of rows through one group after another, so the group's nodes stay in the first-level cache.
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
_STRAGGLERS_AT_ONCE = 4  # Each of these needs a second register, for its row.
_STRAGGLER_STEPS = 3  # between two looks at which stragglers have arrived
_FEWEST_BLOCKS = 8  # A batch is cut into this many blocks if they can have `FEWEST_ROWS`, so that threads can share it.
FEWEST_ROWS = 16  # Fewer rows do not repay fetching a group's nodes, so threads then share out the trees instead.
_SECTION = 8 * GROUP  # the trees in such a share
_MOST_IN_REGISTERS = 6  # The scores of more targets are quicker to add as vectors, in memory.
CYCLES_PER_STEP = 3  # an estimate


@operator
class WalkTrees(TreeEnsemble):
    """It also takes the number of steps for each group. A block has up to `most_rows` rows.

    Only `is_ragged` forests have paths that are longer than their group's steps. `mean_steps` is for estimating costs.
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
        if rows < FEWEST_ROWS:
            self.by_sections(x, columns, nodes, weights, first_targets, steps, out)
            return
        block = min(max(ceildiv(rows, _FEWEST_BLOCKS), FEWEST_ROWS), self.most_rows)
        for task in parallel(ceildiv(rows, block), cost=block * self.trees * self.mean_steps * CYCLES_PER_STEP):
            start = task * block
            count = min(block, rows - start)
            keys = allocate((self.most_rows, columns.shape[0]), columns.dtype)
            scores = allocate((self.most_rows, self.targets), out.dtype)
            reached = allocate((self.most_rows, GROUP), uint32)
            self.start_rows(x, columns, start, count, keys, scores)
            for group in range(steps.size):
                self.descend(keys, count, nodes, steps, group, 1, reached)
                trees = min(GROUP, self.trees - group * GROUP)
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
    ) -> None:
        """The threads only find the leaves. The votes are combined afterwards, so their order is that of the trees."""
        rows = x.shape[0]
        sections = ceildiv(self.trees, _SECTION)
        groups = _SECTION // GROUP
        keys = allocate((rows, columns.shape[0]), columns.dtype)
        scores = allocate((rows, self.targets), out.dtype)
        reached = allocate((sections, rows, _SECTION), uint32)
        self.start_rows(x, columns, 0, rows, keys, scores)
        for task in parallel(sections, cost=rows * _SECTION * self.mean_steps * CYCLES_PER_STEP):
            count = min(groups, steps.size - task * groups)
            self.descend(keys, rows, nodes, steps, task * groups, count, reached[task])
        for row in range(rows):
            for section in range(sections):
                trees = min(_SECTION, self.trees - section * _SECTION)
                self.add_votes(reached[section, row], trees, nodes, weights, first_targets, scores[row])
        self.store_rows(scores, 0, rows, out)

    @script
    def start_rows(
        self,
        x: KernelTensor,
        columns: KernelTensor,
        start: Integer,
        count: Integer,
        keys: KernelTensor,
        scores: KernelTensor,
    ) -> None:
        for row in range(count):
            keys[row, LEAF] = ~cast(0, keys.dtype)
            for column in range(1, columns.shape[0]):
                keys[row, column] = key_of(x, columns, start + row, column)
            for target in range(self.targets):
                scores[row, target] = cast(self.identity, scores.dtype)

    @script
    def store_rows(self, scores: KernelTensor, start: Integer, count: Integer, out: KernelTensor) -> None:
        for row in range(count):
            for target in range(self.targets):
                out[start + row, target] = scores[row, target]

    @script
    def descend(
        self,
        keys: KernelTensor,
        rows: Integer,
        nodes: KernelTensor,
        steps: KernelTensor,
        first_group: Integer,
        groups: Integer,
        reached: KernelTensor,
    ) -> None:
        """Set `reached[row, i]` to the row's leaf in tree `i` of these groups. The last tree pads the last group."""
        width = reached.shape[1]
        stragglers = allocate((FEWEST_ROWS * _SECTION + self.most_rows * GROUP + _STRAGGLERS_AT_ONCE,), uint32)
        at = allocate((GROUP,), int64)
        count = 0
        for group in range(groups):
            for row in range(rows):
                for i in const_range(GROUP):
                    at[i] = min((first_group + group) * GROUP + i, self.trees - 1)
                for _ in range(int(steps[first_group + group])):
                    for i in const_range(GROUP):
                        at[i] = _step(nodes, at[i], keys[row])
                for i in const_range(GROUP):
                    reached[row, group * GROUP + i] = cast(at[i], uint32)
                    if self.is_ragged:
                        stragglers[count] = cast(row * width + group * GROUP + i, uint32)
                        count += int(nodes[at[i], COLUMN] != LEAF)
        if self.is_ragged:
            _finish(stragglers, count, keys, nodes, reached)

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
def _step(nodes: KernelTensor, at: Integer, keys: KernelTensor) -> Integer:
    node = nodes[at]
    return int(node[LINK]) - int(keys[int(node[COLUMN])] < node[LIMIT])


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
                    at[i] = _step(nodes, at[i], keys[place >> row_shift])
            for i, place in enumerate(places):
                walks[place] = cast(at[i], uint32)
                stragglers[kept] = cast(place, uint32)
                kept += int(nodes[at[i], COLUMN] != LEAF)
        left = kept
