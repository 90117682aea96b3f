"""The CPU's convolutions, with channels last and filters blocked into the matrix product's panels.

Windows are multiplied where they lie in the image, through a table of the addresses of their parts. Padding points at
zeros. A window of one tap is a plain matrix product; `depthwise` and `winograd` have kernels of their own.
"""

from typing import Any

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.depthwise import DepthwiseConv
from dynvm.targets.cpu.matmul import PackPanels, tune_matmul
from dynvm.targets.cpu.tile import Pieces, Tile, address_of, tile_for
from dynvm.targets.matrices import columns_from

_TASKS = 8  # at least, if need be by locating the same windows for several ranges of filters
_WIDEST_DEPTHWISE = 32  # taps along the last axis, which are unrolled


@operator
class PackedConv(ScriptOp):
    """`conv`, with the weights of each group packed into panels."""

    conv: Conv
    window: tuple[int, ...]
    filters: int
    tile: Tile
    takes_epilogue = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def shape(self, x: Operand, panels: Operand) -> Shape:
        return (x.shape[0], *self.conv.extents, self.filters)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * out.size * inputs[1].shape[2]

    @property
    def in_lines(self) -> bool:
        """Whether the taps along the last axis lie side by side, and so make one segment."""
        return self.conv.groups == 1 and self.conv.dilations[-1] == 1

    @script
    def kernel(self, x: KernelTensor, panels: KernelTensor, out: KernelTensor) -> None:
        groups, count, depth, width = panels.shape
        rows, each, across = product(out.shape[:-1]), self.filters // groups, out.shape[-2]
        segments = product(self.window[:-1] if self.in_lines else self.window)
        length, most = depth // segments, self.tile.most_rows(depth // self.window[-1])
        if rows == 0:
            return
        (blocks, block), flat = self.tile.blocks(rows, most), panels.reshape(groups, count, depth * width)
        span = max(min(count * blocks * groups // _TASKS, count), 1)  # of panels, in one task
        spans = ceildiv(count, span)
        for task in parallel(groups * blocks * spans, cost=self.tile.cycles(block, depth) * span):
            group, number, first = unravel(task, (groups, blocks, spans))
            start, addresses, zeros = number * block, allocate((most, segments), int), allocate((length,), x.dtype)
            stop, copies = min(start + block, rows), allocate((most, segments, length * self.in_lines), x.dtype)
            for j in vectorize(length):
                zeros[j] = 0
            for line in range(start // across, ceildiv(stop, across)):
                batch, *above = unravel(line, out.shape[:-2])
                for row in range(max(start, line * across), min(stop, (line + 1) * across)):
                    place, i = (*above, row - line * across), row - start
                    self.locate(x[batch], place, group, addresses[i], zeros, copies[i])
            left = Pieces(addresses, length, x.dtype)
            result = columns_from(out.reshape(rows, self.filters), group * each, each)
            for panel in range(first * span, min((first + 1) * span, count)):
                ahead = flat[group, min(panel + 1, count - 1)]
                self.tile.multiply(left, panels[group, panel], result, (start, stop - start), panel * width, ahead)

    @script
    def locate(self, image: Any, place: Any, group: Any, addresses: Any, zeros: Any, copies: Any) -> None:
        """Find the segments of one window. One that lies partly outside the image is copied."""
        *_, width, channels = image.shape
        taps, each = self.window[-1] if self.in_lines else 1, channels // self.conv.groups
        for segment in range(addresses.shape[0]):
            *above, left = self.conv.source(place, unravel(segment * taps, self.window))
            if not all(0 <= at < size for at, size in zip(above, image.shape)) or not -taps < left < width:
                addresses[segment] = address_of(zeros[0])
            elif taps == 1 or 0 <= left <= width - taps:
                addresses[segment] = address_of(image[*above, left, group * each])
            else:
                addresses[segment] = address_of(copies[segment, 0])
                for tap in range(taps):
                    for j in vectorize(each):
                        copies[segment, tap * each + j] = image[*above, left + tap, j] if 0 <= left + tap < width else 0


def tune_conv(node: Node, constant: list[bool], machine: Processor) -> list[Node]:
    op, (x, weights), nodes = node.op, node.inputs, Replacement(node)
    shape, dtype = weights.shape, x.dtype
    if not dtype.is_float or not all(isinstance(size, int) and size for size in (*shape, x.shape[-1])):
        return [node]
    *window, each, filters = shape
    if op.groups == 1 and set(window) == {1} and set(op.strides) == {1} and set(op.before) == {0}:
        if op.extents == x.shape[1:-1]:
            matrix = nodes.add(Reshape((each, filters)), weights)
            return nodes.made + tune_matmul(
                Node(MatMul(), (x, matrix), node.outputs, origin=node.origin), [False, True], machine
            )
    if each == 1 and filters == op.groups > 1 and window[-1] <= _WIDEST_DEPTHWISE:
        lanes = min(machine.lanes * 32 // dtype.bits, 1 << filters.bit_length() - 1)
        return nodes.finish(DepthwiseConv(op, 8, lanes), x, weights)
    tile = tile_for(filters // op.groups, dtype.bits, machine)
    grouped = nodes.add(Reshape((product(window) * each, op.groups, filters // op.groups)), weights)
    panels = nodes.add(PackPanels(tile.width), nodes.add(Transpose((1, 0, 2)), grouped))
    return nodes.finish(PackedConv(op, tuple(window), filters, tile), x, panels)
