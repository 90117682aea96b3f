"""What both of the CPU's algorithms for attention do with one score, one weight and one result."""

from collections.abc import Sequence
from typing import NamedTuple

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import encodings, exprs, sizes
from dynvm.ir.dtypes import DType, float32
from dynvm.ir.exprs import Expr, Integer, Scalar
from dynvm.ir.sizes import Size
from dynvm.ops.primitive import operator
from dynvm.ops.scores import Term, rounding_term, term_element
from dynvm.targets.attention import AttentionKernel
from dynvm.targets.cpu.streaming import Streaming
from dynvm.targets.cpu.tile import Tile

# A score's share of the softmax takes about as long as this many multiply-adds.
SOFTMAX_COST = 24


class Head(NamedTuple):
    """The matrices of one head. The keys have a row each, as the values do."""

    q: KernelTensor
    k: KernelTensor
    v: KernelTensor
    extras: Sequence[KernelTensor]
    out: KernelTensor


@script
def clamped(position: Size, keys: Size) -> Size:
    """A position among the keys, which a loop has found, as a size that a view can take."""
    return sizes.minimum(sizes.maximum(position, 0), keys)


@operator
class Scoring(AttentionKernel):
    """The first three attributes are those of `Attention`."""

    rounds_weights: DType | Term | None
    sink: Term | None
    skips_hidden: bool
    tile: Tile
    streaming: Streaming

    def sink_of(self, extras: Sequence[KernelTensor], row: Integer) -> Expr:
        """A query's further score, or minus infinity, which has no weight."""
        if self.sink is None:
            return exprs.cast(-float("inf"), float32)
        elements = [self.widened(x[row, 0], dtype) for x, dtype in zip(extras, self.input_dtypes[3:], strict=True)]
        return term_element(self.sink, None, elements)

    def rounded(self, weight: Expr, rounding: DType | Term) -> Expr:
        return term_element(rounding_term(rounding), weight, ())

    def finished(self, mixed: Expr, factor: Scalar) -> Expr:
        """An element of the result. `factor` is one over the total weight, which rounded weights already hold."""
        inverse = exprs.cast(factor, float32)
        y = mixed if self.rounds_weights else mixed * inverse
        if self.drops_nan:
            y = exprs.select(inverse != inverse, 0.0, y)
        return encodings.encode(y, self.result, False, "nearest") if self.result.is_narrow else y
