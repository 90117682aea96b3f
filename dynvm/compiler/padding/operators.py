"""Operators on *packed* tensors, which hold the kept tokens of all sequences as one sequence in a batch of one.

Each sequence keeps one run of its tokens, which is its *span*. The table of spans has a row for each sequence.
"""

from dynvm.hybrid.intrinsics import at_most
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.graph import TensorType, attributes_of
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.attention import Attention
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.creation import positions
from dynvm.ops.indexing import Take
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.shape_funcs.symbolic import Operand

# The columns of the table: where a span begins in its sequence, where it begins when packed, and its length.
FIRST, START, COUNT = range(3)


@operator
class FindSpans(ScriptOp):
    """The shortest spans that cover the tokens which are `needed[sequence, token]`, but never an empty one.

    It gives their table, and for each packed token its row-major position in `needed`.
    """

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return int64, int64

    @script
    def shape(self, needed: Operand) -> tuple[Shape, Shape]:
        return (needed.shape[0], 3), (at_most(needed.size),)

    @script
    def kernel(self, needed: KernelTensor, spans: KernelTensor, sources: KernelTensor, total: KernelTensor) -> None:
        sequences, length = needed.shape
        start = 0
        for sequence in range(sequences):
            first, stop = 0, length
            while stop > 1 and not needed[sequence, stop - 1]:
                stop -= 1
            while first < stop - 1 and not needed[sequence, first]:
                first += 1
            spans[sequence, FIRST] = first
            spans[sequence, START] = start
            spans[sequence, COUNT] = stop - first
            for token in range(stop - first):
                sources[start + token] = sequence * length + first + token
            start += int(stop - first)
        total[()] = start


@operator
class TakeRows(Take):
    """A `Take` whose data is computed in full, so that a bad index in the padding is still refused."""

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED if position == 0 else super().access(position, out, *inputs)


def pack(x: Tensor, sources: Tensor) -> Tensor:
    """From `[sequences, length, ...]` to `[1, tokens, ...]`."""
    sequences, length, *features = x.shape
    rows = apply(TakeRows(0), views.with_shape(x, (sequences * length, *features)), sources)
    return views.unsqueeze(rows, [0])


def unpack(x: Tensor, spans: Tensor, length: Size) -> Tensor:
    """From `[1, tokens, ...]` to `[sequences, length, ...]`. A token that was left out copies the nearest kept one."""
    first, start, count = (views.narrow(spans, 1, column, 1) for column in (FIRST, START, COUNT))
    within = ew.clip(ew.subtract(positions((1, length), 1), first), 0, ew.subtract(count, 1))
    return apply(TakeRows(0), views.with_shape(x, x.shape[1:]), ew.add(start, within))


@operator
class PackedAttention(Attention):
    """Attention within each span, for keys outside it that are known to have no weight.

    q, k, v and the result are packed. `extents` and the further inputs are those of the padded batch. The last two
    inputs are what `FindSpans` gives.
    """

    @script
    def shape(self, q: Operand, k: Operand, v: Operand, *extras: Operand) -> Shape:
        return (1, *self.extents[1:-2], q.shape[-2], v.shape[-1])

    def decompose(self, q: Tensor, k: Tensor, v: Tensor, *extras: Tensor) -> Tensor:
        *masks, spans, sources = extras

        def padded(x: Tensor, axis: int) -> Tensor:
            return views.move_axis(unpack(views.move_axis(x, axis, 1), spans, self.extents[-1]), 1, axis)

        y = apply(Attention(**attributes_of(self)), padded(q, -2), padded(k, -1), padded(v, -2), *masks)
        return views.move_axis(pack(views.move_axis(y, -2, 1), sources), 1, -2)
