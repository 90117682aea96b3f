"""Attention on packed tokens, in which each sequence has only its own span of queries and keys."""

from dynvm.compiler.padding.operators import COUNT, FIRST, START
from dynvm.hybrid.intrinsics import parallel
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.primitive import operator
from dynvm.targets.cpu.attention.panels import attend_part, rows_per_part
from dynvm.targets.cpu.attention.scoring import SOFTMAX_COST, Head, Scoring, clamped
from dynvm.targets.matrices import columns_from, rows_from, transposed
from dynvm.te.compute import broadcast_to


@operator
class CpuPackedAttention(Scoring):
    """The scores of the padded batch have the shape `padded`. The last input is the table of spans."""

    padded: Shape

    @property
    def title(self) -> str:
        return "packed_attention"

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        """This is for spans of equal length, which take the least."""
        return super().flops(out, *inputs) // sizes.maximum(self.padded[0], 1)

    @script
    def kernel(self, *tensors: KernelTensor) -> None:
        q, k, v = self.broadcast(*tensors[:3])
        masks = tuple(broadcast_to(x, self.padded) for x in tensors[3:-2])
        spans, out = tensors[-2], self.untransposed(tensors[-1])
        *batch, length, _ = self.padded
        tokens, columns = self.extents[-2:]
        parts = ceildiv(length, rows_per_part(self))
        work_per_query = length * (q.shape[-1] + columns + SOFTMAX_COST)
        for task in parallel(product(batch) * parts, cost=work_per_query * self.tile.vectors):
            sequence, *at, part = unravel(task, (*batch, parts))
            first = clamped(spans[sequence, FIRST], length)
            start = clamped(spans[sequence, START], tokens)
            count = clamped(spans[sequence, COUNT], length)
            if part * rows_per_part(self) < count:
                head = Head(
                    rows_from(q[0, *at], start, count),
                    rows_from(transposed(k[0, *at]), start, count),
                    rows_from(v[0, *at], start, count),
                    tuple(columns_from(rows_from(x[sequence, *at], first, count), first, count) for x in masks),
                    rows_from(out[0, *at], start, count),
                )
                attend_part(self, head, part)
