"""The CPU's convolution with one filter for each channel, with channels last."""

from typing import Any

from dynvm.hybrid.intrinsics import allocate, const_range, fma, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.depth_blocks import add_block, cut, each_of, room_to_carry


@operator
class DepthwiseConv(ScriptOp):
    """`conv` with one filter for each channel. Registers hold `lanes` channels of `run` neighbouring places."""

    conv: Conv
    run: int
    lanes: int
    flops = Conv.flops
    takes_epilogue = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def shape(self, x: Operand, weights: Operand) -> Shape:
        return self.conv.shape(x, weights)

    @script
    def kernel(self, x: KernelTensor, weights: KernelTensor, out: KernelTensor) -> None:
        *lines, width, channels = out.shape
        runs, taps = ceildiv(width, self.run), weights.shape[-3]
        reach = (self.run - 1) * self.conv.strides[-1] + (taps - 1) * self.conv.dilations[-1]
        window = cut(product(weights.shape[:-3]), x.dtype, taps)
        for task in parallel(product(lines) * runs, cost=(weights.size + 4 * channels) * self.run // self.lanes):
            batch, *line, run = unravel(task, (*lines, runs))
            place, sums = (*line, run * self.run), allocate((self.run, self.lanes), x.dtype)
            left = self.conv.source(place, (0,) * len(place))[-1]
            room = room_to_carry(sums.shape, x.dtype, window.parts)
            for chunk in range(0, channels, self.lanes):
                first = min(chunk, channels - self.lanes)  # the last chunk overlaps the one before, and needs no mask
                for block in each_of(window.parts):
                    part = window.first(block), window.first(block) + window.count(block)
                    if 0 <= left < x.shape[-2] - reach:
                        self.accumulate(x[batch], weights, sums, place, first, part, False)
                    else:
                        self.accumulate(x[batch], weights, sums, place, first, part, True)
                    add_block(sums, self.run, room, block, window.parts)
                for i in range(min(self.run, width - place[-1])):
                    for j in vectorize(self.lanes):
                        out[batch, *line, place[-1] + i, first + j] = sums[i, j]

    @script
    def accumulate(self, image: Any, weights: Any, sums: Any, place: Any, first: Any, part: Any, at_edge: bool) -> None:
        """`part` is the range of the window's lines to take."""
        *outer, taps, _, _ = weights.shape
        stride, dilation = self.conv.strides[-1], self.conv.dilations[-1]
        tile = allocate((self.run, self.lanes), image.dtype)
        offsets = sorted(set(i * stride + tap * dilation for i in const_range(self.run) for tap in const_range(taps)))  # noqa: C401
        for j in vectorize(self.lanes):
            for i in const_range(self.run):
                tile[i, j] = 0
            for line in range(*part):
                *above, left = self.conv.source(place, (*unravel(line, outer), 0))
                if all(0 <= position < size for position, size in zip(above, image.shape)):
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
