"""Moves the few channels of a network's input last.

A vector along so few channels would be nearly empty. So whatever computes the bytes, which is usually quantising, does
so plane by plane in whole vectors, and only the bytes are then moved one by one.
"""

from dynvm.hybrid.intrinsics import const_range, parallel
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, ceildiv, product
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.shape_funcs.symbolic import Operand

# The pixels of one task, which are enough to hide the cost of claiming it.
_CHUNK = 4096


@operator
class InterleavePlanes(ScriptOp):
    """`x[batch, channels, *image]` with its channels last."""

    channels: int

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def shape(self, x: Operand) -> Shape:
        return (x.shape[0], *x.shape[2:], x.shape[1])

    @script
    def kernel(self, x: KernelTensor, out: KernelTensor) -> None:
        images, _, *extents = x.shape
        channels = self.channels
        pixels = product(extents)
        planes = x.reshape(images, channels, pixels)
        interleaved = out.reshape(images, pixels, channels)
        chunks = ceildiv(pixels, _CHUNK)
        for task in parallel(images * chunks, cost=_CHUNK * channels):
            image = task // chunks
            start = task % chunks * _CHUNK
            for pixel in range(start, min(start + _CHUNK, pixels)):
                for channel in const_range(channels):
                    interleaved[image, pixel, channel] = planes[image, channel, pixel]
