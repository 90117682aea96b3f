"""Non-maximum suppression on a GPU: sort the scores, sweep each batch and class in a block, and list what was kept.

The bit mask of which box suppresses which is made for one tile of candidates at a time. So memory is linear in the
number of boxes, and no pair is compared beyond the limit, below the floor, or with a box dropped in an earlier tile.
"""

from typing import Any

from dynvm.hybrid.gpu import WARP, ballot, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import cast, const_range, popcount, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import DType, int64
from dynvm.ir.graph import Node
from dynvm.ir.sizes import Size, ceildiv
from dynvm.ops.detection import NonMaxSuppression
from dynvm.ops.primitive import Primitive, operator
from dynvm.ops.sources import Reshape
from dynvm.tuning.gpu.scan import Offsets
from dynvm.tuning.gpu.sorting import ranking
from dynvm.tuning.nodes import Nodes

_WARPS = 16
_LISTERS = 256


@script
def _overlaps(a: Any, b: Any, threshold: Any) -> Any:
    """Whether one box suppresses the other. Each is four edges and an area."""
    height, width = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    common = height * width
    return height > 0 and width > 0 and common / (a[4] + b[4] - common) > threshold


@operator
class SweepBoxes(Primitive):
    """For each batch and class: the boxes kept, how many they are, and as scratch their edges and areas.

    Every warp holds the same tile, a candidate in each lane, and the warps share out the boxes to compare it with.
    """

    of: NonMaxSuppression

    def dtype(self, *inputs: Any) -> tuple[DType, ...]:
        return int64, int64, inputs[0].dtype

    @script
    def shape(self, boxes: Any, scores: Any, overlap: Any, floor: Any, order: Any) -> Any:
        groups, limit = order.shape[0], min(max(self.of.limit, 0), order.shape[1])
        return (groups, limit), (groups,), (groups, limit, 5)

    @script
    def kernel(
        self, boxes: Any, scores: Any, overlap: Any, floor: Any, order: Any, picks: Any, counts: Any, chosen: Any
    ) -> None:
        (groups, limit), (_, classes, n) = picks.shape, scores.shape
        for group in blocks(max(groups, 1)):
            for thread in threads(_WARPS * WARP):
                threshold = overlap[()]
                assert 0 <= threshold <= 1, "the threshold on intersection over union must lie between 0 and 1"
                victims, beaten = shared((WARP,), int64), shared((_WARPS,), int64)
                batch, warp, lane, kept = group // classes, thread // WARP, thread % WARP, 0
                for first in range(0, n if group < groups else 0, WARP):
                    box = order[group, min(first + lane, n - 1)]
                    eligible = first + lane < n
                    if self.of.filtered:
                        score = scores[batch, group % classes, box]
                        eligible &= score > floor[()]
                        # NaN sorts first and fails the test, yet what follows it may pass.
                        if not ballot(eligible | (score != score)):
                            break
                    if kept == limit:
                        break
                    top, left, bottom, right = self.of.corners(boxes[batch, box])
                    own, lost = (top, left, bottom, right, (bottom - top) * (right - left)), False
                    for slot in range(warp, kept, _WARPS):
                        lost |= _overlaps(own, tuple(chosen[group, slot, i] for i in const_range(5)), threshold)
                    losers = ballot(lost)
                    if lane == 0:
                        beaten[warp] = losers
                    for rival in range(warp, WARP, _WARPS):
                        hit = ballot(_overlaps(own, tuple(shuffle(field, rival) for field in own), threshold))
                        if lane == 0:
                            victims[rival] = hit
                    barrier()
                    winners = self.sweep(ballot(eligible), beaten, victims, limit - kept)
                    if warp == 0 and winners >> lane & 1:
                        place = kept + popcount(winners & (cast(1, int64) << lane) - 1)
                        picks[group, place] = box
                        for i, field in enumerate(own):
                            chosen[group, place, i] = field
                    kept += popcount(winners)
                    barrier()
                if thread == 0 and group < groups:
                    counts[group] = kept

    @script
    def sweep(self, alive: Any, beaten: Any, victims: Any, room: Any) -> Any:
        """A bit for each candidate of the tile that is kept."""
        for warp in range(_WARPS):
            alive &= ~beaten[warp]
        winners = 0
        while alive and room > 0:
            winners |= alive & -alive
            alive &= (alive - 1) & ~victims[trailing_zeros(alive)]
            room -= 1
        return winners


@operator
class ListBoxes(Primitive):
    """Rows of (batch, class, box) for what `SweepBoxes` kept, each group's from its start."""

    classes: Size

    @script
    def shape(self, picks: Any, counts: Any, starts: Any) -> Any:
        return picks.size, 3

    @script
    def kernel(self, picks: Any, counts: Any, starts: Any, out: Any) -> None:
        for block in blocks(ceildiv(picks.size, _LISTERS)):
            for thread in threads(_LISTERS):
                task = block * _LISTERS + thread
                group, place = task // picks.shape[1], task % picks.shape[1]
                if task < picks.size and place < counts[group]:
                    row = out[starts[group] + place]
                    row[0], row[1], row[2] = group // self.classes, group % self.classes, picks[group, place]


def tune_suppression(node: Node, constant: list[bool], target: Any) -> list[Node]:
    scores, (out, total), nodes = node.inputs[1], node.outputs, Nodes(node)
    batches, classes, n = scores.type.shape
    order = nodes.add(Reshape((batches * classes, n)), ranking(nodes, scores, n))
    picks, counts, _ = nodes.add_many(SweepBoxes(node.op), *node.inputs, order)
    starts, _ = nodes.add_many(Offsets(), counts, given=(None, total))
    nodes.define(out, ListBoxes(classes), picks, counts, starts)
    return nodes.made
