"""The pass that finds the products of floats with dequantised weights, so that those stay narrow.

It comes after the products whose operands are both quantised have been taken in integers.
"""

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.compiler.raising.levels import as_tensor
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import apply_views, behind_views
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Function, Node, Value, all_nodes, applies, rewrite_nodes
from dynvm.ir.sizes import ceildiv
from dynvm.ops import views
from dynvm.ops.block_weights import BlockQuantisedMatMul, DequantiseBlocks, packed_weights
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.composite import rebuilt
from dynvm.ops.indexing import Take
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Decode
from dynvm.ops.quantisation import BYTES, Dequantise, Quantised
from dynvm.ops.views import Transpose

# A column that has one scale is one block, padded to a multiple of this. Kernels take no other length.
_BLOCK_MULTIPLE = 32


def raise_block_products(function: Function) -> Function:
    if not any(isinstance(node.op, Dequantise | DequantiseBlocks) for node in all_nodes(function.body)):
        return function
    graph = DefUse(function)
    constants = constant_values(function)

    def rewrite(node: Node) -> list[Node]:
        if applies(node, Take):
            return _gather_from_blocks(node, graph)
        if node.op != MatMul() or node.inputs[1].ndim != 2:
            return [node]
        if node.inputs[1] in constants:
            return _raise_by_column(node, graph)
        return _raise_by_block(node, graph)

    return remove_dead_code(rewrite_nodes(function, rewrite))


def dequantised_blocks(weights: Value, graph: DefUse) -> Node[DequantiseBlocks] | None:
    """The node that gives a matrix `[depth, columns]`, if its blocks run down the columns."""
    columns_first = False
    node = graph.producer(weights)
    while node is not None and node.op == Transpose((1, 0)):
        columns_first = not columns_first
        node = graph.producer(node.inputs[0])
    return node if columns_first and applies(node, DequantiseBlocks) else None


def _raise_by_block(node: Node, graph: DefUse) -> list[Node]:
    a, b = node.inputs
    source = dequantised_blocks(b, graph)
    if source is None:
        return [node]
    return Replacement(node).finish(BlockQuantisedMatMul(source.op.format), a, *source.inputs)


def _raise_by_column(node: Node, graph: DefUse) -> list[Node]:
    """The weights are constant, and may have one scale, or one for each column."""
    a, b = node.inputs
    source = graph.producer(b)
    depth, columns = b.shape
    if not applies(source, Dequantise) or 0 in b.shape or not isinstance(depth, int):
        return [node]
    levels, scale, zero = numbers = Quantised(*(as_tensor(part, graph) for part in source.inputs))
    varies_along_depth = any(part.ndim == 2 and part.value.shape[0] != 1 for part in (scale, zero))
    if levels.dtype not in BYTES or levels.value.shape != b.shape or varies_along_depth:
        return [node]

    def by_column(part: Tensor) -> Tensor:
        return views.expand(views.with_shape(part, (part.size, 1)), (columns, 1))

    def multiply() -> Tensor:
        block = ceildiv(depth, _BLOCK_MULTIPLE) * _BLOCK_MULTIPLE
        zeros = zero if zero.ndim == 0 else by_column(zero)
        dtype = _narrowest_dtype(numbers, graph)
        weights = packed_weights(views.transpose(levels, (1, 0)), by_column(scale), zeros, block, dtype)
        return apply(BlockQuantisedMatMul(weights.format), Tensor(a), *weights.parts)

    return rebuilt(node, multiply)


def _narrowest_dtype(numbers: Quantised, graph: DefUse) -> DType:
    """The integer that the levels were decoded from, if it holds the zero points too."""

    def before_decoding(part: Tensor) -> DType:
        node = graph.producer(behind_views(part.value, graph)[0])
        return node.op.source if applies(node, Decode) else part.dtype

    narrow = before_decoding(numbers.levels)
    zeros = graph.array(behind_views(numbers.zero.value, graph)[0])
    if zeros is not None and narrow.lowest <= zeros.min() and zeros.max() <= narrow.highest:
        return narrow
    return narrow if before_decoding(numbers.zero) is narrow else numbers.levels.dtype


def _gather_from_blocks(node: Node[Take], graph: DefUse) -> list[Node]:
    """The table is dequantised next to the gather, so that they fuse even inside a loop or a branch."""
    table, indices = node.inputs
    stored, moves = behind_views(table, graph)
    source = graph.producer(stored)
    if not applies(source, DequantiseBlocks):
        return [node]
    nodes = Replacement(node)
    table = nodes.add(source.op, *source.inputs, kind=stored.tensor_type)
    return nodes.finish(node.op, apply_views(nodes, table, moves), indices)
