"""argwhere on a GPU: a block marks and counts each chunk, the counts are summed, and a block fills in each chunk.

The mask and the chunks' starts mean what they do on the CPU.
"""

from typing import Any

from dynvm.hybrid.gpu import WARP, ballot, barrier, blocks, shared, threads
from dynvm.hybrid.intrinsics import cast, const_range, popcount, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import DType, int16, int32, int64
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.indexing import as_index, unravel
from dynvm.ir.sizes import Shape, ceildiv, product
from dynvm.ops.compaction import BITS, WORDS
from dynvm.ops.primitive import Access, Primitive, operator
from dynvm.tuning.gpu.collectives import block_offsets, block_reduce
from dynvm.tuning.gpu.scan import Offsets
from dynvm.tuning.nodes import Nodes

_THREADS = 256
_WARP_WORDS = WORDS * WARP // _THREADS


@operator
class MarkChunks(Primitive):
    """A bit for each element, and for each chunk how many are set."""

    def dtype(self, *inputs: Any) -> tuple[DType, ...]:
        return int64, int64

    @script
    def shape(self, x: Any) -> Any:
        return (ceildiv(x.size, BITS),), (ceildiv(x.size, BITS * WORDS),)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    @script
    def kernel(self, x: Any, mask: Any, counts: Any) -> None:
        flat = x.reshape(x.size)
        for chunk in blocks(counts.size):
            for thread in threads(_THREADS):
                first, lane, own = chunk * WORDS + thread // WARP * _WARP_WORDS, thread % WARP, 0
                # No load is under a condition, and all come before the first ballot: they are in flight together.
                base, offset = chunk * WORDS * BITS, cast(thread // WARP * _WARP_WORDS * BITS + lane, int32)
                last = cast(min(x.size - base, WORDS * BITS) - 1, int32)
                for step in range(_WARP_WORDS * BITS // WARP):
                    at = offset + cast(step * WARP, int32)
                    own |= int((flat[base + int(min(at, last))] != 0) & (at <= last)) << step
                bits = 0
                for word in range(_WARP_WORDS):
                    marked = ballot(own >> 2 * word & 1) | ballot(own >> 2 * word & 2) << WARP
                    bits = marked if word == lane else bits
                if lane < _WARP_WORDS and first + lane < mask.size:
                    mask[first + lane] = bits
                found = block_reduce("add", cast(popcount(bits), int32), thread, _THREADS)
                if thread == 0:
                    counts[chunk] = found


@operator
class FillChunks(Primitive):
    """`FillIndices`, listing a chunk's bits in shared memory first, so that neighbours write side by side."""

    source: Shape
    extents: Shape
    by_axis: bool

    @script
    def shape(self, mask: Any, starts: Any) -> Any:
        return self.extents

    @script
    def kernel(self, mask: Any, starts: Any, out: Any) -> None:
        for chunk in blocks(starts.size * min(out.size, 1)):
            for thread in threads(WORDS):
                listed, start = shared((WORDS * BITS,), int16), starts[chunk]
                bits = mask[chunk * WORDS + thread] if chunk * WORDS + thread < mask.size else cast(0, int64)
                place, found = block_offsets(cast(popcount(bits), int32), thread, WORDS)
                while bits:
                    listed[place] = cast(thread * BITS + trailing_zeros(bits), int16)
                    bits &= bits - 1
                    place += 1
                barrier()
                for rank in range(thread, found, WORDS):
                    index = unravel(
                        as_index(chunk * WORDS * BITS + int(listed[rank]), product(self.source)), self.source
                    )
                    for axis in const_range(len(self.source)):
                        out[(axis, start + rank) if self.by_axis else (start + rank, axis)] = index[axis]


def tune_mark(node: Node, constant: list[bool], target: Any) -> list[Node]:
    nodes = Nodes(node)
    _, counts = nodes.add_many(MarkChunks(), *node.inputs, given=node.outputs[:1])
    nodes.add_many(Offsets(), counts, given=node.outputs[1:])
    return nodes.made


def tune_fill(node: Node, constant: list[bool], target: Any) -> list[Node]:
    return Nodes(node).finish(FillChunks(node.op.source, node.op.extents, node.op.by_axis), *node.inputs)
