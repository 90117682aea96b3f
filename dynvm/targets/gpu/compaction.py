"""argwhere on a GPU: a block marks and counts each chunk, the counts are summed, and a block fills in each chunk.

The mask and the chunks' starts mean what they do on the CPU.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import THREADS_TO_FILL, Gpu
from dynvm.hybrid.gpu import WARP, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import allocate, cast, const_range, popcount, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, bool_, int16, int32, int64, uint32
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.compaction import BITS, WORDS, FillIndices, MarkNonzero
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Window
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import (
    LOADS_PER_LANE,
    WARP_TILE,
    bit_if,
    bits_below,
    block_reduce,
    block_scan,
    transpose_bits,
    warp_and_lane,
)
from dynvm.targets.gpu.division import unsigned_divmod
from dynvm.targets.gpu.prefix_sums import counts_in, scan_counts, scan_table_shape, starts_in

_CHUNK = BITS * WORDS
_THREADS = _CHUNK // LOADS_PER_LANE
# The following are estimates.
_FEW_CHUNKS = 4  # which one block marks in turn sooner than a launch could sum their counts
_ENOUGH_BLOCKS = THREADS_TO_FILL // WORDS  # that fill in indices, to keep a device busy
_MOST_BLOCKS_PER_CHUNK = 16  # since each of them lists all of the chunk's bits


@operator
class MarkChunks(ScriptOp):
    """A bit for each element, and a scan table of how many are set in each chunk."""

    in_one_block: Size  # whether one block takes all the chunks, and so can scan their counts too

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return int64, int64

    @script
    def shape(self, x: Operand) -> tuple[Shape, Shape]:
        return (ceildiv(x.size, BITS),), scan_table_shape(ceildiv(x.size, _CHUNK))

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    @script
    def kernel(self, x: KernelTensor, mask: KernelTensor, scan_table: KernelTensor) -> None:
        flat = x.reshape(x.size)
        chunks = ceildiv(x.size, _CHUNK)
        for block in blocks(sizes.select(self.in_one_block, 1, chunks)):
            for thread in threads(_THREADS):
                warp, lane = warp_and_lane(thread)
                total = 0
                for turn in range(sizes.select(self.in_one_block, chunks, 1)):
                    chunk = cast(block, int64) + turn
                    count = cast(min(x.size - chunk * _CHUNK, _CHUNK), int32)
                    first = warp * WARP_TILE
                    flags = allocate((LOADS_PER_LANE,), bool_)
                    marks = cast(0, uint32)
                    # No load has a condition of its own, so they are in flight together.
                    if count == _CHUNK:  # The addresses then differ by constants, and take no arithmetic.
                        start = chunk * _CHUNK + int(first + lane)
                        for step in range(LOADS_PER_LANE):
                            flags[step] = flat[start + step * WARP] != 0
                    else:
                        for step in range(LOADS_PER_LANE):
                            at = min(first + lane + cast(step * WARP, int32), count - 1)
                            flags[step] = flat[chunk * _CHUNK + int(at)] != 0
                    for step in range(LOADS_PER_LANE):
                        marks |= bit_if(flags[step], step)
                    # Each of the first lanes now gets the bits of 32 neighbours, and pairs of lanes make a word.
                    lane_start = first + lane * WARP
                    bits = transpose_bits(marks, lane) & bits_below(count - lane_start)
                    word = int(bits) | (int(shuffle(bits, lane | 1)) << WARP)
                    if (lane < LOADS_PER_LANE) & (lane & 1 == 0) & (lane_start < count):
                        mask[chunk * WORDS + int(lane_start >> trailing_zeros(BITS))] = word
                    found = block_reduce("add", cast(popcount(bits), int32), thread, _THREADS)
                    if thread == 0:
                        counts_in(scan_table)[chunk], starts_in(scan_table)[chunk] = found, total
                    total += found
                if thread == 0 and self.in_one_block:
                    scan_table[0, 0] = total


@operator
class FillChunks(ScriptOp):
    """`FillIndices`, listing a chunk's bits in shared memory first, so that neighbours write side by side."""

    source: Shape
    extents: Shape
    by_axis: bool
    blocks_per_chunk: Size  # which take turns at the indices of one chunk, where chunks are few

    @script
    def shape(self, mask: Operand, starts: Operand) -> Shape:
        return self.extents

    @script
    def kernel(self, mask: KernelTensor, starts: KernelTensor, out: KernelTensor) -> None:
        for block in blocks(starts.size * self.blocks_per_chunk * min(out.size, 1)):  # An empty output needs none.
            for thread in threads(WORDS):
                chunk, block_in_chunk = unsigned_divmod(block, self.blocks_per_chunk)
                listed = shared((_CHUNK,), int16)
                start = starts[chunk]
                bits = mask[chunk * WORDS + thread] if chunk * WORDS + thread < mask.size else cast(0, int64)
                place, found = block_scan(cast(popcount(bits), int32), thread, WORDS)
                while bits:
                    listed[place] = cast(thread * BITS + trailing_zeros(bits), int16)
                    bits &= bits - 1
                    place += 1
                barrier()
                for rank in range(block_in_chunk * WORDS + thread, found, self.blocks_per_chunk * WORDS):
                    index = _unravel(chunk * _CHUNK + int(listed[rank]), self.source)
                    for axis in const_range(len(self.source)):
                        out[(axis, start + rank) if self.by_axis else (start + rank, axis)] = index[axis]


@script
def _unravel(position: Expr, shape: Shape) -> tuple[Expr, ...]:
    """The index at a row-major position."""
    index: tuple[Expr, ...] = ()
    for size in reversed(shape[1:]):
        position, last = unsigned_divmod(position, size)
        index = (last, *index)
    return (position, *index)


def tune_mark(node: Node[MarkNonzero], constant: list[bool], machine: Gpu) -> list[Node]:
    (x,) = node.inputs
    mask, starts, total = node.outputs
    nodes = Replacement(node)
    in_one_block = sizes.less_equal(x.size, _FEW_CHUNKS * _CHUNK)
    _, scan_table = nodes.add_many(MarkChunks(in_one_block), x, given=(mask,))
    scan_table = scan_counts(nodes, scan_table, in_one_block, total)
    second_row = nodes.add(Window((1, 1), (1, 1), (1, starts.size)), scan_table)
    nodes.define(starts, Reshape(starts.shape), second_row)
    return nodes.made


def tune_fill(node: Node[FillIndices], constant: list[bool], machine: Gpu) -> list[Node]:
    op = node.op
    chunks = node.inputs[1].size
    to_fill_device = _ENOUGH_BLOCKS // sizes.maximum(chunks, 1)
    blocks_per_chunk = sizes.maximum(sizes.minimum(to_fill_device, _MOST_BLOCKS_PER_CHUNK), 1)
    return Replacement(node).finish(FillChunks(op.source, op.extents, op.by_axis, blocks_per_chunk), *node.inputs)
