"""Decides which convolutions take Winograd's algorithm, and transforms their filters.

The choice changes how results are rounded. So the cost model is the same for every machine, and knows no cache's size.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from dynvm.compiler.passes.folding import fold_values
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.cpu.processor import Processor
from dynvm.ir.graph import Function, Node, all_nodes, applies
from dynvm.ir.sizes import product
from dynvm.ops.convolution import Conv
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose
from dynvm.targets.cpu.blocking import winograd_block_rows
from dynvm.targets.cpu.convolution import fixed_weight_shape
from dynvm.targets.cpu.operands import PackPanels
from dynvm.targets.cpu.tile import tile_for
from dynvm.targets.cpu.winograd.evenness import measure_filters
from dynvm.targets.cpu.winograd.kernel import WinogradConv
from dynvm.targets.cpu.winograd.transforms import Axis

# For each rank, the numbers of points to try in turn, and how many MiB the transformed filters may then take. Beyond
# that, reading them from memory takes longer than the multiplications that they save.
_MOST_MEBIBYTES = {1: {8: 2.5, 6: 2.5, 4: 2.5}, 2: {6: 10.0, 4: 20.0}}
# With fewer, the transforms would take most of the time. The kernel also needs a whole vector of channels.
_FEWEST_CHANNELS = 24
# A smaller image has too few patches to fill the tile.
_FEWEST_PLACES = 32
# Transforming a number is estimated to take as long as this many multiplications.
_TRANSFORM_COST = 10
# The model leaves out the test for evenness and the patches that overhang the image, so it must promise this much.
_LEAST_SPEEDUP = 1.3


@operator
class TransformFilters(MatMul):
    """A product that is folded although its result is larger than its operands."""

    always_folds = True


def fastest_axes(node: Node[Conv]) -> tuple[Axis, ...] | None:
    """The transforms for a convolution, if any would make it faster."""
    weight_shape = fixed_weight_shape(node)
    if weight_shape is None:
        return None
    *window, channels, filters = weight_shape
    conv = node.op
    x, weights = node.inputs
    if conv.groups != 1 or set(conv.strides) != {1} or min(window) < 2 or x.shape[-1] != channels:
        return None
    places = product(conv.extents)
    if min(channels, filters) < _FEWEST_CHANNELS or (isinstance(places, int) and places < _FEWEST_PLACES):
        return None
    for points, most_mebibytes in _MOST_MEBIBYTES.get(len(window), {}).items():
        axes = tuple(Axis(points, taps) for taps in window)
        transformed_bytes = points ** len(axes) * channels * filters * weights.dtype.itemsize
        if _speedup(axes, channels, filters) >= _LEAST_SPEEDUP and transformed_bytes <= most_mebibytes * 2**20:
            return axes
    return None


def _speedup(axes: tuple[Axis, ...], channels: int, filters: int) -> float:
    """The multiplications for one patch's outputs in a plain convolution, over their cost with these transforms."""
    outputs = math.prod(max(axis.outputs, 0) for axis in axes)
    taps = math.prod(axis.taps for axis in axes)
    points = math.prod(axis.points for axis in axes)
    cost_per_point = channels * filters + _TRANSFORM_COST * (channels + filters)
    return outputs * taps * channels * filters / (points * cost_per_point)


def recognise_winograd(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    """A convolution with constant filters, for which the algorithm is both faster and safe."""
    if not applies(node, Conv):
        return None
    x, weights = node.inputs
    axes = fastest_axes(node)
    values = graph.array(weights)
    if axes is None or values is None:
        return None
    channels, filters = values.shape[-2:]
    tile = tile_for(filters, x.dtype.bits, machine)
    measures = measure_filters(values, tile.lanes)
    if measures is None:
        return None

    # The Kronecker product transforms along all the axes at once.
    matrix = functools.reduce(np.kron, (axis.filter_matrix() for axis in axes)).astype(values.dtype)
    points, taps = matrix.shape
    nodes = Replacement(node)
    factors = nodes.constant(matrix)
    by_tap = nodes.add(Reshape((taps, channels * filters)), weights)
    transformed = nodes.add(TransformFilters(), factors, by_tap)
    by_point = nodes.add(Reshape((points, channels, filters)), transformed)
    packed = nodes.add(PackPanels(tile.width), by_point)
    # The kernel goes through all the points of one panel before the next panel.
    panels = nodes.add(Transpose((1, 0, 2, 3)), packed)
    plain_panels = nodes.add(PackPanels(tile.width), nodes.add(Reshape((taps * channels, filters)), weights))
    block_rows = winograd_block_rows(tile, points * channels * x.dtype.itemsize, machine.caches)
    op = WinogradConv(node.op, axes, filters, tile, block_rows)
    return nodes.finish(op, x, panels, plain_panels, nodes.constant(measures))


def fold_filters(function: Function, run: Callable[[Function], list[np.ndarray]]) -> Function:
    """Fold only the filters that Winograd's algorithm could speed up, since their values decide whether it is safe."""
    needed = {node.inputs[1] for node in all_nodes(function.body) if applies(node, Conv) and fastest_axes(node)}
    return fold_values(function, needed, run)
