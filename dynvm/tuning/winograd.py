"""Convolution of stride 1 by Winograd's minimal filtering, in one or two dimensions, with channels last.

Along an axis, `m` outputs of a window of `r` taps are a polynomial product, found from its values at `m + r - 1`
points. So a patch of the image and the filters are transformed, multiplied point by point, which over the channels is
a matrix product, and transformed back. That takes up to four times fewer multiplications. Rounding errors are a few
times larger, relative to the largest values in the patch, and an infinity makes all of its patch NaN.
"""

import functools
import math
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from dynvm.cpu.target import Target
from dynvm.hybrid.intrinsics import allocate, const_range, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.graph import Node, Operator, TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Size, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Access, Primitive, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.tuning.matmul import PackPanels
from dynvm.tuning.matrices import as_matrix, rows_from
from dynvm.tuning.nodes import Nodes
from dynvm.tuning.tile import Rows, Tile, address_of, at_address, tile_for

# Besides 0 and infinity, each of these and its negative. They keep the errors least, and are exact in binary.
_POINTS: dict[int, Any] = {4: (1,), 6: (Fraction(5, 8), Fraction(3, 2)), 8: (Fraction(1, 2), 1, 2)}
# For each rank, the numbers of points to try, and how many bytes the transformed filters may then take. Beyond that,
# reading them takes longer than the multiplications that they save.
_CHOICES = {1: ((8, 5 << 19), (6, 5 << 19), (4, 5 << 19)), 2: ((6, 10 << 20), (4, 20 << 20))}
_FEWEST_CHANNELS, _FEWEST_PLACES = 24, 32
_TRANSFORM_COST, _LEAST_SAVING = 10, 1.3  # transforming a number takes as long as this many multiplications
_SCRATCH_ELEMENTS = 3 << 14  # for the transformed patches of one task
_TASKS = 4


@operator
class Axis(Operator):
    """The transforms along one axis."""

    points: int
    taps: int

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    def of_image(self, values: list[Any]) -> list[Any]:
        """The rows for a point and its negative share their even and odd parts."""
        rows = _image_matrix(self.points)
        halves = [[_dot(row[at::2], values[at::2]) for at in (0, 1)] for row in rows[1:-1:2]]
        paired = [value for even, odd in halves for value in (even + odd, even - odd)]
        return [_dot(rows[0], values), *paired, _dot(rows[-1], values)]

    def of_products(self, values: list[Any]) -> list[Any]:
        pairs = list(zip(values[1:-1:2], values[2:-1:2]))
        parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            _dot(
                [n == 0, n == self.outputs - 1, *(point**n for point in _POINTS[self.points])],
                [values[0], values[-1], *parts[n % 2]],
            )
            for n in range(self.outputs)
        ]

    def filter_matrix(self) -> np.ndarray:
        finite = _finite(self.points)
        rows = [[p**n / math.prod(p - q for q in finite if q != p) for n in range(self.taps)] for p in finite]
        return np.array([*rows, [n == self.taps - 1 for n in range(self.taps)]], np.float64)


def _finite(points: int) -> list[Fraction]:
    return [Fraction(0), *(Fraction(sign * point) for point in _POINTS[points] for sign in (1, -1))]


@functools.cache
def _image_matrix(points: int) -> list[list[float]]:
    """For each point, the coefficients of the polynomial that is zero at all the other finite ones."""
    finite = _finite(points)
    polynomials = [np.poly([float(q) for q in finite if q != p])[::-1] for p in (*finite, None)]
    return [[*map(float, each), 0.0][:points] for each in polynomials]


def _dot(factors: Any, values: list[Any]) -> Any:
    (factor, total), *rest = sorted(((float(f), x) for f, x in zip(factors, values) if f), key=lambda t: t[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else exprs.op("fma", value, factor, total)
    return total


@operator
class TransformFilters(MatMul):
    always_folds = True


@operator
class WinogradConv(Primitive):
    """`conv`, with filters that are transformed, and packed into panels for each point."""

    conv: Conv
    axes: tuple[Axis, ...]
    filters: int
    tile: Tile
    takes_epilogue = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        """Those of a plain convolution."""
        return 2 * out.size * inputs[0].shape[-1] * math.prod(axis.taps for axis in self.axes)

    @script
    def shape(self, x: Any, panels: Any) -> Any:
        return (x.shape[0], *self.conv.extents, self.filters)

    def grid(self, out: Any) -> tuple[Size, ...]:
        """How many patches there are along each axis. Those of a dilated one interleave."""
        along = zip(out.shape[1:], self.axes, self.conv.dilations)
        return (out.shape[0], *(ceildiv(size, axis.outputs * step) * step for size, axis, step in along))

    def corner(self, patch: Any) -> tuple[Size, ...]:
        along = zip(patch, self.axes, self.conv.dilations)
        return tuple(at // step * step * axis.outputs + at % step for at, axis, step in along)

    @script
    def kernel(self, x: Any, panels: Any, out: Any) -> None:
        count, points, channels, width = panels.shape
        grid, height = self.grid(out), self.tile.height
        patches, most = product(grid), height * min(max(_SCRATCH_ELEMENTS // (points * channels * height), 3), 8)
        if patches == 0:
            return
        blocks, block = self.tile.blocks(patches, most)
        span = max(min(count * blocks // _TASKS, count), 1)  # of panels, in one task
        spans, flat = ceildiv(count, span), panels.reshape(count * points, channels * width)
        for task in parallel(blocks * spans, cost=self.tile.cycles(block, channels) * points * span):
            start, first = task // spans * block, task % spans * span
            rows, corners = min(block, patches - start), allocate((most, len(grid)), int)
            # The padding keeps the points apart in the cache.
            spread = allocate((points, most * channels + 16), x.dtype)
            sums = allocate((points, most + 1, width), x.dtype)
            zeros = allocate((channels,), x.dtype)
            for j in vectorize(channels):
                zeros[j] = 0
            for i in range(rows):
                batch, *patch = unravel(start + i, grid)
                corner = self.corner(patch)
                for axis, at in enumerate((batch, *corner)):
                    corners[i, axis] = at
                self.spread_patch(x[batch], corner, zeros, spread, i * channels)
            for panel in range(first, min(first + span, count)):
                for point in range(points):
                    ahead = flat[min(panel * points + point + 1, count * points - 1)]
                    for row in range(0, rows, height):
                        left, target = Rows(as_matrix(spread[point], most, channels)), rows_from(sums[point], row)
                        self.tile.products(left, panels[panel, point], target, row, rows, ahead)
                for i in range(rows):
                    self.gather_patch(sums, i, out, corners[i], panel * width)

    @script
    def spread_patch(self, image: Any, corner: Any, zeros: Any, spread: Any, start: Any) -> None:
        shape, channels, lanes = tuple(axis.points for axis in self.axes), zeros.shape[0], self.tile.lanes
        addresses = allocate(shape, int)
        for line in range(product(shape[:-1])):
            for tap in const_range(shape[-1]):
                index = (*unravel(line, shape[:-1]), tap)
                at = self.conv.source(corner, index)
                inside = all(0 <= position < size for position, size in zip(at, image.shape))
                addresses[index] = address_of(image[*at, 0]) if inside else address_of(zeros[0])
        for chunk in range(0, channels, lanes):
            first = min(chunk, channels - lanes)  # the last chunk overlaps the one before, and needs no mask
            source = _Patch(addresses, image.dtype, first)
            _transform(tuple(axis.of_image for axis in self.axes), source, _lanes(spread, shape, start + first), lanes)

    @script
    def gather_patch(self, sums: Any, i: Any, out: Any, corner: Any, column: Any) -> None:
        points, shape = (tuple(getattr(axis, name) for axis in self.axes) for name in ("points", "outputs"))
        width, steps = self.tile.width, self.conv.dilations
        results = allocate((product(shape), width), sums.dtype)
        for v in range(0, width, self.tile.lanes):
            source = _lanes(sums.reshape(sums.shape[0], product(sums.shape[1:])), points, i * width + v)
            rules = tuple(axis.of_products for axis in self.axes)
            _transform(rules, source, _lanes(results, shape, v), self.tile.lanes)
        batch, *place = (corner[axis] for axis in const_range(len(shape) + 1))
        *heights, length = (min(m, ceildiv(n - at, d)) for m, n, at, d in zip(shape, out.shape[1:], place, steps))
        for line in range(heights[0] if heights else 1):
            above = tuple(at + line * step for at, step in zip(place[:-1], steps))
            target = rows_from(out[batch, *above], place[-1], step=steps[-1])
            self.tile.store(rows_from(results, line * shape[-1]), target, 0, length, column)


@attrs.frozen
class _Patch:
    """Some channels of the pixels at a table of addresses."""

    addresses: Any
    dtype: Any
    first: Any

    @property
    def shape(self) -> Any:
        return (*self.addresses.shape, None)

    def __getitem__(self, index: Any) -> Any:
        return at_address(self.addresses[index[:-1]], self.dtype, 1 << 32)[self.first + index[-1]]


def _lanes(matrix: Any, shape: tuple[int, ...], first: Any) -> Any:
    """The columns from `first` on, with the rows arranged in `shape`."""
    whole = matrix.reshape(*shape, matrix.shape[1])
    return whole.view(whole.shape, lambda at: (*at[:-1], first + at[-1]))


@script
def _transform(rules: Any, source: Any, target: Any, lanes: int) -> None:
    """Apply a rule along each axis but the last, of which `lanes` elements are taken."""
    if len(rules) == 1:
        for j in vectorize(lanes):
            for at, value in enumerate(rules[0](tuple(source[n, j] for n in const_range(source.shape[0])))):
                target[at, j] = value
    else:
        between = allocate((source.shape[0], target.shape[1], lanes), source.dtype)
        for j in vectorize(lanes):
            for y in const_range(source.shape[0]):
                for at, value in enumerate(rules[1](tuple(source[y, n, j] for n in const_range(source.shape[1])))):
                    between[y, at, j] = value
            for x in const_range(target.shape[1]):
                for at, value in enumerate(rules[0](tuple(between[n, x, j] for n in const_range(source.shape[0])))):
                    target[at, x, j] = value


def by_winograd(node: Node, target: Target) -> list[Node] | None:
    """For a convolution whose weights are constant; None if it would not be faster."""
    op, (x, weights), nodes = node.op, node.inputs, Nodes(node)
    (*window, channels, filters), dtype = weights.type.shape, x.type.dtype
    places = product(op.extents)
    if op.groups != 1 or set(op.strides) != {1} or min(channels, filters) < _FEWEST_CHANNELS or min(window) < 2:
        return None
    for points, most_bytes in _CHOICES.get(len(window), ()):
        axes = tuple(Axis(points, taps) for taps in window)
        products, outputs = points ** len(axes), math.prod(max(axis.outputs, 0) for axis in axes)
        cost = products * (channels * filters + _TRANSFORM_COST * (channels + filters))
        saving = outputs * math.prod(window) * channels * filters / cost
        if saving >= _LEAST_SAVING and products * channels * filters * dtype.itemsize <= most_bytes:
            break
    else:
        return None
    if isinstance(places, int) and places < _FEWEST_PLACES:
        return None
    matrix = functools.reduce(np.kron, (axis.filter_matrix() for axis in axes)).astype(dtype.numpy)
    factors = nodes.constant(matrix)
    spread = nodes.add(TransformFilters(), factors, nodes.add(Reshape((product(window), channels * filters)), weights))
    tile = tile_for(filters, dtype.bits, target)
    panels = nodes.add(PackPanels(tile.width), nodes.add(Reshape((len(matrix), channels, filters)), spread))
    return nodes.finish(WinogradConv(op, axes, filters, tile), x, nodes.add(Transpose((1, 0, 2, 3)), panels))
