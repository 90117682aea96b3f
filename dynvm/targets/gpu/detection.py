"""Non-maximum suppression on a GPU: sort the scores, sweep each batch and class in a block, and list what was kept.

The bit mask of which box suppresses which is made for one tile of candidates at a time. So memory is linear in the
number of boxes, and no pair is compared beyond the limit, below the floor, or with a box dropped in an earlier tile.
"""

from typing import TypeAlias

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.gpu import WARP, ballot, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import cast, const_range, popcount
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int64, uint32
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Node
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.detection import NonMaxSuppression
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import warp_and_lane
from dynvm.targets.gpu.division import unsigned_divmod
from dynvm.targets.gpu.prefix_sums import counts_in, scan_counts, scan_table_shape, starts_in
from dynvm.targets.gpu.top_k import ranked

_WARPS = 16  # in a block that sweeps: as many as can have 128 registers a thread, since one block may be all there is
_LIST_THREADS = 256  # a usual size for a block that only copies

# A box's top, left, bottom and right edges, and its area.
_Box: TypeAlias = tuple[Expr, ...]


@script
def _common_length(a_low: Expr, a_high: Expr, b_low: Expr, b_high: Expr) -> Expr:
    """Of two intervals. `min` and `max` would take time to pass on a NaN, which the box's area does anyway."""
    return (a_high if a_high < b_high else b_high) - (a_low if a_low > b_low else b_low)


@script
def _overlaps(a: _Box, b: _Box, threshold: Expr) -> Expr:
    """Whether their intersection over union is above the threshold, so that one suppresses the other."""
    height = _common_length(a[0], a[2], b[0], b[2])
    width = _common_length(a[1], a[3], b[1], b[3])
    common = height * width
    return (height > 0) & (width > 0) and common / (a[4] + b[4] - common) > threshold


@script
def _winners(alive: Expr, rivals: Expr) -> Expr:
    """A bit for each lane that is `alive`, and none of whose `rivals`, which are all in lower lanes, is a winner.

    Each round settles at least one more lane, and as chains of rivals are short, a few rounds usually settle all.
    """
    winners = ballot(alive)
    before = 0
    while winners != before:
        winners, before = ballot(alive & ((rivals & winners) == 0)), winners
    return winners


@operator
class SweepBoxes(ScriptOp):
    """For each batch and class: rows for the boxes kept, their number, and as scratch their edges and areas.

    Every warp holds the same tile, a candidate in each lane, and the warps share out the boxes to compare it with.
    The numbers go in a scan table, which needs no scan if there is only one.
    """

    of: NonMaxSuppression

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return int64, int64, inputs[0].dtype

    @script
    def shape(
        self, boxes: Operand, scores: Operand, overlap: Operand, floor: Operand, order: Operand
    ) -> tuple[Shape, ...]:
        groups = scores.shape[0] * scores.shape[1]
        limit = min(max(self.of.limit, 0), scores.shape[2])
        return (groups, limit, 3), scan_table_shape(groups), (groups, limit, 5)

    @script
    def kernel(
        self,
        boxes: KernelTensor,
        scores: KernelTensor,
        overlap: KernelTensor,
        floor: KernelTensor,
        order: KernelTensor,
        picks: KernelTensor,
        scan_table: KernelTensor,
        chosen: KernelTensor,
    ) -> None:
        """The `scores` are sorted, and `order` has the box of each."""
        groups, limit, _ = picks.shape
        _, classes, n = scores.shape
        for group in blocks(max(groups, 1)):  # Even with no boxes, one block checks the threshold.
            for thread in threads(_WARPS * WARP):
                threshold = overlap[()]
                assert 0 <= threshold <= 1, "the threshold on intersection over union must lie between 0 and 1"
                overlap_masks = shared((WARP,), uint32)
                suppressed_masks = shared((_WARPS,), uint32)
                batch, label = unsigned_divmod(group, classes)
                warp, lane = warp_and_lane(thread)
                kept: Size = 0
                lower_lanes = (cast(1, int64) << lane) - 1
                for first in range(0, n if group < groups else 0, WARP):
                    if kept == limit:
                        break
                    box = order[batch, label, min(first + lane, n - 1)]
                    eligible = first + lane < n
                    if self.of.filtered:
                        score = scores[batch, label, min(first + lane, n - 1)]
                        eligible &= score > floor[()]
                        # NaN sorts first and fails the test, yet what follows it may pass.
                        if not ballot(eligible | (score != score)):
                            break
                    top, left, bottom, right = self.of.corners(boxes[batch, box])

                    # Compare the candidates with the boxes that earlier tiles kept.
                    candidate = (top, left, bottom, right, (bottom - top) * (right - left))
                    is_suppressed = False
                    for slot in range(warp, kept, _WARPS):
                        is_suppressed |= _overlaps(
                            candidate, tuple(chosen[group, slot, i] for i in const_range(5)), threshold
                        )
                    suppressed = ballot(is_suppressed)
                    if lane == 0:
                        suppressed_masks[warp] = cast(suppressed, uint32)

                    # Compare them with each other, for the bit mask of which suppresses which.
                    for rival in range(warp, WARP, _WARPS):
                        hit = ballot(
                            _overlaps(candidate, tuple(shuffle(field, rival) for field in candidate), threshold)
                        )
                        if lane == 0:
                            overlap_masks[rival] = cast(hit, uint32)
                    barrier()

                    # Every warp finds the same winners, and the first stores them.
                    for other_warp in range(_WARPS):
                        suppressed |= int(suppressed_masks[other_warp])
                    winners = _winners(
                        eligible & (((suppressed >> lane) & 1) == 0), int(overlap_masks[lane]) & lower_lanes
                    )
                    place = kept + popcount(winners & lower_lanes)
                    if warp == 0 and (winners >> lane) & 1 and place < limit:
                        picks[group, place, 0], picks[group, place, 1], picks[group, place, 2] = batch, label, box
                        for i, field in enumerate(candidate):
                            chosen[group, place, i] = field
                    kept = min(kept + popcount(winners), limit)
                    barrier()
                if thread == 0:
                    counts_in(scan_table)[group] = kept
                    if groups == 1:
                        scan_table[0, 0] = kept
                        starts_in(scan_table)[0] = 0


@operator
class ListBoxes(ScriptOp):
    """The rows that `SweepBoxes` kept, with no gaps between those of one batch and class and the next."""

    @script
    def shape(self, picks: Operand, scan_table: Operand) -> Shape:
        return picks.shape[0] * picks.shape[1], 3

    @script
    def kernel(self, picks: KernelTensor, scan_table: KernelTensor, out: KernelTensor) -> None:
        for block in blocks(ceildiv(out.shape[0], _LIST_THREADS)):
            for thread in threads(_LIST_THREADS):
                task = block * _LIST_THREADS + thread
                group, place = unsigned_divmod(task, picks.shape[1])
                if task < out.shape[0] and place < counts_in(scan_table)[group]:
                    for field in range(3):
                        out[starts_in(scan_table)[group] + place, field] = picks[group, place, field]


def tune_suppression(node: Node[NonMaxSuppression], constant: list[bool], machine: Gpu) -> list[Node]:
    boxes, scores, overlap, floor = node.inputs
    out, total = node.outputs
    nodes = Replacement(node)
    batches, classes, n = scores.shape
    sorted_scores, order = ranked(nodes, scores, n)
    picks, scan_table, _ = nodes.add_many(SweepBoxes(node.op), boxes, sorted_scores, overlap, floor, order)
    is_one_group = sizes.equal(batches * classes, 1)
    scan_table = scan_counts(nodes, scan_table, is_one_group, total)
    if is_one_group == 1:
        nodes.define(out, Reshape(out.shape), picks)
    else:
        nodes.define(out, ListBoxes(), picks, scan_table)
    return nodes.made
