"""Cache blocking: how a product's rows and panels are cut into tasks for the threads.

A task takes one *row block*, which is a few tiles high, through one or more panels. The block stays in the second-level
cache while the panels stream by. None of this changes the order of any sum, so no result depends on it.

The shares of the cache were chosen on a core with 512 KiB. For other sizes they are estimates.
"""

import attrs

from dynvm.cpu.processor import Caches
from dynvm.ir import sizes
from dynvm.ir.sizes import Size, ceildiv
from dynvm.targets.cpu.tile import Tile

# Where short tasks cost little, each thread gets this many, so that all of them end at about the same time.
TASKS_PER_THREAD = 4


def panels_stay_in_cache(panel_bytes: int, caches: Caches) -> bool:
    """Whether all the panels fit at once. Nearly half of the cache is left for the rows and results that go by."""
    return panel_bytes <= caches.level2 * 9 // 16


def product_block_rows(tile: Tile, row_bytes: int, caches: Caches) -> int:
    """The most rows in a block of a product, or of a convolution that is computed as one.

    They get half of the cache, and the other half is for the present panel and the next. With under 4 tiles, a panel
    would be used too little for what fetching it costs. With over 16, the threads would have few tasks to share.
    """
    tiles = caches.level2 // 2 // (max(row_bytes, 1) * tile.height)
    return tile.height * min(max(tiles, 4), 16)


def winograd_block_rows(tile: Tile, patch_bytes: int, caches: Caches) -> int:
    """The most patches in a block of a Winograd convolution, where each transformed patch is a row.

    Their share and their limits are lower than a product's, since their sums stay in the cache too, and since each
    stands for several outputs, which leaves fewer to share among the threads.
    """
    tiles = caches.level2 * 3 // 8 // (patch_bytes * tile.height)
    return tile.height * min(max(tiles, 3), 8)


def row_blocks(tile: Tile, rows: Size, most_rows: int) -> tuple[Size, Size]:
    """How many blocks to cut the rows into, and their height: whole tiles, and as even as can be."""
    blocks = ceildiv(rows, most_rows)
    tiles_per_block = ceildiv(ceildiv(rows, tile.height), sizes.maximum(blocks, 1))
    return blocks, tiles_per_block * tile.height


def block_parts(tile: Tile, block_height: Size, tasks: Size, fewest_tasks: int) -> tuple[Size, Size]:
    """How many parts to cut each block into, and their height, where whole blocks would give too few `tasks`.

    The parts that share a panel are consecutive tasks, so a few threads still read each panel once. A part has at least
    4 tiles, and a panel that is unpacked for each task is not shared out.
    """
    if tile.format.unpacks_once:
        return 1, block_height
    tiles = block_height // tile.height
    parts = sizes.maximum(sizes.minimum(fewest_tasks // sizes.maximum(tasks, 1), tiles // 4), 1)
    return parts, ceildiv(tiles, parts) * tile.height


@attrs.frozen
class Parts:
    """`range(extent)` in `count` parts of whole `units`, whose lengths differ by one unit at most."""

    extent: Size
    count: Size
    unit: int = 1

    def start(self, part: Size) -> Size:
        return ceildiv(self.extent, self.unit) * part // sizes.maximum(self.count, 1) * self.unit

    def stop(self, part: Size) -> Size:
        return sizes.minimum(self.start(part + 1), self.extent)

    @property
    def longest(self) -> Size:
        return sizes.minimum(ceildiv(self.extent, self.unit * sizes.maximum(self.count, 1)) * self.unit, self.extent)


def blocks_for_tasks(tile: Tile, rows: Size, most_rows: int, panels: Size, tasks: Size) -> Parts:
    """Blocks that give so many `tasks` if each is taken through each panel, unless they would be less than a tile."""
    wanted = sizes.maximum(ceildiv(rows, most_rows), ceildiv(tasks, sizes.maximum(panels, 1)))
    return Parts(rows, sizes.minimum(wanted, ceildiv(rows, tile.height)), tile.height)


def share_prepared_blocks(tile: Tile, rows: Size, most_rows: int, panels: Size, threads: Size) -> tuple[Parts, Parts]:
    """Blocks and groups of panels, for a kernel whose tasks spend much of their time on preparing their block.

    Tasks share a block only if there are fewer blocks than threads. Otherwise each thread gets equally many blocks.
    """
    fewest = blocks_for_tasks(tile, rows, most_rows, panels, threads).count
    even = sizes.minimum(ceildiv(fewest, threads) * threads, ceildiv(rows, tile.height))
    blocks = sizes.select(sizes.less(fewest, threads), fewest, even)
    groups = sizes.minimum(ceildiv(threads, sizes.maximum(blocks, 1)), panels)
    return Parts(rows, blocks, tile.height), Parts(panels, groups)


def panels_per_task(panels: Size, blocks: Size, fewest_tasks: int) -> Size:
    """For a kernel whose tasks must first prepare their block: all the panels, unless that leaves too few tasks."""
    return sizes.maximum(sizes.minimum(panels * blocks // fewest_tasks, panels), 1)
