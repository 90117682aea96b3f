"""Attention on the CPU in one kernel, with no matrix of scores in memory.

A task takes one panel's width of queries, a query in each lane. Keys and values are then the left operands of the two
products and are read where they lie, and the softmax runs down the lanes with no reduction across them. A few queries
alone, as in decoding, are taken one by one instead.
"""

from collections.abc import Sequence

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.cpu import mathlib
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import encodings, exprs
from dynvm.ir.dtypes import DType, float32
from dynvm.ir.exprs import Expr, Scalar
from dynvm.ir.graph import Node
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Size, ceildiv, product
from dynvm.ops.primitive import operator
from dynvm.ops.scores import Term, rounding_term, term_element
from dynvm.targets.attention import AttentionKernel, as_stored, attention_site
from dynvm.targets.cpu.k_blocks import add_block, allocate_totals, block_range, k_blocks
from dynvm.targets.cpu.operands import Rows
from dynvm.targets.cpu.tile import Tile, tile_for
from dynvm.targets.matrices import rows_from, transposed

# Fewer queries than this would leave most lanes of a panel idle, so they are taken one by one.
_FEW_QUERIES = 4
# The tile is chosen as for a product with this many columns. A wider panel would idle on short sequences.
_PANEL_QUERIES = 32
# A task widens 16-bit keys and values anew, at about half the cost of a panel, so this many panels share that work.
_PANELS_PER_WIDENING = 8
# A score's share of the softmax takes about as long as this many multiply-adds.
_SOFTMAX_COST = 24


@operator
class PanelAttention(AttentionKernel):
    rounds_weights: DType | Term | None
    tile: Tile

    @property
    def title(self) -> str:
        return "attention"

    @script
    def kernel(self, *tensors: KernelTensor) -> None:
        q, k, v, *extras = self.broadcast(*tensors[:-1])
        out = self.untransposed(tensors[-1])
        *batch, rows, columns = self.extents
        _, k_dtype, v_dtype = self.input_dtypes[:3]
        panels_per_task = _PANELS_PER_WIDENING if k_dtype.is_narrow or v_dtype.is_narrow else 1
        rows_per_task = panels_per_task * self.tile.width
        parts = ceildiv(rows, rows_per_task)
        work_per_query = v.shape[-2] * (q.shape[-1] + columns + _SOFTMAX_COST)
        for task in parallel(product(batch) * parts, cost=work_per_query * min(rows, _FEW_QUERIES) // 2):
            *head, part = unravel(task, (*batch, parts))
            keys, values = transposed(k[*head]), v[*head]
            own_extras = tuple(x[*head] for x in extras)
            if rows < _FEW_QUERIES:
                for row in range(rows):
                    self.attend_one(q[*head], keys, values, own_extras, out[*head], row)
            else:
                wide_keys = self.in_float32(keys, k_dtype)
                wide_values = self.in_float32(values, v_dtype)
                for panel in range(panels_per_task):
                    first = part * rows_per_task + panel * self.tile.width
                    if first < rows:
                        self.attend_panel(q[*head], wide_keys, wide_values, own_extras, out[*head], first)

    @script
    def attend_panel(
        self,
        q: KernelTensor,
        k: KernelTensor,
        v: KernelTensor,
        extras: Sequence[KernelTensor],
        out: KernelTensor,
        first: Size,
    ) -> None:
        """Fill a panel's width of rows from `first` on, for float32 `k` and `v`. Spare lanes repeat the last query."""
        rows, depth = q.shape
        keys, columns = v.shape
        height, width = self.tile.height, self.tile.width
        queries = allocate((depth, width), float32)
        weights = allocate((keys + height, width), float32)
        mixed = allocate((columns + height, width), float32)
        factors = allocate((width,), float32)
        for j in range(width):
            for d in range(depth):
                queries[d, j] = self.widened(q[min(first + j, rows - 1), d], self.input_dtypes[0])
        for key in range(0, keys, height):
            self.tile.compute_tile(Rows(k), queries, rows_from(weights, key, height), key, keys)
        for j in vectorize(width):
            peak, total = cast(-float("inf"), float32), cast(0, float32)
            for key in range(keys):
                weights[key, j] = score = self.adjusted(weights[key, j], extras, min(first + j, rows - 1), key)
                peak = exprs.op("larger", peak, score)
            for key in range(keys):
                weights[key, j] = weight = mathlib.fading_exp(weights[key, j] - peak)
                total += weight
            factor = 1 / total if keys else 0
            if self.rounds_weights is not None:
                for key in range(keys):
                    weights[key, j] = self.rounded(weights[key, j] * factor, self.rounds_weights)
            factors[j] = factor  # This comes last, since a loop that ends in an `if` with stores is not vectorized.
        for column in range(0, columns, height):
            target = rows_from(mixed, column, height)
            self.tile.compute_tile(Rows(transposed(v)), rows_from(weights, 0, keys), target, column, columns)
        for j in range(min(width, rows - first)):
            for column in range(columns):
                out[first + j, column] = self.finished(mixed[column, j], factors[j])

    @script
    def in_float32(self, matrix: KernelTensor, dtype: DType) -> KernelTensor:
        """The tile reads its left operand an element at a time, so a narrow one is first widened by whole vectors."""
        if not dtype.is_narrow:
            return matrix
        wide = allocate(matrix.shape, float32)
        for row in range(matrix.shape[0]):
            for column in vectorize(matrix.shape[1]):
                wide[row, column] = self.widened(matrix[row, column], dtype)
        return wide

    @script
    def attend_one(
        self,
        q: KernelTensor,
        k: KernelTensor,
        v: KernelTensor,
        extras: Sequence[KernelTensor],
        out: KernelTensor,
        row: Size,
    ) -> None:
        keys, columns = v.shape
        q_dtype, k_dtype, v_dtype = self.input_dtypes[:3]
        peak, total = cast(-float("inf"), float32), cast(0, float32)
        weights = allocate((keys,), float32)
        mixed = allocate((columns,), float32)
        for key in range(keys):
            score = cast(0, float32)
            for d in vectorize(q.shape[1]):
                score += self.widened(q[row, d], q_dtype) * self.widened(k[key, d], k_dtype)
            weights[key] = score
        for key in vectorize(keys):
            weights[key] = adjusted = self.adjusted(weights[key], extras, row, key)
            peak = exprs.op("larger", peak, adjusted)
        for key in vectorize(keys):
            weights[key] = weight = mathlib.fading_exp(weights[key] - peak)
            total += weight
        factor = 1 / total if keys else 0
        if self.rounds_weights is not None:
            for key in vectorize(keys):
                weights[key] = self.rounded(weights[key] * factor, self.rounds_weights)
        along = k_blocks(keys, float32)
        room = allocate_totals((1, columns), float32, along.count)
        for block in block_range(along.count):
            for column in vectorize(columns):
                mixed[column] = 0
            for key in range(along.start(block), along.stop(block)):
                for column in vectorize(columns):
                    mixed[column] += weights[key] * self.widened(v[key, column], v_dtype)
            add_block(mixed.reshape(1, columns), 1, room, block, along.count)
        for column in vectorize(columns):
            out[row, column] = self.finished(mixed[column], factor)

    def rounded(self, weight: Expr, rounding: DType | Term) -> Expr:
        return term_element(rounding_term(rounding), weight, ())

    def finished(self, mixed: Expr, factor: Scalar) -> Expr:
        """An element of the result. `factor` is one over the total weight, which rounded weights already hold."""
        inverse = exprs.cast(factor, float32)
        y = mixed if self.rounds_weights else mixed * inverse
        if self.drops_nan:
            y = exprs.select(inverse != inverse, 0.0, y)
        return encodings.encode(y, self.result, False, "nearest") if self.result.is_narrow else y


def select_attention(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    site = attention_site(node, graph)
    if site is None:
        return None
    op = site.attention.op
    nodes = site.replacement()
    inputs = [as_stored(x, graph, nodes) for x in site.attention.inputs]
    dtypes = tuple(x.dtype for x in inputs)
    tile = tile_for(None, _PANEL_QUERIES, machine)
    kernel = PanelAttention(
        dtypes, op.score, op.drops_nan, site.extents, site.order, site.result, op.rounds_weights, tile
    )
    return site.finish(nodes, kernel, inputs)
