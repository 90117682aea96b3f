"""The CPU's alignment of regions, with channels last.

A task takes one row of one region's bins. It first shortens the taps of each bin: it drops those that weigh nothing,
and merges those that read the same pixel, as neighbouring samples mostly do. All the channels then share that work.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.indexing import as_index, unravel
from dynvm.ir.sizes import Size, ceildiv
from dynvm.ops.indexing import in_range
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.regions import WeighBins
from dynvm.targets.cpu.k_blocks import add_block, allocate_totals, block_range, k_blocks
from dynvm.targets.cpu.tile import FEWEST_ACCUMULATORS


@operator
class WeighMergedTaps(ScriptOp):
    """`WeighBins`, with the sums of `vectors` times `lanes` channels in registers."""

    vectors: int
    lanes: int
    shape = WeighBins.shape
    flops = WeighBins.flops
    takes_epilogue = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def kernel(
        self,
        x: KernelTensor,
        images: KernelTensor,
        rows: KernelTensor,
        row_weights: KernelTensor,
        columns: KernelTensor,
        column_weights: KernelTensor,
        out: KernelTensor,
    ) -> None:
        regions, bin_rows, bin_columns, channels = out.shape
        row_taps, column_taps = rows.shape[1], columns.shape[1]
        width = self.vectors * self.lanes
        cost = bin_columns * row_taps * column_taps * ceildiv(channels, self.lanes)
        for task in parallel(regions * bin_rows, cost=cost):
            region, bin_row = unravel(task, (regions, bin_rows))
            image = in_range(images[region], x.shape[0])
            down = allocate((row_taps,), int), allocate((row_taps,), x.dtype)
            across = allocate((column_taps,), int), allocate((column_taps,), x.dtype)
            sums = allocate((1, width), x.dtype)
            lines = _merge_taps(rows[region], row_weights[region], bin_row, x.shape[1], *down)
            for bin_column in range(bin_columns):
                pixels = _merge_taps(columns[region], column_weights[region], bin_column, x.shape[2], *across)
                blocks = k_blocks(as_index(lines * pixels, row_taps * column_taps + 1), x.dtype)
                totals = allocate_totals(sums.shape, x.dtype, blocks.count)
                for chunk in range(0, channels, width):
                    # The last chunk overlaps the one before, so that it needs no mask.
                    channel = min(chunk, channels - width)
                    for block in block_range(blocks.count):
                        terms = blocks.start(block), blocks.stop(block)
                        self.micro_kernel(x[image], channel, down, across, pixels, terms, sums)
                        add_block(sums, 1, totals, block, blocks.count)
                    for j in vectorize(width):
                        out[region, bin_row, bin_column, channel + j] = sums[0, j]

    @script
    def micro_kernel(
        self,
        image: KernelTensor,
        channel: Size,
        down: tuple[KernelTensor, KernelTensor],
        across: tuple[KernelTensor, KernelTensor],
        pixels: Size,
        terms: tuple[Size, Size],
        sums: KernelTensor,
    ) -> None:
        """Fill `sums` with a range of a bin's `terms`, which are counted along lines of so many `pixels`."""
        rows, row_weights = down
        columns, column_weights = across
        start, stop = terms
        accumulators = allocate((self.vectors, self.lanes), image.dtype)
        for lane in vectorize(self.lanes):
            for vector in const_range(self.vectors):
                accumulators[vector, lane] = 0
            for line in range(start // max(pixels, 1), ceildiv(stop, max(pixels, 1))):
                for tap in range(max(start - line * pixels, 0), min(stop - line * pixels, pixels)):
                    weight = row_weights[line] * column_weights[tap]
                    for vector in const_range(self.vectors):
                        value = image[rows[line], columns[tap], channel + vector * self.lanes + lane]
                        accumulators[vector, lane] = fma(weight, value, accumulators[vector, lane])
            for vector in const_range(self.vectors):
                sums[0, vector * self.lanes + lane] = accumulators[vector, lane]


@script
def _merge_taps(
    indices: KernelTensor,
    weights: KernelTensor,
    own_bin: Size,
    size: Size,
    merged: KernelTensor,
    merged_weights: KernelTensor,
) -> Size:
    """Fill the last two with a bin's taps along an axis of this `size`, and say how many there are.

    A sample has two taps, so the pixel that a tap may repeat is one of the last two.
    """
    count = 0
    for tap in range(indices.shape[0]):
        at = cast(in_range(indices[tap, own_bin], size), int)
        weight = weights[tap, own_bin]
        if count > 0 and merged[count - 1] == at:
            merged_weights[count - 1] += weight
        elif count > 1 and merged[count - 2] == at:
            merged_weights[count - 2] += weight
        elif weight != 0:
            merged[count], merged_weights[count] = at, weight
            count += 1
    return count


def tune_bins(node: Node[WeighBins], constant: list[bool], machine: Processor) -> list[Node]:
    x = node.inputs[0]
    channels = x.shape[-1]
    lanes = machine.vector_bits // x.dtype.bits
    if not isinstance(channels, int) or channels < lanes:
        return [node]
    most_vectors = min(channels // lanes, FEWEST_ACCUMULATORS)
    return Replacement(node).finish(WeighMergedTaps(most_vectors, lanes), *node.inputs)
