"""The CPU's convolution of an image that has a few channels and still has them first, as a network's input does.

A pixel of three channels is too short to be worth moving or pointing at. A task takes a *piece* of one line of the
output, and copies the lines that it reads, plane by plane and with their padding, into *strips*. The windows of a tile
then lie at fixed distances in each strip. The result has channels last.
"""

import math

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, const_range, fma, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.graph import Node, TensorType, applies
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ir.summing import product_is_short
from dynvm.ops.convolution import Conv
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.convolution import PackedConv, fixed_weight_shape
from dynvm.targets.cpu.operands import PackPanels
from dynvm.targets.cpu.tile import Tile, tile_for

# With more, the segments of a window are long enough for the plain kernel.
_MOST_CHANNELS = 4
# The taps along the last axis are unrolled, and a strip also holds the pixels that strides and dilations skip.
_MOST_TAPS, _LONGEST_STEP = 11, 4
# A piece is so many tiles long. Its strips then fit in any first-level cache.
_TILES_PER_PIECE = 8


@operator
class PlanarConv(ScriptOp):
    """`conv` of `x[batch, channel, *image]`. The depth of its panels is `[*window[:-1], channel, window[-1]]`."""

    conv: Conv
    window: tuple[int, ...]
    filters: int
    tile: Tile
    takes_epilogue = True
    flops = PackedConv.flops

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def shape(self, x: Operand, panels: Operand) -> Shape:
        return (x.shape[0], *self.conv.extents, self.filters)

    def span(self, places: Size) -> Size:
        """The length of a strip for so many places."""
        return (places - 1) * self.conv.strides[-1] + (self.window[-1] - 1) * self.conv.dilations[-1] + 1

    @script
    def kernel(self, x: KernelTensor, packed: KernelTensor, out: KernelTensor) -> None:
        _, panel_count, depth, width = packed.shape
        *lines, line_length = out.shape[:-1]
        height = self.tile.height
        piece_length = _TILES_PER_PIECE * height
        pieces = ceildiv(line_length, piece_length)
        cost = self.tile.cycles(min(line_length, piece_length), depth) * panel_count
        for task in parallel(product(lines) * pieces, cost=cost):
            batch, *line, piece = unravel(task, (*lines, pieces))
            first = piece * piece_length
            places = min(piece_length, line_length - first)
            strips = allocate((depth // self.window[-1], self.span(piece_length)), x.dtype)
            sums = allocate((height, width), x.dtype)
            self.fill_strips(x[batch], (*line, first), self.span(ceildiv(places, height) * height), strips)
            for start in range(0, places, height):
                for panel in range(panel_count):
                    self.micro_kernel(strips, start, packed[0, panel], sums)
                    self.tile.store(sums, out[batch, *line], first + start, min(height, places - start), panel * width)

    @script
    def fill_strips(self, planes: KernelTensor, place: Shape, length: Size, strips: KernelTensor) -> None:
        """Copy `length` pixels of each line that the windows from `place` on read, with zeros outside the image."""
        channels, *outer_sizes, width = planes.shape
        for strip in range(strips.shape[0]):
            *outer_tap, channel = unravel(strip, (*self.window[:-1], channels))
            *outer, left = self.conv.source(place, (*outer_tap, 0))
            is_inside = all(0 <= at < size for at, size in zip(outer, outer_sizes))
            start = min(max(-left, 0), length) if is_inside else length
            stop = max(min(width - left, length), start)
            for j in vectorize(start):
                strips[strip, j] = 0
            for j in vectorize(stop - start):
                strips[strip, start + j] = planes[channel, *outer, left + start + j]
            for j in vectorize(length - stop):
                strips[strip, stop + j] = 0

    @script
    def micro_kernel(self, strips: KernelTensor, start: Size, panel: KernelTensor, sums: KernelTensor) -> None:
        """Fill `sums` for the tile of places from `start` on."""
        taps = self.window[-1]
        accumulators = allocate(sums.shape, sums.dtype)
        registers = tuple((i, column) for i in const_range(self.tile.height) for column in self.tile.vector_columns)
        for lane in vectorize(self.tile.lanes):
            for i, column in registers:
                accumulators[i, column + lane] = 0
            for strip in range(strips.shape[0]):
                for tap in range(taps):
                    for i, column in registers:
                        j = column + lane
                        pixel = strips[strip, (start + i) * self.conv.strides[-1] + tap * self.conv.dilations[-1]]
                        accumulators[i, j] = fma(pixel, panel[strip * taps + tap, j], accumulators[i, j])
            for i, column in registers:
                sums[i, column + lane] = accumulators[i, column + lane]


def recognise_planar_conv(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    if not applies(node, Conv) or node.op.groups != 1 or (weight_shape := fixed_weight_shape(node)) is None:
        return None
    conv = node.op
    x, weights = node.inputs
    *window, channels, filters = weight_shape
    depth = math.prod(window) * channels
    transposing = graph.producer(x)
    if not applies(transposing, Transpose) or transposing.op.order != (0, *range(2, x.ndim), 1):
        return None
    has_short_steps = max(conv.strides[-1], conv.dilations[-1]) <= _LONGEST_STEP
    if channels > _MOST_CHANNELS or window[-1] > _MOST_TAPS or not has_short_steps or not product_is_short(depth):
        return None
    tile = tile_for(filters, x.dtype.bits, machine)
    if isinstance(conv.extents[-1], int) and conv.extents[-1] < tile.height:
        return None  # Much of each tile would lie beyond the end of its line.
    nodes = Replacement(node)
    rank = len(window)
    by_strip = nodes.add(Transpose((*range(rank - 1), rank, rank - 1, rank + 1)), weights)
    panels = nodes.add(PackPanels(tile.width), nodes.add(Reshape((1, depth, filters)), by_strip))
    return nodes.finish(PlanarConv(conv, tuple(window), filters, tile), transposing.inputs[0], panels)
