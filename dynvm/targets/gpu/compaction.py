"""argwhere on a GPU: a block marks and counts each chunk, the counts are summed, and a block fills in each chunk.

The mask and the chunks' starts mean what they do on the CPU.
"""

from typing import Any

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.gpu import WARP, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import allocate, cast, const_range, popcount, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, bool_, int16, int32, int64, uint32
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.compaction import BITS, WORDS
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Window
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import (
    MARKS,
    bits_below,
    block_offsets,
    block_reduce,
    mark,
    transposed,
    warp_and_lane,
)
from dynvm.targets.gpu.division import divided
from dynvm.targets.gpu.prefix_sums import by_block, completed, ledger_shape

_CHUNK = BITS * WORDS
_THREADS = _CHUNK // MARKS
_STRETCH = WARP * MARKS  # elements that a warp marks
_FEW = 4  # chunks, which one block marks in turn sooner than a launch could sum their counts
_FULL = 1024  # blocks that fill in indices, to keep a device busy
_MOST_SHARERS = 16  # of those for one chunk, since each lists all of its bits


@operator
class MarkChunks(ScriptOp):
    """A bit for each element, and a ledger of how many are set in each chunk. A block that is `alone` completes it."""

    alone: Size

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return int64, int64

    @script
    def shape(self, x: Operand) -> Shape:
        return (ceildiv(x.size, BITS),), ledger_shape(ceildiv(x.size, _CHUNK))

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    @script
    def kernel(self, x: KernelTensor, mask: KernelTensor, ledger: KernelTensor) -> None:
        flat, chunks = x.reshape(x.size), ceildiv(x.size, _CHUNK)
        for block in blocks(sizes.select(self.alone, 1, chunks)):
            for thread in threads(_THREADS):
                (warp, lane), total = warp_and_lane(thread), 0
                for turn in range(sizes.select(self.alone, chunks, 1)):
                    chunk = cast(block, int64) + turn
                    count, first = cast(min(x.size - chunk * _CHUNK, _CHUNK), int32), warp * _STRETCH
                    flags, marks = allocate((MARKS,), bool_), cast(0, uint32)
                    # No load has a condition of its own, so they are in flight together.
                    if count == _CHUNK:  # The addresses then differ by constants, and take no arithmetic.
                        start = chunk * _CHUNK + int(first + lane)
                        for step in range(MARKS):
                            flags[step] = flat[start + step * WARP] != 0
                    else:
                        for step in range(MARKS):
                            at = min(first + lane + cast(step * WARP, int32), count - 1)
                            flags[step] = flat[chunk * _CHUNK + int(at)] != 0
                    for step in range(MARKS):
                        marks |= mark(flags[step], step)
                    own = first + lane * WARP
                    bits = transposed(marks, lane) & bits_below(count - own)
                    word = int(bits) | int(shuffle(bits, lane | 1)) << WARP
                    if (lane < MARKS) & (lane & 1 == 0) & (own < count):
                        mask[chunk * WORDS + int(own >> trailing_zeros(BITS))] = word
                    found = block_reduce("add", cast(popcount(bits), int32), thread, _THREADS)
                    if thread == 0:
                        by_block(ledger, 0)[chunk], by_block(ledger, 1)[chunk] = found, total
                    total += found
                if thread == 0 and self.alone:
                    ledger[0, 0] = total


@operator
class FillChunks(ScriptOp):
    """`FillIndices`, listing a chunk's bits in shared memory first, so that neighbours write side by side."""

    source: Shape
    extents: Shape
    by_axis: bool
    sharers: Size  # blocks that take turns at the indices of one chunk, where chunks are few

    @script
    def shape(self, mask: Operand, starts: Operand) -> Shape:
        return self.extents

    @script
    def kernel(self, mask: KernelTensor, starts: KernelTensor, out: KernelTensor) -> None:
        for block in blocks(starts.size * self.sharers * min(out.size, 1)):
            for thread in threads(WORDS):
                chunk, sharer = divided(block, self.sharers)
                listed, start = shared((_CHUNK,), int16), starts[chunk]
                bits = mask[chunk * WORDS + thread] if chunk * WORDS + thread < mask.size else cast(0, int64)
                place, found = block_offsets(cast(popcount(bits), int32), thread, WORDS)
                while bits:
                    listed[place] = cast(thread * BITS + trailing_zeros(bits), int16)
                    bits &= bits - 1
                    place += 1
                barrier()
                for rank in range(sharer * WORDS + thread, found, self.sharers * WORDS):
                    index = _locate(chunk * _CHUNK + int(listed[rank]), self.source)
                    for axis in const_range(len(self.source)):
                        out[(axis, start + rank) if self.by_axis else (start + rank, axis)] = index[axis]


@script
def _locate(position: Any, shape: Shape) -> Any:
    """The index at a row-major position."""
    index: Any = ()
    for size in reversed(shape[1:]):
        position, last = divided(position, size)
        index = (last, *index)
    return (position, *index)


def tune_mark(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    (x,), (mask, starts, total), nodes = node.inputs, node.outputs, Replacement(node)
    alone = sizes.less_equal(x.size, _FEW * _CHUNK)
    _, ledger = nodes.add_many(MarkChunks(alone), x, given=(mask,))
    ledger = completed(nodes, ledger, alone, total)
    nodes.define(starts, Reshape(starts.shape), nodes.add(Window((1, 1), (1, 1), (1, starts.size)), ledger))
    return nodes.made


def tune_fill(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    op, chunks = node.op, node.inputs[1].size
    sharers = sizes.maximum(sizes.minimum(_FULL // sizes.maximum(chunks, 1), _MOST_SHARERS), 1)
    return Replacement(node).finish(FillChunks(op.source, op.extents, op.by_axis, sharers), *node.inputs)
