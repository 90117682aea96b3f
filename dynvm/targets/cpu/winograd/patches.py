"""What the Winograd convolutions of floats and of integers share: where patches lie, and how they are transformed."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from dynvm.hybrid.intrinsics import allocate, const_range, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.primitive import Access, ScriptOp
from dynvm.targets.cpu.operands import address_of, at_address
from dynvm.targets.cpu.tile import Tile
from dynvm.targets.matrices import rows_from

# Along one axis, it gives the new values from the old.
Transform: TypeAlias = Callable[[Sequence[Expr]], list[Expr]]


class PatchedConv(ScriptOp):
    """A convolution of stride 1 that goes patch by patch. Its first input is the image."""

    conv: Conv
    tile: Tile
    takes_epilogue = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        """Those of a plain convolution."""
        return 2 * out.size * inputs[0].shape[-1] * math.prod(self.window)

    # The geometry of patches

    @property
    def points(self) -> tuple[int, ...]:
        """The size of a patch."""
        raise NotImplementedError

    @property
    def window(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(points - taps + 1 for points, taps in zip(self.points, self.window))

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

    # The first and last steps of a kernel

    @script
    def locate_patch(self, image: KernelTensor, corner: Shape, outside: KernelTensor, addresses: KernelTensor) -> None:
        """Note the address of each pixel of a patch. One that is outside the image points at the pixel `outside`."""
        for line in range(product(self.points[:-1])):
            for column in const_range(self.points[-1]):
                index = (*unravel(line, self.points[:-1]), column)
                pixel = self.conv.source(corner, index)
                is_inside = all(0 <= at < size for at, size in zip(pixel, image.shape))
                addresses[index] = address_of(image[*pixel, 0]) if is_inside else address_of(outside[0])

    @script
    def transform_back(
        self, transforms: tuple[Transform, ...], products: KernelTensor, row: Size, results: KernelTensor
    ) -> None:
        """Fill a row of `results` for each output of the patch whose products are in this `row`."""
        by_point = products.reshape(products.shape[0], product(products.shape[1:]))
        for column in range(0, self.tile.width, self.tile.lanes):
            source = rows_as_grid(by_point, self.points, row * self.tile.width + column)
            target = rows_as_grid(rows_from(results, 0, product(self.outputs)), self.outputs, column)
            transform(transforms, source, target, self.tile.lanes)

    @script
    def store_patch(self, results: KernelTensor, out: KernelTensor, corner: KernelTensor, column: Size) -> None:
        """Store those of a patch's outputs that exist, line by line. In one dimension there is just one line."""
        batch, *place = (corner[axis] for axis in const_range(len(self.points) + 1))
        *outer_counts, line_length = self.outputs_inside(out, place)
        dilations = self.conv.dilations
        for line in range(outer_counts[0] if outer_counts else 1):
            outer = tuple(at + line * dilation for at, dilation in zip(place[:-1], dilations))
            target = rows_from(out[batch, *outer], place[-1], step=dilations[-1])
            self.tile.store(rows_from(results, line * self.outputs[-1]), target, 0, line_length, column)


def pixels_at(addresses: KernelTensor, dtype: DType, first_channel: Size, channels: Size) -> KernelTensor:
    """So many channels of the pixels at a table of addresses, as a tensor `[*addresses.shape, channels]`."""

    def read(*index: Size) -> Expr:
        pixel = at_address(addresses[index[:-1]], dtype, sizes.MAX_DIM)
        return pixel[first_channel + index[-1]]

    return KernelTensor((*addresses.shape, channels), dtype, read)


def rows_as_grid(matrix: KernelTensor, grid: tuple[int, ...], first_column: Size) -> KernelTensor:
    """The columns from `first_column` on, with the rows arranged in a `grid`."""
    whole = matrix.reshape(*grid, matrix.shape[1])
    return whole.view(whole.shape, lambda at: (*at[:-1], first_column + at[-1]))


@script
def transform(transforms: tuple[Transform, ...], source: KernelTensor, target: KernelTensor, lanes: int) -> None:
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
