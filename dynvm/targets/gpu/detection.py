"""Non-maximum suppression on a GPU: sort the scores, sweep each batch and class in a block, and list what was kept.

The bit mask of which box suppresses which is made for one tile of candidates at a time. So memory is linear in the
number of boxes, and no pair is compared beyond the limit, below the floor, or with a box dropped in an earlier tile.
"""

from typing import Any

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.gpu import WARP, ballot, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import cast, const_range, popcount
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int64, uint32
from dynvm.ir.graph import Node
from dynvm.ir.sizes import Shape, ceildiv
from dynvm.ops.detection import NonMaxSuppression
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import warp_and_lane
from dynvm.targets.gpu.division import divided
from dynvm.targets.gpu.prefix_sums import by_block, completed, ledger_shape
from dynvm.targets.gpu.top_k import ranked

_WARPS = 16
_LISTERS = 256


@script
def _shared_length(a_low: Any, a_high: Any, b_low: Any, b_high: Any) -> Any:
    """`min` and `max` would take time to pass on a NaN, which the box's area does anyway."""
    return (a_high if a_high < b_high else b_high) - (a_low if a_low > b_low else b_low)


@script
def _overlaps(a: Any, b: Any, threshold: Any) -> Any:
    """Whether one box suppresses the other. Each is four edges and an area."""
    height, width = _shared_length(a[0], a[2], b[0], b[2]), _shared_length(a[1], a[3], b[1], b[3])
    common = height * width
    return (height > 0) & (width > 0) and common / (a[4] + b[4] - common) > threshold


@script
def _winners(alive: Any, rivals: Any) -> Any:
    """A bit for each lane that is `alive`, and none of whose `rivals`, which are all in lower lanes, is a winner.

    Each round settles at least one more lane, and as chains of rivals are short, a few rounds usually settle all.
    """
    winners, before = ballot(alive), 0
    while winners != before:
        winners, before = ballot(alive & (rivals & winners == 0)), winners
    return winners


@operator
class SweepBoxes(ScriptOp):
    """For each batch and class: rows for the boxes kept, their number, and as scratch their edges and areas.

    Every warp holds the same tile, a candidate in each lane, and the warps share out the boxes to compare it with.
    The numbers go in a ledger, which is complete if there is only one.
    """

    of: NonMaxSuppression

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return int64, int64, inputs[0].dtype

    @script
    def shape(self, boxes: Operand, scores: Operand, overlap: Operand, floor: Operand, order: Operand) -> Shape:
        groups, limit = scores.shape[0] * scores.shape[1], min(max(self.of.limit, 0), scores.shape[2])
        return (groups, limit, 3), ledger_shape(groups), (groups, limit, 5)

    @script
    def kernel(
        self,
        boxes: KernelTensor,
        scores: KernelTensor,
        overlap: KernelTensor,
        floor: KernelTensor,
        order: KernelTensor,
        picks: KernelTensor,
        ledger: KernelTensor,
        chosen: KernelTensor,
    ) -> None:
        """The `scores` are sorted, and `order` has the box of each."""
        (groups, limit, _), (_, classes, n) = picks.shape, scores.shape
        for group in blocks(max(groups, 1)):
            for thread in threads(_WARPS * WARP):
                threshold = overlap[()]
                assert 0 <= threshold <= 1, "the threshold on intersection over union must lie between 0 and 1"
                clashes, beaten = shared((WARP,), uint32), shared((_WARPS,), uint32)
                (batch, label), (warp, lane), kept = divided(group, classes), warp_and_lane(thread), 0
                below = (cast(1, int64) << lane) - 1
                for first in range(0, n if group < groups else 0, WARP):
                    if kept == limit:
                        break
                    box, eligible = order[batch, label, min(first + lane, n - 1)], first + lane < n
                    if self.of.filtered:
                        score = scores[batch, label, min(first + lane, n - 1)]
                        eligible &= score > floor[()]
                        # NaN sorts first and fails the test, yet what follows it may pass.
                        if not ballot(eligible | (score != score)):
                            break
                    top, left, bottom, right = self.of.corners(boxes[batch, box])
                    own, lost = (top, left, bottom, right, (bottom - top) * (right - left)), False
                    for slot in range(warp, kept, _WARPS):
                        lost |= _overlaps(own, tuple(chosen[group, slot, i] for i in const_range(5)), threshold)
                    losers = ballot(lost)
                    if lane == 0:
                        beaten[warp] = cast(losers, uint32)
                    for rival in range(warp, WARP, _WARPS):
                        hit = ballot(_overlaps(own, tuple(shuffle(field, rival) for field in own), threshold))
                        if lane == 0:
                            clashes[rival] = cast(hit, uint32)
                    barrier()
                    for each in range(_WARPS):
                        losers |= int(beaten[each])
                    winners = _winners(eligible & (losers >> lane & 1 == 0), int(clashes[lane]) & below)
                    place = kept + popcount(winners & below)
                    if warp == 0 and winners >> lane & 1 and place < limit:
                        picks[group, place, 0], picks[group, place, 1], picks[group, place, 2] = batch, label, box
                        for i, field in enumerate(own):
                            chosen[group, place, i] = field
                    kept = min(kept + popcount(winners), limit)
                    barrier()
                if thread == 0:
                    by_block(ledger, 0)[group] = kept
                    if groups == 1:
                        ledger[0, 0], by_block(ledger, 1)[0] = kept, 0


@operator
class ListBoxes(ScriptOp):
    """The rows that `SweepBoxes` kept, with no gaps between those of one batch and class and the next."""

    @script
    def shape(self, picks: Operand, ledger: Operand) -> Shape:
        return picks.shape[0] * picks.shape[1], 3

    @script
    def kernel(self, picks: KernelTensor, ledger: KernelTensor, out: KernelTensor) -> None:
        for block in blocks(ceildiv(out.shape[0], _LISTERS)):
            for thread in threads(_LISTERS):
                task = block * _LISTERS + thread
                group, place = divided(task, picks.shape[1])
                if task < out.shape[0] and place < by_block(ledger, 0)[group]:
                    for field in range(3):
                        out[by_block(ledger, 1)[group] + place, field] = picks[group, place, field]


def tune_suppression(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    (boxes, scores, overlap, floor), (out, total), nodes = node.inputs, node.outputs, Replacement(node)
    batches, classes, n = scores.shape
    falling, order = ranked(nodes, scores, n)
    picks, ledger, _ = nodes.add_many(SweepBoxes(node.op), boxes, falling, overlap, floor, order)
    alone = sizes.equal(batches * classes, 1)
    ledger = completed(nodes, ledger, alone, total)
    if alone == 1:
        nodes.define(out, Reshape(out.shape), picks)
    else:
        nodes.define(out, ListBoxes(), picks, ledger)
    return nodes.made
