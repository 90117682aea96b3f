"""Convolves an image that is a few pixels scattered into zeros, such as a point cloud's pillars, by those pixels alone.

One product multiplies each pixel by the filters of every tap. A result then adds, for each tap, the product of the
pixel that lies under it, if one does. That leaves out only products with zero, so the weights must be finite. The
number of pixels decides at run time whether this is done or the dense convolution.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from dynvm.compiler.passes.folding import Evaluate, fold_values
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import behind_views
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import float32, int64
from dynvm.ir.graph import Block, Function, If, Node, TensorType, Value, all_nodes, applies, rewrite_nodes
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops.convolution import Conv
from dynvm.ops.creation import Iota
from dynvm.ops.indexing import ScatterND
from dynvm.ops.matmul import MatMul
from dynvm.ops.padding import all_of, within
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, operator
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Expand, Transpose
from dynvm.shape_funcs.symbolic import Operand

# A pixel's products are stored and read again, so they are estimated to cost as much as this many places of the output.
_PLACES_PER_PIXEL = 3
_MOST_TAPS = 27  # The sum over the taps is written out.
_NO_PIXEL = -1


@operator
class SumTaps(FormulaOp):
    """The result of `conv`, from `products[pixel, *window, filters]` and the pixel at each place of the image."""

    conv: Conv

    @script
    def shape(self, products: Operand, pixels: Operand) -> Shape:
        return (pixels.shape[0], *self.conv.extents, products.shape[-1])

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    def compute(self, out: TensorType, products: KernelTensor, pixels: KernelTensor) -> ElementAt:
        zero = exprs.cast(0, out.dtype)
        window = [range(size) for size in products.shape[1:-1] if isinstance(size, int)]

        def element(batch: Size, *index: Size) -> exprs.Expr:
            *place, own = index

            def term(tap: tuple[int, ...]) -> exprs.Expr:
                at = self.conv.source(place, tap)
                is_inside = all_of(list(map(within, at, pixels.shape[1:])))
                pixel = exprs.choose(is_inside, lambda: pixels[batch, *at], lambda: exprs.as_expr(_NO_PIXEL))
                return exprs.choose(pixel != _NO_PIXEL, lambda: products[pixel, *tap, own], lambda: zero)

            first, *others = map(term, itertools.product(*window))
            return sum(others, first)

        return element


class _SparseImage(NamedTuple):
    """`scatter` puts so many whole `pixels` into zeros, and only one convolution reads the result."""

    scatter: Node[ScatterND]
    pixels: Size


def convolve_sparse_images(function: Function, run: Evaluate) -> Function:
    graph = DefUse(function)
    needed = {node.inputs[1] for node in all_nodes(function.body) if _sparse_image(node, graph)}
    if not needed:
        return function
    function = fold_values(function, needed, run)
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        if not applies(node, Conv) or (image := _sparse_image(node, graph)) is None:
            return [node]
        weights = graph.array(node.inputs[1])
        if weights is None or not np.isfinite(weights).all() or math.prod(weights.shape[:-2]) > _MOST_TAPS:
            return [node]
        is_sparse = sizes.less_equal(_PLACES_PER_PIXEL * image.pixels, product(node.outputs[0].shape[:-1]))
        if is_sparse == 0:
            return [node]
        branches = _by_pixels(node, image), _densely(node, image)
        return [Node(If(is_sparse), (), node.outputs, blocks=branches, origin=node.origin)]

    return rewrite_nodes(function, rewrite)


def _sparse_image(node: Node, graph: DefUse) -> _SparseImage | None:
    if not applies(node, Conv) or node.op.groups != 1 or node.inputs[0].dtype is not float32:
        return None
    x, weights = node.inputs
    producer = graph.source(x)
    while applies(producer, Reshape):
        producer = graph.source(producer.inputs[0])
    if not applies(producer, ScatterND) or producer.op.combine != "set" or 0 in x.shape + weights.shape:
        return None
    canvas, indices, _ = producer.inputs
    background = graph.array(behind_views(canvas, graph)[0])
    if canvas.shape[producer.op.depth :] != x.shape[-1:] or background is None or background.any():
        return None
    return _SparseImage(producer, product(indices.shape[:-1]))


def _by_pixels(node: Node[Conv], image: _SparseImage) -> Block:
    x, weights = node.inputs
    canvas, indices, pixels = image.scatter.inputs
    *window, channels, filters = weights.shape
    placing = Replacement(image.scatter)
    numbers = placing.add(Reshape(indices.shape[:-1]), placing.add(Iota(image.pixels, int64)))
    empty = placing.add(Expand(canvas.shape[:-1]), placing.constant(np.array(_NO_PIXEL, np.int64)))
    placed = placing.add(Reshape(x.shape[:-1]), placing.add(image.scatter.op, empty, indices, numbers))

    nodes = Replacement(node)
    by_channel = nodes.add(Transpose((len(window), *range(len(window)), len(window) + 1)), weights)
    matrix = nodes.add(Reshape((channels, product(window) * filters)), by_channel)
    products = nodes.add(MatMul(), nodes.add(Reshape((image.pixels, channels)), pixels), matrix)
    products = nodes.add(Reshape((image.pixels, *window, filters)), products)
    result = nodes.add(SumTaps(node.op), products, placed, kind=node.outputs[0].tensor_type)
    return Block((), (*placing.made, *nodes.made), (result,))


def _densely(node: Node[Conv], image: _SparseImage) -> Block:
    """The scatter moves in here, so that the other branch need not fill the image."""
    x, weights = node.inputs
    canvas, indices, pixels = image.scatter.inputs
    placing = Replacement(image.scatter)
    zeros = placing.add(Expand(canvas.shape), placing.constant(np.zeros((), np.float32)))
    dense = placing.add(Reshape(x.shape), placing.add(image.scatter.op, zeros, indices, pixels))
    result = Value(node.outputs[0].type, node.outputs[0].name)
    return Block((), (*placing.made, Node(node.op, (dense, weights), (result,), origin=node.origin)), (result,))
