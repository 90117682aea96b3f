"""How a product with block-quantised weights is cut into tasks.

The rows are first prepared in scratch. That reads each element once, so whatever computes them can be fused in. Then:

- A few rows are bound by memory. The panels stream by, and each weight is widened in registers as it is multiplied.
- Many rows are bound by arithmetic. A task unpacks one panel into scratch, and takes a block of rows through it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import attrs

from dynvm.hybrid.intrinsics import allocate, const_range, parallel, prepare_store
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, product
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Access, ScriptOp
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.block_products.panels import BlockPanels
from dynvm.targets.cpu.blocking import row_blocks
from dynvm.targets.cpu.k_blocks import add_block, allocate_totals, block_range, k_blocks
from dynvm.targets.cpu.tile import Tile

# Up to this many rows, widening each weight again for every row costs less than unpacking and a whole tile.
_FEW_ROWS = 3


@attrs.frozen
class PanelProduct(ScriptOp):
    """Rows times weights that are in panels. `block_rows` is the most rows in a row block.

    A subclass says how to multiply. It chooses the forms of `rows` and of an `unpacked` panel:

        prepare_rows(matrix) -> rows
        multiply_row(rows, row, packed, panel, sums, first_run, stop_run)    fills `sums[0]` with those runs' sums
        unpack_panel(packed, panel) -> unpacked
        multiply_tile(rows, start, stop, unpacked, sums)                     fills a row of `sums` for each row
    """

    tile: Tile
    format: BlockPanels
    block_rows: int
    takes_epilogue = True
    flops = MatMul.flops

    if TYPE_CHECKING:
        prepare_rows: ClassVar[Callable[..., object]]
        multiply_row: ClassVar[Callable[..., None]]
        unpack_panel: ClassVar[Callable[..., object]]
        multiply_tile: ClassVar[Callable[..., None]]

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE if position == 0 else Access.STORED

    @script
    def shape(self, a: Operand, packed: Operand) -> Shape:
        return (*a.shape[:-1], self.format.columns)

    @script
    def kernel(self, a: KernelTensor, packed: KernelTensor, out: KernelTensor) -> None:
        count = product(a.shape[:-1])
        rows = self.prepare_rows(a.reshape(count, a.shape[-1]))
        if count <= _FEW_ROWS:
            self.stream_panels(rows, packed, out.reshape(count, self.format.columns))
        else:
            self.unpack_panels(rows, packed, out.reshape(count, self.format.columns))

    @script
    def stream_panels(self, rows: object, packed: KernelTensor, out: KernelTensor) -> None:
        width = self.tile.width
        blocks = k_blocks(self.format.runs, float32)  # The sum of a run is one term.
        cost = out.shape[0] * self.format.runs * self.format.run * self.tile.vectors
        for panel in parallel(self.format.count, cost=cost):
            sums = allocate((1, width), float32)
            totals = allocate_totals((1, width), float32, blocks.count)
            for row in range(out.shape[0]):
                for block in block_range(blocks.count):
                    self.multiply_row(rows, row, packed, panel, sums, blocks.start(block), blocks.stop(block))
                    add_block(sums, 1, totals, block, blocks.count)
                self.tile.store(sums, out, row, 1, panel * width)

    @script
    def unpack_panels(self, rows: object, packed: KernelTensor, out: KernelTensor) -> None:
        tile = self.tile
        panels = self.format.count
        blocks, block_height = row_blocks(tile, out.shape[0], self.block_rows)
        cost = tile.cycles(block_height, self.format.runs * self.format.run // tile.terms_per_step)
        for task in parallel(blocks * panels, cost=cost):
            first_row = task // panels * block_height
            own_rows = min(block_height, out.shape[0] - first_row)
            column = task % panels * tile.width
            unpacked = self.unpack_panel(packed, task % panels)
            sums = allocate((tile.height, tile.width), float32)
            for nominal_start in range(0, own_rows, tile.height):
                start, stop = tile.rows_of_tile(nominal_start, own_rows)
                # The rows of the result lie too far apart for the processor's own prefetcher.
                for i in range(start, stop):
                    for j in const_range(0, tile.width, tile.cache_line // float32.itemsize):
                        prepare_store(out, first_row + i, column + j)
                self.multiply_tile(rows, first_row + start, first_row + stop, unpacked, sums)
                tile.store(sums, out, first_row + start, stop - start, column)
