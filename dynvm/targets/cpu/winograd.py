"""Convolution of stride 1 by Winograd's minimal filtering, in one or two dimensions, with channels last.

Along an axis, `m` outputs of a window of `r` taps are a polynomial product, found from its values at `m + r - 1`
points. So a patch of the image and the filters are transformed, multiplied point by point, which over the channels is
a matrix product, and transformed back. That takes up to four times fewer multiplications.

Its rounding errors are relative to the whole patch, and not to an output's own window. So it serves only the filters
and the patches that `evenness` passes. The kernel multiplies the windows of any other patch directly.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from dynvm.compiler.passes.folding import fold_nodes, foldable_nodes
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, const_range, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.graph import Function, Node, Operator, TensorType, all_nodes
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.evenness import is_even, measure_filters
from dynvm.targets.cpu.matmul import PackPanels
from dynvm.targets.cpu.tile import Pieces, Rows, Tile, address_of, at_address, tile_for
from dynvm.targets.matrices import as_matrix, rows_from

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
class WinogradConv(ScriptOp):
    """`conv`, with its filters transformed into `panels` for each point, as `plain` panels, and as `measures`."""

    conv: Conv
    axes: tuple[Axis, ...]
    filters: int
    tile: Tile
    takes_epilogue = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        """Those of a plain convolution."""
        return 2 * out.size * inputs[0].shape[-1] * math.prod(self.window)

    @script
    def shape(self, x: Operand, panels: Operand, plain: Operand, measures: Operand) -> Shape:
        return (x.shape[0], *self.conv.extents, self.filters)

    @property
    def points(self) -> tuple[int, ...]:
        return tuple(axis.points for axis in self.axes)

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self.axes)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    def grid(self, out: Any) -> tuple[Size, ...]:
        """How many patches there are along each axis. Those of a dilated one interleave."""
        along = zip(out.shape[1:], self.axes, self.conv.dilations)
        return (out.shape[0], *(ceildiv(size, axis.outputs * step) * step for size, axis, step in along))

    def corner(self, patch: Any) -> tuple[Size, ...]:
        along = zip(patch, self.axes, self.conv.dilations)
        return tuple(at // step * step * axis.outputs + at % step for at, axis, step in along)

    @script
    def kernel(
        self, x: KernelTensor, panels: KernelTensor, plain: KernelTensor, measures: KernelTensor, out: KernelTensor
    ) -> None:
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
            zeros, addresses = allocate((channels,), x.dtype), allocate((most, *self.points), int)
            for j in vectorize(channels):
                zeros[j] = 0
            # The even patches take the first rows of `spread`. Each patch notes its row, or -1.
            even, slots = 0, allocate((most,), int)
            for i in range(rows):
                batch, *place = unravel(start + i, grid)
                corner = self.corner(place)
                for axis, at in enumerate((batch, *corner)):
                    corners[i, axis] = at
                self.locate(x[batch], corner, zeros, addresses[i])
                patch, slots[i] = _Patch(addresses[i], x.dtype, channels), -1
                if is_even(patch, self.window, self.outputs_inside(out, corner), measures, self.tile.lanes):
                    self.spread_patch(patch, spread, even * channels)
                    slots[i] = even
                    even += 1
            for panel in range(first, min(first + span, count)):
                for point in range(points):
                    ahead = flat[min(panel * points + point + 1, count * points - 1)]
                    for row in range(0, even, height):
                        left, target = Rows(as_matrix(spread[point], most, channels)), rows_from(sums[point], row)
                        self.tile.products(left, panels[panel, point], target, row, even, ahead)
                for i in range(rows):
                    results = allocate((product(self.outputs) + height, width), x.dtype)
                    if slots[i] >= 0:
                        self.gather_patch(sums, slots[i], results)
                    else:
                        self.multiply_directly(addresses[i], plain[panel], results)
                    self.store_patch(results, out, corners[i], panel * width)

    @script
    def outputs_inside(self, out: Any, corner: Any) -> tuple[Any, ...]:
        """How many of a patch's outputs exist, along each axis."""
        along = zip(self.outputs, out.shape[1:], corner, self.conv.dilations)
        return tuple(min(most, ceildiv(size - at, step)) for most, size, at, step in along)

    @script
    def locate(self, image: Any, corner: Any, zeros: Any, addresses: Any) -> None:
        for line in range(product(self.points[:-1])):
            for tap in const_range(self.points[-1]):
                index = (*unravel(line, self.points[:-1]), tap)
                at = self.conv.source(corner, index)
                inside = all(0 <= position < size for position, size in zip(at, image.shape))
                addresses[index] = address_of(image[*at, 0]) if inside else address_of(zeros[0])

    @script
    def spread_patch(self, patch: Any, spread: Any, start: Any) -> None:
        rules, lanes = tuple(axis.of_image for axis in self.axes), self.tile.lanes
        for chunk in range(0, patch.channels, lanes):
            first = min(chunk, patch.channels - lanes)  # the last chunk overlaps the one before, and needs no mask
            source = _Patch(patch.addresses, patch.dtype, lanes, first)
            _transform(rules, source, _lanes(spread, self.points, start + first), lanes)

    @script
    def gather_patch(self, sums: Any, slot: Any, results: Any) -> None:
        rules = tuple(axis.of_products for axis in self.axes)
        flat = sums.reshape(sums.shape[0], product(sums.shape[1:]))
        for v in range(0, self.tile.width, self.tile.lanes):
            source = _lanes(flat, self.points, slot * self.tile.width + v)
            target = _lanes(rows_from(results, 0, product(self.outputs)), self.outputs, v)
            _transform(rules, source, target, self.tile.lanes)

    @script
    def multiply_directly(self, addresses: Any, panel: Any, results: Any) -> None:
        count, taps = math.prod(self.outputs), math.prod(self.window)
        windows = allocate((count, taps), int)
        for row in range(count):
            for tap in const_range(taps):
                along = zip(unravel(row, self.outputs), unravel(tap, self.window))
                windows[row, tap] = addresses[tuple(at + step for at, step in along)]
        left = Pieces(windows, panel.shape[0] // taps, panel.dtype)
        for row in range(0, count, self.tile.height):
            self.tile.products(left, panel, rows_from(results, row), row, count)

    @script
    def store_patch(self, results: Any, out: Any, corner: Any, column: Any) -> None:
        batch, *place = (corner[axis] for axis in const_range(len(self.axes) + 1))
        (*heights, length), steps = self.outputs_inside(out, place), self.conv.dilations
        for line in range(heights[0] if heights else 1):
            above = tuple(at + line * step for at, step in zip(place[:-1], steps))
            target = rows_from(out[batch, *above], place[-1], step=steps[-1])
            self.tile.store(rows_from(results, line * self.outputs[-1]), target, 0, length, column)


@attrs.frozen
class _Patch:
    """So many channels, from `first` on, of the pixels at a table of addresses."""

    addresses: Any
    dtype: Any
    channels: int
    first: Any = 0

    @property
    def shape(self) -> Shape:
        return (*self.addresses.shape, self.channels)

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


def fastest_axes(node: Node) -> tuple[Axis, ...] | None:
    """The transforms for a node, if it is a convolution that they would make faster."""
    if not isinstance(node.op, Conv):
        return None
    op, weights = node.op, node.inputs[1].type
    if not weights.dtype.is_float or not all(isinstance(size, int) for size in weights.shape):
        return None
    (*window, channels, filters), places = weights.shape, product(op.extents)
    if op.groups != 1 or set(op.strides) != {1} or min(channels, filters) < _FEWEST_CHANNELS or min(window) < 2:
        return None
    if node.inputs[0].shape[-1] != channels or (isinstance(places, int) and places < _FEWEST_PLACES):
        return None
    for points, most_bytes in _CHOICES.get(len(window), ()):
        axes = tuple(Axis(points, taps) for taps in window)
        products, outputs = points ** len(axes), math.prod(max(axis.outputs, 0) for axis in axes)
        cost = products * (channels * filters + _TRANSFORM_COST * (channels + filters))
        saving = outputs * math.prod(window) * channels * filters / cost
        if saving >= _LEAST_SAVING and products * channels * filters * weights.dtype.itemsize <= most_bytes:
            return axes
    return None


def recognise_winograd(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    """A convolution with constant filters, for which the algorithm is both faster and safe."""
    if not (axes := fastest_axes(node)) or (values := graph.array(node.inputs[1])) is None:
        return None
    (x, weights), nodes = node.inputs, Replacement(node)
    *window, channels, filters = values.shape
    tile = tile_for(filters, x.dtype.bits, machine)
    if (measures := measure_filters(values, tile.lanes)) is None:
        return None
    matrix = functools.reduce(np.kron, (axis.filter_matrix() for axis in axes)).astype(values.dtype)
    factors = nodes.constant(matrix)
    spread = nodes.add(TransformFilters(), factors, nodes.add(Reshape((product(window), channels * filters)), weights))
    panels = nodes.add(PackPanels(tile.width), nodes.add(Reshape((len(matrix), channels, filters)), spread))
    by_point = nodes.add(Transpose((1, 0, 2, 3)), panels)
    plain = nodes.add(PackPanels(tile.width), nodes.add(Reshape((product(window) * channels, filters)), weights))
    return nodes.finish(WinogradConv(node.op, axes, filters, tile), x, by_point, plain, nodes.constant(measures))


def fold_filters(function: Function, run: Callable[[Function], list[np.ndarray]]) -> Function:
    """Fold only the filters that Winograd's algorithm could speed up, since their values decide whether it is safe."""
    needed = {node.inputs[1] for node in all_nodes(function.body) if fastest_axes(node)}
    if not needed:
        return function
    nodes = []
    for node in reversed(foldable_nodes(function)):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return fold_nodes(function, nodes[::-1], run)
