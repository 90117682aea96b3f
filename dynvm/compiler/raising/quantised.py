"""The passes that take products and convolutions of dequantised bytes in integers.

Such a product means its floats. The scales can be taken out of its sums if they do not vary along the summed axes, and
the sums are then exact unless they overflow. What follows, such as a bias or quantising again, becomes its epilogue.
`keep_levels` has already moved each dequantising past the views that lead to the product.
"""

from collections.abc import Callable

import attrs

from dynvm.compiler.raising.levels import as_tensor, has_all_levels
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import apply_views, behind_views
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Function, If, Node, Value, all_nodes, applies, rewrite_nodes
from dynvm.ops import views
from dynvm.ops.attention import Attention
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.composite import rebuilt
from dynvm.ops.convolution import Conv
from dynvm.ops.integer_conv import ByteConv
from dynvm.ops.matmul import MatMul
from dynvm.ops.quantisation import BYTES, Dequantise, Quantised
from dynvm.ops.quantised_products import MOST_EXACT_TERMS, dequantised_matmul, scaled_sums
from dynvm.ops.views import Window


def raise_integer_convolutions(function: Function) -> Function:
    """It comes before a batch norm's factors are folded into the weights, which would leave those in floats."""
    if not any(isinstance(node.op, Dequantise) for node in all_nodes(function.body)):
        return function
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        if applies(node, Conv) and (operands := _byte_operands(node, graph)):
            return _raise_convolution(node, *operands)
        return [node]

    return rewrite_nodes(function, rewrite)


def raise_integer_products(function: Function) -> Function:
    """It comes after attention is raised. That stays in floats, since its one kernel never stores the scores."""
    if not any(isinstance(node.op, Dequantise) for node in all_nodes(function.body)):
        return function
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        if node.op == MatMul() and (operands := _byte_operands(node, graph)):
            return _raise_product(node, *operands)
        if isinstance(node.op, Attention):
            nodes = Replacement(node)
            return nodes.finish(node.op, *(_dequantised_before_views(x, nodes, graph) for x in node.inputs))
        return [node]

    return rewrite_nodes(function, rewrite)


def _byte_operands(node: Node, graph: DefUse) -> list[Quantised] | None:
    """The operands by their levels, if all are dequantised from bytes."""
    operands = []
    for value in node.inputs:
        source = graph.producer(value)
        if not applies(source, Dequantise):
            return None
        numbers = Quantised(*(as_tensor(part, graph) for part in source.inputs))
        if numbers.levels.dtype not in BYTES or not has_all_levels(numbers, value):
            return None
        operands.append(numbers)
    return operands


def _dequantised_before_views(value: Value, nodes: Replacement, graph: DefUse) -> Value:
    """Attention reads floats through any view, so they are best left where the layer before can store them."""
    source = graph.producer(value)
    if not applies(source, Dequantise):
        return value
    levels, scale, zero = source.inputs
    stored, moves = behind_views(levels, graph)
    if scale.ndim or zero.ndim or any(isinstance(move.op, Window) for move in moves):  # A window may leave most out.
        return value
    return apply_views(nodes, nodes.add(source.op, stored, scale, zero), moves)


def _varies_along(numbers: Quantised, axes: slice) -> bool:
    """Whether the scale or the zero point may vary along any of `axes`."""
    for part in numbers.scale, numbers.zero:
        shape = (1,) * (numbers.levels.ndim - part.ndim) + part.value.shape
        if any(size != 1 for size in shape[axes]):
            return True
    return False


def _raise_convolution(node: Node[Conv], x: Quantised, weights: Quantised) -> list[Node]:
    *window, filters = node.inputs[1].shape
    if _varies_along(x, slice(None)) or _varies_along(weights, slice(-1)):
        return [node]
    if not sizes.provably_le(sizes.product(window), MOST_EXACT_TERMS):
        return [node]

    def convolve() -> Tensor:
        x_zero = views.with_shape(x.zero, ())
        w_zero = views.expand(views.flat(weights.zero), (filters,))
        sums = apply(ByteConv(node.op), x.levels, weights.levels, x_zero, w_zero)
        return scaled_sums(sums, x.scale, weights.scale)

    return rebuilt(node, convolve)


def _raise_product(node: Node, a: Quantised, b: Quantised) -> list[Node]:
    if _varies_along(a, slice(-1, None)) or _varies_along(b, slice(-2, -1)):
        return [node]
    # The two sizes are equal, but perhaps only one of them has a bound.
    depths = node.inputs[0].shape[-1], node.inputs[1].shape[-2]
    if any(sizes.provably_le(depth, MOST_EXACT_TERMS) for depth in depths):
        return rebuilt(node, lambda: dequantised_matmul(a, b))
    if any(isinstance(depth, int) for depth in depths):
        return [node]
    # Only the run knows the inner axis, and a long one is still taken in floats.
    in_integers = _branch(node, lambda: dequantised_matmul(a, b))
    in_floats = _branch(node, lambda: apply(MatMul(), apply(Dequantise(), *a), apply(Dequantise(), *b)))
    fits = sizes.less_equal(depths[0], MOST_EXACT_TERMS)
    return [Node(If(fits), (), node.outputs, (), (in_integers, in_floats), node.origin)]


def _branch(node: Node, build: Callable[[], Tensor]) -> Block:
    """A block that gives what `build` does, with the type of the output of `node`."""
    result = Value(node.outputs[0].type, "product")
    return Block((), tuple(rebuilt(attrs.evolve(node, outputs=(result,)), build)), (result,))
