"""The tile for 8-bit weights that `bundling` has sorted, on processors that multiply bytes only into 16-bit sums.

Such a sum can saturate, and widening it takes another multiplication. Here it provably fits, and is widened only once
for a whole bundle. A bundle of four steps thus takes five multiplications for each accumulator, and not eight.
"""

from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, cast, const_range, prefetch, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import int32, uint16
from dynvm.ir.exprs import Expr, Load
from dynvm.ir.sizes import MAX_DIM, Size, Symbol, ceildiv
from dynvm.ops.primitive import operator
from dynvm.targets.cpu.operands import LeftOperand, Rows, address_of, at_address
from dynvm.targets.cpu.tile import Tile

_ONE_IN_EACH_HALF = 0x0001_0001
# How many bytes ahead a single row prefetches. It is an estimate of what hides the latency of memory.
_PREFETCH_DISTANCE = 2048
# The first so many tiles of a block each prefetch a part of the next panel.
_PREFETCHING_TILES = 2


@operator
class BundledTile(Tile):
    """Its panels are `Ragged`, and have bundles of so many steps."""

    bundle: int = 1

    @property
    def short_height(self) -> int:
        """There is no second micro-kernel, since so low a tile wastes few rows."""
        return self.height

    @script
    def compute_tile(
        self,
        left: LeftOperand,
        panel: KernelTensor,
        sums: KernelTensor,
        start: Size,
        stop: Size,
        next_panel: KernelTensor | None = None,
    ) -> None:
        ahead = address_of(panel[0, 0])
        if next_panel is not None:
            tiles_before = ceildiv(start, self.height)
            part_bytes = next_panel.size * int32.itemsize // _PREFETCHING_TILES
            # The later tiles prefetch their own panel, which does nothing, and keeps a test out of the loop.
            if tiles_before < _PREFETCHING_TILES:
                ahead = address_of(next_panel[0]) + tiles_before * part_bytes
        words = 0 if next_panel is None else self.bundle * self.width // _PREFETCHING_TILES
        self.multiply_bundles(left, panel, sums, start, stop - 1, self.height, ahead, words)

    @script
    def compute_row(self, row: KernelTensor, panel: KernelTensor, sums: KernelTensor) -> None:
        """Panels lie end to end, so prefetching runs on into the next one."""
        ahead = address_of(panel[0, 0]) + _PREFETCH_DISTANCE
        self.multiply_bundles(Rows(row.reshape(1, row.size)), panel, sums, 0, 0, 1, ahead, self.bundle * self.width)

    @script
    def multiply_bundles(
        self,
        left: LeftOperand,
        panel: KernelTensor,
        sums: KernelTensor,
        first_row: Size,
        last_row: Size,
        height: int,
        ahead: Expr,
        words_prefetched: int,
    ) -> None:
        """The micro-kernel. It prefetches so many words for each bundle, from the address `ahead` on."""
        # Only the header knows how long the parts of the panel are.
        header_address = address_of(panel[0, 0])
        header = at_address(header_address, int32, MAX_DIM)
        elements = at_address(address_of(header[left.segments + 2]), uint16, MAX_DIM)
        steps_address = address_of(header[header[0]])
        steps = at_address(steps_address, int32, MAX_DIM)
        wanted = at_address(ahead, int32, MAX_DIM)
        accumulators = allocate((height, self.width), int32)
        halves = allocate((height, self.width), int32)
        registers = tuple((i, column) for i in const_range(height) for column in self.vector_columns)
        for lane in vectorize(self.lanes):
            for i, column in registers:
                accumulators[i, column + lane] = 0
            for segment in range(left.segments):
                numbers = tuple(min(first_row + i, last_row) for i in const_range(height))
                rows = tuple(_with_own_pointer(left.segment(number, segment)) for number in numbers)
                for bundle in range(header[segment + 1], header[segment + 2]):
                    for word in const_range(0, words_prefetched, self.cache_line // int32.itemsize):
                        prefetch(wanted, bundle * words_prefetched + word)
                    for place in const_range(self.bundle):
                        step = bundle * self.bundle + place
                        element = elements[step]
                        for i, column in registers:
                            j = column + lane
                            before = cast(0, int32) if place == 0 else halves[i, j]
                            halves[i, j] = self.multiply_add(rows[i][element], steps[step * self.width + j], before)
                    for i, column in registers:
                        j = column + lane
                        accumulators[i, j] = exprs.op("dot2", halves[i, j], _ONE_IN_EACH_HALF, accumulators[i, j])
            for i, column in registers:
                sums[i, column + lane] = accumulators[i, column + lane]


def _with_own_pointer(row: KernelTensor) -> KernelTensor:
    """The same row. If it lies in memory in order, reading it at an index from the panel then takes no addition."""
    position = Symbol("position", upper=row.size - 1)
    first, later = row[0], row[position]
    if not isinstance(first, Load) or not isinstance(later, Load):
        return row
    start = exprs.size_of(first.args[1])
    is_in_order = start is not None and exprs.size_of(later.args[1]) == start + position
    return at_address(address_of(first), row.dtype, row.size) if is_in_order else row


def bundled_height(vectors: int, machine: Processor) -> int:
    """Each sum takes two registers. The others hold the panel's vectors, a broadcast word and a product."""
    return min((machine.vector_registers - vectors - 2) // (2 * vectors), 6)
