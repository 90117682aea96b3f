"""Non-maximum suppression."""

from dynvm.hybrid.intrinsics import allocate, at_most, const_range, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.exprs import Expr
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.builder import Tensor, apply, constant
from dynvm.ops.primitive import ScriptOp, common_dtype, operator
from dynvm.ops.sorting import key_type, sort_descending, sort_key
from dynvm.ops.views import reshape
from dynvm.shape_funcs.symbolic import Operand

# Even if none of so many boxes is dropped, comparing them all takes only some hundredths of a second.
_MOST_IN_A_TASK = 1 << 15
# An estimate, for a list in which most scores are under the floor.
_CYCLES_PER_BOX = 8


@operator
class NonMaxSuppression(ScriptOp):
    """Rows of (batch, class, box). For each batch and class, boxes are kept by falling score, up to `limit`.

    A box is dropped if its intersection over union with a kept one exceeds `overlap`, or, if `filtered`, unless its
    score exceeds `floor`. A box is two opposite corners in either order, or if `centred` a centre and a size.
    """

    limit: Size
    filtered: bool
    centred: bool = False

    def dtype(self, *inputs: HasDType) -> DType:
        common_dtype("non-maximum suppression", *inputs, kinds="float")
        return int64

    @script
    def shape(self, boxes: Operand, scores: Operand, overlap: Operand, floor: Operand) -> Shape:
        assert boxes.ndim == 3 and scores.ndim == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4), (
            f"the boxes {boxes.shape} and the scores {scores.shape} do not fit"
            "\n  hint: they must be [batch, count, 4] and [batch, classes, count]"
        )
        batches, classes, count = scores.shape
        return at_most(batches * classes * min(max(self.limit, 0), count)), 3

    @script
    def corners(self, box: KernelTensor) -> tuple[Expr, Expr, Expr, Expr]:
        """The top, left, bottom and right."""
        a, b, c, d = (box[i] for i in const_range(4))
        if self.centred:
            return a - c / 2, b - d / 2, a + c / 2, b + d / 2
        return min(a, c), min(b, d), max(a, c), max(b, d)

    @script
    def kernel(
        self,
        boxes: KernelTensor,
        scores: KernelTensor,
        overlap: KernelTensor,
        floor: KernelTensor,
        out: KernelTensor,
        total: KernelTensor,
    ) -> None:
        assert 0 <= overlap[()] <= 1, "the threshold on intersection over union must lie between 0 and 1"
        batches, classes, n = scores.shape
        limit = min(max(self.limit, 0), n)
        groups = batches * classes if limit else 0
        counts = allocate((groups,), int64)
        # A task cannot be stopped halfway, so long lists are left to the calling thread.
        if batches * classes > 1 and n <= _MOST_IN_A_TASK:
            for group in parallel(groups, cost=n * _CYCLES_PER_BOX):
                counts[group] = self.suppress(boxes, scores, overlap, floor, group, limit, out)
        else:
            for group in range(groups):
                counts[group] = self.suppress(boxes, scores, overlap, floor, group, limit, out)
        rows = 0
        for group in range(groups):
            for i in range(counts[group]):
                box = out[group * limit + i, 2]
                out[rows, 0], out[rows, 1], out[rows, 2] = group // max(classes, 1), group % max(classes, 1), box
                rows += 1
        total[()] = rows

    @script
    def suppress(
        self,
        boxes: KernelTensor,
        scores: KernelTensor,
        overlap: KernelTensor,
        floor: KernelTensor,
        group: Size,
        limit: Size,
        out: KernelTensor,
    ) -> Size:
        """List the boxes that one class of one batch keeps in its own `limit` rows of `out`, and say how many."""
        batch, label = unravel(group, scores.shape[:2])
        n = scores.shape[2]
        # Sorting passes the candidates back and forth between two rows, and says in which they end up.
        keys = allocate((2, n), key_type(scores.dtype))
        order = allocate((2, n), int64)
        chosen = allocate((5, limit), boxes.dtype)  # the corners and area of the boxes kept
        count, kept = 0, 0
        for j in vectorize(n):
            score = scores[batch, label, j]
            if not self.filtered or score > floor[()]:
                keys[0, count], order[0, count] = sort_key(score), j
                count += 1
        side = sort_descending(keys, order, count)
        for rank in range(count):
            box = order[side, rank]
            top, left, bottom, right = self.corners(boxes[batch, box])
            area = (bottom - top) * (right - left)
            suppressed = False
            for j in vectorize(kept):
                height = min(bottom, chosen[2, j]) - max(top, chosen[0, j])
                width = min(right, chosen[3, j]) - max(left, chosen[1, j])
                shared = height * width
                suppressed |= (height > 0) & (width > 0) & (shared / (area + chosen[4, j] - shared) > overlap[()])
            if not suppressed:
                for field, value in enumerate((top, left, bottom, right, area)):
                    chosen[field, kept] = value
                out[group * limit + kept, 2] = box
                kept += 1
                if kept == limit:
                    break
        return kept


def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: Size, overlap: Tensor, floor: Tensor | None = None, centred: bool = False
) -> Tensor:
    """Of `boxes[batch, count, 4]` with `scores[batch, classes, count]`. Each threshold is a single number."""
    op = NonMaxSuppression(limit, floor is not None, centred)
    overlap = reshape(overlap, ())
    floor = constant(0, boxes.dtype) if floor is None else reshape(floor, ())
    return apply(op, boxes, scores, overlap, floor)
