"""The kernel of a Winograd convolution.

A task takes a block of patches. It transforms the even ones, and each becomes a row of one matrix for each point. Then,
panel by panel, it multiplies those matrices by the transformed filters, and transforms the products back.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from dynvm.hybrid.intrinsics import allocate, const_range, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.blocking import panels_per_task, row_blocks
from dynvm.targets.cpu.operands import IndirectRows, Rows, address_of, at_address
from dynvm.targets.cpu.tile import Tile
from dynvm.targets.cpu.winograd.evenness import is_even
from dynvm.targets.cpu.winograd.transforms import Axis
from dynvm.targets.matrices import as_matrix, rows_from

_Transform: TypeAlias = Callable[[Sequence[Expr]], list[Expr]]

# An estimate of what keeps the threads busy. It is low, since tasks that share a block each transform its patches.
_FEWEST_TASKS = 4
# In place of its row among the transformed patches, for a patch that must be multiplied directly.
_UNEVEN = -1


@operator
class WinogradConv(ScriptOp):
    """`conv`, in blocks of up to `block_rows` patches. It takes its filters in three forms.

    `panels[panel, point, channel, width]` are the transformed filters, `plain_panels` are those for multiplying
    directly, and `measures` is what `evenness.measure_filters` gave.
    """

    conv: Conv
    axes: tuple[Axis, ...]
    filters: int
    tile: Tile
    block_rows: int
    takes_epilogue = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        """Those of a plain convolution."""
        return 2 * out.size * inputs[0].shape[-1] * math.prod(self.window)

    @script
    def shape(self, x: Operand, panels: Operand, plain_panels: Operand, measures: Operand) -> Shape:
        return (x.shape[0], *self.conv.extents, self.filters)

    # The geometry of patches

    @property
    def points(self) -> tuple[int, ...]:
        return tuple(axis.points for axis in self.axes)

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self.axes)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    def grid(self, out: KernelTensor) -> Shape:
        """The batch, and how many patches there are along each axis. Along a dilated axis, patches interleave."""
        along = zip(out.shape[1:], self.outputs, self.conv.dilations)
        return (out.shape[0], *(ceildiv(size, outputs * dilation) * dilation for size, outputs, dilation in along))

    def corner(self, position: Sequence[Size]) -> Shape:
        """The place of the first output of the patch at this position in the grid."""
        along = zip(position, self.outputs, self.conv.dilations)
        return tuple(at // dilation * dilation * outputs + at % dilation for at, outputs, dilation in along)

    @script
    def outputs_inside(self, out: KernelTensor, corner: Shape) -> Shape:
        """How many of a patch's outputs exist, along each axis."""
        along = zip(self.outputs, out.shape[1:], corner, self.conv.dilations)
        return tuple(min(outputs, ceildiv(size - at, dilation)) for outputs, size, at, dilation in along)

    # The kernel

    @script
    def kernel(
        self,
        x: KernelTensor,
        panels: KernelTensor,
        plain_panels: KernelTensor,
        measures: KernelTensor,
        out: KernelTensor,
    ) -> None:
        panel_count, points, channels, width = panels.shape
        grid = self.grid(out)
        patches = product(grid)
        if patches == 0:
            return
        blocks, block_height = row_blocks(self.tile, patches, self.block_rows)
        own_panels = panels_per_task(panel_count, blocks, _FEWEST_TASKS)
        tasks_per_block = ceildiv(panel_count, own_panels)
        cost = self.tile.cycles(block_height, channels) * points * own_panels
        # Without this padding, the matrices of all the points would often fall in the same sets of the cache.
        padding = self.tile.cache_line // x.dtype.itemsize
        for task in parallel(blocks * tasks_per_block, cost=cost):
            start = task // tasks_per_block * block_height
            first_panel = task % tasks_per_block * own_panels
            own_patches = min(block_height, patches - start)

            corners = allocate((self.block_rows, len(grid)), int)
            transformed = allocate((points, self.block_rows * channels + padding), x.dtype)
            products = allocate((points, self.block_rows + 1, width), x.dtype)  # The extra row is padding too.
            zeros = allocate((channels,), x.dtype)
            addresses = allocate((self.block_rows, *self.points), int)
            for j in vectorize(channels):
                zeros[j] = 0

            # The even patches take the first rows of `transformed`, and each patch notes which it has.
            row_of_patch = allocate((self.block_rows,), int)
            even_patches = 0
            for i in range(own_patches):
                batch, *position = unravel(start + i, grid)
                corner = self.corner(position)
                for axis, at in enumerate((batch, *corner)):
                    corners[i, axis] = at
                self.locate_patch(x[batch], corner, zeros, addresses[i])
                row_of_patch[i] = _UNEVEN
                patch = _pixels(addresses[i], x.dtype, 0, channels)
                if is_even(patch, self.window, self.outputs_inside(out, corner), measures, self.tile.lanes):
                    self.transform_patch(addresses[i], channels, transformed, even_patches * channels)
                    row_of_patch[i] = even_patches
                    even_patches += 1

            for panel in range(first_panel, min(first_panel + own_panels, panel_count)):
                self.multiply_points(transformed, even_patches, panels, panel, products)
                for i in range(own_patches):
                    # Multiplying directly writes whole tiles, which may reach beyond the patch's outputs.
                    results = allocate((product(self.outputs) + self.tile.height, width), x.dtype)
                    if row_of_patch[i] >= 0:
                        self.transform_back(products, row_of_patch[i], results)
                    else:
                        self.multiply_directly(addresses[i], plain_panels[panel], results)
                    self.store_patch(results, out, corners[i], panel * width)

    @script
    def locate_patch(self, image: KernelTensor, corner: Shape, zeros: KernelTensor, addresses: KernelTensor) -> None:
        """Note the address of each pixel of a patch. One that is outside the image points at zeros."""
        for line in range(product(self.points[:-1])):
            for column in const_range(self.points[-1]):
                index = (*unravel(line, self.points[:-1]), column)
                pixel = self.conv.source(corner, index)
                is_inside = all(0 <= at < size for at, size in zip(pixel, image.shape))
                addresses[index] = address_of(image[*pixel, 0]) if is_inside else address_of(zeros[0])

    @script
    def transform_patch(self, addresses: KernelTensor, channels: Size, transformed: KernelTensor, start: Size) -> None:
        """Put the channels of each point of the transformed patch in `transformed[point]`, from `start` on."""
        transforms = tuple(axis.transform_image for axis in self.axes)
        lanes = self.tile.lanes
        for chunk in range(0, channels, lanes):
            # The last chunk overlaps the one before, so that it needs no mask.
            channel = min(chunk, channels - lanes)
            source = _pixels(addresses, transformed.dtype, channel, lanes)
            _transform(transforms, source, _rows_as_grid(transformed, self.points, start + channel), lanes)

    @script
    def multiply_points(
        self, transformed: KernelTensor, rows: Size, panels: KernelTensor, panel: Size, products: KernelTensor
    ) -> None:
        """For each point, multiply the first `rows` of the transformed patches by that point's `panel`."""
        panel_count, points, channels, width = panels.shape
        flat_panels = panels.reshape(panel_count * points, channels * width)
        for point in range(points):
            next_panel = flat_panels[min(panel * points + point + 1, panel_count * points - 1)]
            left = Rows(as_matrix(transformed[point], self.block_rows, channels))
            for row in range(0, rows, self.tile.height):
                sums = rows_from(products[point], row)
                self.tile.compute_tile(left, panels[panel, point], sums, row, rows, next_panel)

    @script
    def transform_back(self, products: KernelTensor, row: Size, results: KernelTensor) -> None:
        """Fill a row of `results` for each output of the patch whose products are in this `row`."""
        transforms = tuple(axis.transform_products for axis in self.axes)
        by_point = products.reshape(products.shape[0], product(products.shape[1:]))
        for column in range(0, self.tile.width, self.tile.lanes):
            source = _rows_as_grid(by_point, self.points, row * self.tile.width + column)
            target = _rows_as_grid(rows_from(results, 0, product(self.outputs)), self.outputs, column)
            _transform(transforms, source, target, self.tile.lanes)

    @script
    def multiply_directly(self, addresses: KernelTensor, panel: KernelTensor, results: KernelTensor) -> None:
        """Fill a row of `results` for each output of a patch, as a plain convolution would."""
        outputs = math.prod(self.outputs)
        taps = math.prod(self.window)
        windows = allocate((outputs, taps), int)
        for output in range(outputs):
            for tap in const_range(taps):
                along = zip(unravel(output, self.outputs), unravel(tap, self.window))
                windows[output, tap] = addresses[tuple(at + step for at, step in along)]
        left = IndirectRows(windows, panel.shape[0] // taps, panel.dtype)
        for row in range(0, outputs, self.tile.height):
            self.tile.compute_tile(left, panel, rows_from(results, row), row, outputs)

    @script
    def store_patch(self, results: KernelTensor, out: KernelTensor, corner: KernelTensor, column: Size) -> None:
        """Store those of a patch's outputs that exist, line by line. In one dimension there is just one line."""
        batch, *place = (corner[axis] for axis in const_range(len(self.axes) + 1))
        *outer_counts, line_length = self.outputs_inside(out, place)
        dilations = self.conv.dilations
        for line in range(outer_counts[0] if outer_counts else 1):
            outer = tuple(at + line * dilation for at, dilation in zip(place[:-1], dilations))
            target = rows_from(out[batch, *outer], place[-1], step=dilations[-1])
            self.tile.store(rows_from(results, line * self.outputs[-1]), target, 0, line_length, column)


def _pixels(addresses: KernelTensor, dtype: DType, first_channel: Size, channels: Size) -> KernelTensor:
    """So many channels of the pixels at a table of addresses, as a tensor `[*addresses.shape, channels]`."""

    def read(*index: Size) -> Expr:
        pixel = at_address(addresses[index[:-1]], dtype, sizes.MAX_DIM)
        return pixel[first_channel + index[-1]]

    return KernelTensor((*addresses.shape, channels), dtype, read)


def _rows_as_grid(matrix: KernelTensor, grid: tuple[int, ...], first_column: Size) -> KernelTensor:
    """The columns from `first_column` on, with the rows arranged in a `grid`."""
    whole = matrix.reshape(*grid, matrix.shape[1])
    return whole.view(whole.shape, lambda at: (*at[:-1], first_column + at[-1]))


@script
def _transform(transforms: tuple[_Transform, ...], source: KernelTensor, target: KernelTensor, lanes: int) -> None:
    """Apply a transform along each axis but the last, of which `lanes` elements are taken."""
    if len(transforms) == 1:
        for lane in vectorize(lanes):
            for at, value in enumerate(transforms[0](_along_first_axis(source, lane))):
                target[at, lane] = value
    else:
        vertical, horizontal = transforms
        halfway = allocate((source.shape[0], target.shape[1], lanes), source.dtype)
        for lane in vectorize(lanes):
            for y, line in enumerate(source):
                for x, value in enumerate(horizontal(_along_first_axis(line, lane))):
                    halfway[y, x, lane] = value
            for x, _ in enumerate(target[0]):
                for y, value in enumerate(vertical(_along_first_axis(halfway, x, lane))):
                    target[y, x, lane] = value


def _along_first_axis(tensor: KernelTensor, *rest: Size) -> list[Expr]:
    """`tensor[:, *rest]`, where the first axis has a fixed size."""
    return [tensor[at, *rest] for at in range(tensor.shape[0])]
