"""The CPU's convolutions, with channels last and filters blocked into the matrix product's panels.

A thread copies the windows of a small block of places into scratch that stays in its cache, and multiplies those as
rows. A window of one tap needs no copy, and a depthwise convolution has a kernel of its own.
"""

from typing import Any

from dynvm.cpu.target import Target
from dynvm.hybrid import tensors
from dynvm.hybrid.intrinsics import allocate, const_range, fma, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Size, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Access, Primitive, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.tuning.matmul import PackPanels, Tile, tile_for, tune_matmul
from dynvm.tuning.nodes import Nodes

_TASKS = 8  # at least, if need be by copying the same windows for several ranges of filters
_WIDEST_DEPTHWISE = 32  # taps along the last axis, which are unrolled


class _Tuned(Primitive):
    takes_epilogue = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED


@script
def _inside(at: Any, shape: Any) -> Any:
    return all(0 <= position < size for position, size in zip(at, shape))


def _columns(matrix: tensors.Tensor, first: Size, count: Size) -> tensors.Tensor:
    return matrix.view((matrix.shape[0], count), lambda at: (at[0], first + at[1]))


@operator
class PackedConv(_Tuned):
    """`conv`, with the weights of each group packed into panels."""

    conv: Conv
    window: tuple[int, ...]
    filters: int
    tile: Tile

    @script
    def shape(self, x: Any, panels: Any) -> Any:
        return (x.shape[0], *self.conv.extents, self.filters)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * out.size * inputs[1].shape[2]

    @script
    def kernel(self, x: Any, panels: Any, out: Any) -> None:
        groups, count, depth, width = panels.shape
        rows, block, each = product(out.shape[:-1]), self.tile.block(depth), self.filters // groups
        if rows == 0:
            return
        blocks, flat = ceildiv(rows, block), panels.reshape(groups, count, depth * width)
        span = max(min(count * blocks * groups // _TASKS, count), 1)  # of panels, in one task
        spans = ceildiv(count, span)
        for task in parallel(groups * blocks * spans, cost=self.tile.cycles(min(rows, block), depth) * span):
            group, row, first = unravel(task, (groups, blocks, spans))
            start, patches = row * block, allocate((block, depth), x.dtype)
            height = min(block, rows - start)
            for i in range(height):
                batch, *place = unravel(start + i, out.shape[:-1])
                self.copy_window(x[batch], place, group, patches[i])
            result = _columns(out.reshape(rows, self.filters), group * each, each)
            for panel in range(first * span, min((first + 1) * span, count)):
                ahead = flat[group, min(panel + 1, count - 1)]
                self.tile.multiply(patches, panels[group, panel], result, (start, height), panel * width, ahead)

    @script
    def copy_window(self, image: Any, place: Any, group: Any, patch: Any) -> None:
        *outer, taps = self.window
        *_, width, channels = image.shape
        each = channels // self.conv.groups
        # Where channels are few, the taps of one line are better copied as one run.
        in_runs = self.conv.groups == 1 and self.conv.dilations[-1] == 1 and each % (2 * self.tile.lanes) != 0
        for line in range(product(outer)):
            *above, left = self.conv.source(place, (*unravel(line, outer), 0))
            target = patch.reshape(product(outer), taps * each)[line]
            if in_runs and _inside(above, image.shape) and 0 <= left <= width - taps:
                for j in vectorize(taps * each):
                    target[j] = image.reshape(*image.shape[:-2], width * channels)[*above, left * channels + j]
            else:
                for tap in range(taps):
                    at = (*above, left + tap * self.conv.dilations[-1])
                    if _inside(at, image.shape):
                        for j in vectorize(each):
                            target[tap * each + j] = image[*at, group * each + j]
                    else:
                        for j in vectorize(each):
                            target[tap * each + j] = 0


@operator
class DepthwiseConv(_Tuned):
    """`conv` with one filter for each channel. Registers hold `lanes` channels of `run` neighbouring places."""

    conv: Conv
    run: int
    lanes: int
    flops = Conv.flops

    @script
    def shape(self, x: Any, weights: Any) -> Any:
        return self.conv.shape(x, weights)

    @script
    def kernel(self, x: Any, weights: Any, out: Any) -> None:
        *lines, width, channels = out.shape
        runs, taps = ceildiv(width, self.run), weights.shape[-3]
        reach = (self.run - 1) * self.conv.strides[-1] + (taps - 1) * self.conv.dilations[-1]
        for task in parallel(product(lines) * runs, cost=(weights.size + 4 * channels) * self.run // self.lanes):
            batch, *line, run = unravel(task, (*lines, runs))
            place, sums = (*line, run * self.run), allocate((self.run, self.lanes), x.dtype)
            left = self.conv.source(place, (0,) * len(place))[-1]
            for chunk in range(0, channels, self.lanes):
                first = min(chunk, channels - self.lanes)  # the last chunk overlaps the one before, and needs no mask
                if 0 <= left < x.shape[-2] - reach:
                    self.accumulate(x[batch], weights, sums, place, first, False)
                else:
                    self.accumulate(x[batch], weights, sums, place, first, True)
                for i in range(min(self.run, width - place[-1])):
                    for j in vectorize(self.lanes):
                        out[batch, *line, place[-1] + i, first + j] = sums[i, j]

    @script
    def accumulate(self, image: Any, weights: Any, sums: Any, place: Any, first: Any, at_edge: bool) -> None:
        *outer, taps, _, _ = weights.shape
        stride, dilation = self.conv.strides[-1], self.conv.dilations[-1]
        tile = allocate((self.run, self.lanes), image.dtype)
        offsets = sorted(set(i * stride + tap * dilation for i in const_range(self.run) for tap in const_range(taps)))  # noqa: C401
        for j in vectorize(self.lanes):
            for i in const_range(self.run):
                tile[i, j] = 0
            for line in range(product(outer)):
                *above, left = self.conv.source(place, (*unravel(line, outer), 0))
                if _inside(above, image.shape):
                    for offset in offsets:
                        inside = not at_edge or 0 <= left + offset < image.shape[-2]
                        pixel = image[*above, left + offset, first + j] if inside else 0
                        for tap in const_range(taps):
                            served, apart = divmod(offset - tap * dilation, stride)
                            if not apart and 0 <= served < self.run:
                                weight = weights[*unravel(line, outer), tap, 0, first + j]
                                tile[served, j] = fma(pixel, weight, tile[served, j])
            for i in const_range(self.run):
                sums[i, j] = tile[i, j]


def tune_conv(node: Node, constant: list[bool], target: Target) -> list[Node]:
    op, (x, weights), nodes = node.op, node.inputs, Nodes(node)
    shape, dtype = weights.type.shape, x.type.dtype
    if not dtype.is_float or not all(isinstance(size, int) and size for size in (*shape, x.type.shape[-1])):
        return [node]
    *window, each, filters = shape
    if op.groups == 1 and set(window) == {1} and set(op.strides) == {1} and set(op.before) == {0}:
        if op.extents == x.type.shape[1:-1]:
            matrix = nodes.add(Reshape((each, filters)), weights)
            return nodes.made + tune_matmul(
                Node(MatMul(), (x, matrix), node.outputs, origin=node.origin), [False, True], target
            )
    if each == 1 and filters == op.groups > 1 and window[-1] <= _WIDEST_DEPTHWISE:
        lanes = min(target.lanes * 32 // dtype.bits, 1 << filters.bit_length() - 1)
        return nodes.finish(DepthwiseConv(op, 8, lanes), x, weights)
    tile = tile_for(filters // op.groups, dtype.bits, target)
    grouped = nodes.add(Reshape((product(window) * each, op.groups, filters // op.groups)), weights)
    panels = nodes.add(PackPanels(tile.width), nodes.add(Transpose((1, 0, 2)), grouped))
    return nodes.finish(PackedConv(op, tuple(window), filters, tile), x, panels)
