"""The integer convolution with windows of 3 by 3 and stride 1, by Winograd's algorithm, which is exact in integers.

It goes as `targets.cpu.winograd` does for floats, but the filters are transformed by each task, as it needs them.
Transformed, they would take eight times the bytes, and reading those from memory is slower than computing them.
"""

from dynvm.hybrid.intrinsics import allocate, cast, const_range, parallel, prefetch, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType, int8, int16, int32
from dynvm.ir.exprs import Expr
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.primitive import operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.blocking import panels_per_task, row_blocks
from dynvm.targets.cpu.integer_conv.transforms import TAPS, ExactAxis
from dynvm.targets.cpu.integer_conv.views import centred, reinterpreted
from dynvm.targets.cpu.operands import Rows
from dynvm.targets.cpu.tile import Tile
from dynvm.targets.cpu.winograd.patches import PatchedConv, pixels_at, rows_as_grid, transform
from dynvm.targets.matrices import rows_from

# An estimate of what keeps the threads busy. Tasks that share a block each transform its patches.
_FEWEST_TASKS = 4


@operator
class WinogradByteConv(PatchedConv):
    """`conv` of `x - x_zero` with `panels[panel, tap, pair, width]`, in blocks of up to `block_rows` patches.

    An element of a panel holds the weights of a pair of channels, in its two halves. There is at least a vector of
    channels, and no output exceeds `axis.largest_output`.
    """

    conv: Conv
    axis: ExactAxis
    filters: int
    tile: Tile
    block_rows: int

    def dtype(self, *inputs: HasDType) -> DType:
        return int32

    @script
    def shape(self, x: Operand, panels: Operand, x_zero: Operand) -> Shape:
        return (x.shape[0], *self.conv.extents, self.filters)

    @property
    def points(self) -> tuple[int, ...]:
        return self.axis.points, self.axis.points

    @property
    def window(self) -> tuple[int, ...]:
        return TAPS, TAPS

    @property
    def short_lanes(self) -> int:
        """How many 16-bit numbers a vector holds."""
        return 2 * self.tile.lanes

    @property
    def padding(self) -> int:
        """Without it, the 16-bit matrices of all the points would often fall in the same sets of the cache."""
        return self.tile.cache_line // int16.itemsize

    @script
    def kernel(self, x: KernelTensor, panels: KernelTensor, x_zero: KernelTensor, out: KernelTensor) -> None:
        panel_count, _, words, width = panels.shape
        channels = x.shape[-1]
        points = product(self.points)
        grid = self.grid(out)
        patches = product(grid)
        if patches == 0:
            return
        blocks, block_height = row_blocks(self.tile, patches, self.block_rows)
        own_panels = panels_per_task(panel_count, blocks, _FEWEST_TASKS)
        tasks_per_block = ceildiv(panel_count, own_panels)
        cost = self.tile.cycles(block_height, words) * points * own_panels
        for task in parallel(blocks * tasks_per_block, cost=cost):
            start = task // tasks_per_block * block_height
            first_panel = task % tasks_per_block * own_panels
            own_patches = min(block_height, patches - start)

            corners = allocate((self.block_rows, len(grid)), int)
            transformed = allocate((points, self.block_rows * channels + self.padding), int16)
            products = allocate((points, self.block_rows + 1, width), int32)  # The extra row is padding too.
            addresses = allocate(self.points, int)
            outside = allocate((channels,), x.dtype)
            zero = x_zero[()]
            for j in vectorize(channels):
                outside[j] = zero

            for i in range(own_patches):
                batch, *position = unravel(start + i, grid)
                corner = self.corner(position)
                for axis, at in enumerate((batch, *corner)):
                    corners[i, axis] = at
                self.locate_patch(x[batch], corner, outside, addresses)
                self.transform_patch(x, addresses, zero, transformed, i * channels)

            for panel in range(first_panel, min(first_panel + own_panels, panel_count)):
                self.multiply_points(transformed, own_patches, panels, panel, products)
                for i in range(own_patches):
                    results = allocate((product(self.outputs), width), int32)
                    self.transform_back((self.axis.finish_products, self.axis.transform_products), products, i, results)
                    self.store_patch(results, out, corners[i], panel * width)

    @script
    def transform_patch(
        self, x: KernelTensor, addresses: KernelTensor, zero: Expr, transformed: KernelTensor, start: Size
    ) -> None:
        """Put the channels of each point of the transformed patch in `transformed[point]`, from `start` on."""
        channels = x.shape[-1]
        lanes = self.short_lanes
        for chunk in range(0, channels, lanes):
            # The last chunk overlaps the one before, so that it needs no mask.
            channel = min(chunk, channels - lanes)
            source = centred(pixels_at(addresses, x.dtype, channel, lanes), zero, int16)
            target = rows_as_grid(transformed, self.points, start + channel)
            transform((self.axis.transform_image, self.axis.transform_image), source, target, lanes)

    @script
    def multiply_points(
        self, transformed: KernelTensor, rows: Size, panels: KernelTensor, panel: Size, products: KernelTensor
    ) -> None:
        """For each point, multiply the first `rows` of the transformed patches by the transform of one `panel`.

        The filters are transformed for one line of points at a time, so that they stay in the cache.
        """
        panel_count, _, words, width = panels.shape
        side = self.axis.points
        length = 2 * words * width  # the weights of one tap, or of one point
        weights = reinterpreted(panels, int8 if panels.dtype is int16 else int16, panel_count, TAPS * TAPS * length)
        taps = weights[panel].reshape(TAPS, TAPS, length)
        following = weights[min(panel + 1, panel_count - 1)]
        filters = allocate((side, length + self.padding), int16)
        for line in range(side):
            # Each line has code of its own, in which the factors are constants.
            for fixed_line in const_range(side):
                if line == fixed_line:
                    self.transform_filters(taps, fixed_line, filters, following)
            for column in range(side):
                point = line * side + column
                left = Rows(reinterpreted(transformed[point], int32, self.block_rows, words))
                right = reinterpreted(filters[column], int32, words, width)
                for nominal_start in range(0, rows, self.tile.height):
                    start, stop = self.tile.rows_of_tile(nominal_start, rows)
                    self.tile.compute_tile(left, right, rows_from(products[point], start), start, stop)

    @script
    def transform_filters(self, taps: KernelTensor, line: int, filters: KernelTensor, following: KernelTensor) -> None:
        """Fill a row of `filters` for each point of one `line`. Meanwhile prefetch a share of the `following` panel."""
        length = taps.shape[-1]
        side = self.axis.points
        for chunk in range(0, length, self.short_lanes):
            prefetch(following, (line * length + chunk) * TAPS * TAPS // side)
            for lane in vectorize(self.short_lanes):
                at = chunk + lane
                columns = (tuple(cast(taps[y, x, at], int16) for y in const_range(TAPS)) for x in const_range(TAPS))
                halfway = tuple(self.axis.transform_filter(column)[line] for column in columns)
                for point, value in enumerate(self.axis.transform_filter(halfway)):
                    filters[point, at] = value
