"""The CPU's product with weights so deep that one panel does not fit in the cache, as after a flattened image.

Each tile of rows would fetch the whole panel again. So the loop over k-blocks goes outside that over tiles: a *slab*,
which is one k-block of a panel, stays in the cache while a block of rows goes through it. The k-blocks are those of the
plain product, and so are the results.
"""

from dynvm.cpu.processor import Caches
from dynvm.hybrid.intrinsics import allocate, parallel, thread_count
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.sizes import Size, ceildiv
from dynvm.ir.summing import PRODUCT_BLOCK
from dynvm.targets.cpu.blocking import TASKS_PER_THREAD, panels_per_task, row_blocks
from dynvm.targets.cpu.k_blocks import add_block, k_blocks
from dynvm.targets.cpu.operands import Rows
from dynvm.targets.cpu.tile import Tile
from dynvm.targets.matrices import columns_from, rows_from

# A task takes its rows through up to so many panels. Each needs totals of its own, which must stay in the cache too.
_MOST_PANELS = 2


def slab_rows(tile: Tile, depth: int, itemsize: int, caches: Caches) -> int | None:
    """The most rows in a block, of which one k-block gets half of the cache; None if a whole panel fits in half."""
    if depth * tile.width * itemsize <= caches.level2 // 2 or depth <= 2 * PRODUCT_BLOCK:
        return None
    return tile.height * max(caches.level2 // 2 // (PRODUCT_BLOCK * itemsize * tile.height), 4)


@script
def multiply_by_slabs(tile: Tile, left: KernelTensor, panels: KernelTensor, out: KernelTensor, most_rows: int) -> None:
    panel_count, depth, width = panels.shape
    rows = left.shape[0]
    flat = panels.reshape(panels.size)
    slabs = k_blocks(depth, panels.dtype)
    blocks, block_height = row_blocks(tile, rows, most_rows)
    own_panels = min(panels_per_task(panel_count, blocks, TASKS_PER_THREAD * thread_count()), _MOST_PANELS)
    tasks_per_block = ceildiv(panel_count, own_panels)
    for task in parallel(blocks * tasks_per_block, cost=tile.cycles(block_height, depth) * own_panels):
        start = task // tasks_per_block * block_height
        own_rows = min(block_height, rows - start)
        first_panel = task % tasks_per_block * own_panels
        stop_panel = min(first_panel + own_panels, panel_count)
        sums = allocate((tile.height, width), panels.dtype)
        totals = allocate((_MOST_PANELS, most_rows // tile.height, 2, tile.height, width), panels.dtype)
        for slab in range(slabs.count):
            k, length = slabs.start(slab), slabs.length(slab)
            own_left = Rows(columns_from(left, k, length), start)
            for panel in range(first_panel, stop_panel):
                weights = rows_from(panels[panel], k, length)
                is_last = panel + 1 == stop_panel
                following = first_panel * depth + k + length if is_last else (panel + 1) * depth + k
                next_slab = _from(flat, following * width)
                for row in range(0, own_rows, tile.height):
                    height = min(tile.height, own_rows - row)
                    tile.compute_tile(own_left, weights, sums, row, own_rows, next_slab)
                    add_block(sums, height, totals[panel - first_panel, row // tile.height], slab, slabs.count)
                    if slab == slabs.count - 1:
                        tile.store(sums, out, start + row, height, panel * width)


def _from(vector: KernelTensor, first: Size) -> KernelTensor:
    return vector.view(vector.shape, lambda at: (first + at[0],))
