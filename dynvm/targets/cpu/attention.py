"""Attention on the CPU in one kernel, with no matrix of scores in memory.

A task takes one panel's width of queries, a query in each lane. Keys and values are then the left operands of the two
products and are read where they lie, and the softmax runs down the lanes with no reduction across them. A few queries
alone, as in decoding, are taken one by one instead.
"""

from typing import Any

from dynvm.compiler.raising.attention import Attending, match_attention
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.cpu import mathlib
from dynvm.cpu.processor import Processor
from dynvm.hybrid.intrinsics import allocate, cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Node
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import ceildiv, product
from dynvm.ops.primitive import operator
from dynvm.ops.views import Transpose
from dynvm.targets.cpu.k_blocks import add_block, allocate_totals, block_range, k_blocks
from dynvm.targets.cpu.operands import Rows
from dynvm.targets.cpu.tile import Tile, tile_for
from dynvm.targets.matrices import rows_from, transposed

_FEW = 4  # queries


@operator
class Attention(Attending):
    tile: Tile

    def arranged(self, tensors: Any) -> Any:
        return *self.broadcast(*tensors[:-1]), self.untransposed(tensors[-1])

    @script
    def kernel(self, *tensors: KernelTensor) -> None:
        q, k, v, *others, out = self.arranged(tensors)
        (*batch, rows, columns), width = self.extents, self.tile.width
        blocks, work = ceildiv(rows, width), v.shape[-2] * (q.shape[-1] + columns + 24)
        for task in parallel(product(batch) * blocks, cost=work * min(rows, _FEW) // 2):
            *head, block = unravel(task, (*batch, blocks))
            own = (q[head], transposed(k[head]), v[head], tuple(x[head] for x in others), out[head])
            if rows < _FEW:
                for row in range(rows):
                    self.attend_one(*own, row)
            else:
                self.attend(*own, block * width)

    @script
    def attend(self, q: Any, k: Any, v: Any, others: Any, out: Any, first: Any) -> None:
        (rows, depth), (keys, columns), height, width = q.shape, v.shape, self.tile.height, self.tile.width
        queries, weights = allocate((depth, width), float32), allocate((keys + height, width), float32)
        mixed, factors = allocate((columns + height, width), float32), allocate((width,), float32)
        for j in range(width):
            for d in range(depth):
                queries[d, j] = q[min(first + j, rows - 1), d]
        for key in range(0, keys, height):
            self.tile.compute_tile(Rows(k), queries, rows_from(weights, key, height), key, keys)
        for j in vectorize(width):
            peak, total = cast(-float("inf"), float32), cast(0, float32)
            for key in range(keys):
                weights[key, j] = score = self.adjusted(weights[key, j], others, min(first + j, rows - 1), key)
                peak = exprs.op("larger", peak, score)
            for key in range(keys):
                weights[key, j] = weight = mathlib.fading_exp(weights[key, j] - peak)
                total += weight
            factors[j] = 1 / total if keys else 0
        for column in range(0, columns, height):
            target = rows_from(mixed, column, height)
            self.tile.compute_tile(Rows(transposed(v)), rows_from(weights, 0, keys), target, column, columns)
        for j in range(min(width, rows - first)):
            for column in range(columns):
                out[first + j, column] = self.normalised(mixed[column, j], factors[j])

    @script
    def attend_one(self, q: Any, k: Any, v: Any, others: Any, out: Any, row: Any) -> None:
        (keys, columns), peak, total = v.shape, cast(-float("inf"), float32), cast(0, float32)
        weights, mixed = allocate((keys,), float32), allocate((columns,), float32)
        for key in range(keys):
            score = cast(0, float32)
            for d in vectorize(q.shape[1]):
                score += q[row, d] * k[key, d]
            weights[key] = score
        for key in vectorize(keys):
            weights[key] = adjusted = self.adjusted(weights[key], others, row, key)
            peak = exprs.op("larger", peak, adjusted)
        for key in vectorize(keys):
            weights[key] = weight = mathlib.fading_exp(weights[key] - peak)
            total += weight
        along = k_blocks(keys, float32)
        room = allocate_totals((1, columns), float32, along.count)
        for block in block_range(along.count):
            for column in vectorize(columns):
                mixed[column] = 0
            for key in range(along.start(block), along.stop(block)):
                for column in vectorize(columns):
                    mixed[column] += weights[key] * v[key, column]
            add_block(mixed.reshape(1, columns), 1, room, block, along.count)
        for column in vectorize(columns):
            out[row, column] = self.normalised(mixed[column], 1 / total if keys else 0)

    def normalised(self, mixed: Any, factor: Any) -> Any:
        factor = exprs.cast(factor, float32)
        return exprs.select(factor != factor, 0.0, mixed * factor) if self.drops_nan else mixed * factor


def recognise_attention(node: Node, graph: DefUse, machine: Processor) -> list[Node] | None:
    """`node` is the second product, or a transpose of it."""
    order = node.op.order if isinstance(node.op, Transpose) else None
    second = graph.source(node.inputs[0]) if order else node
    if not second or not (found := match_attention(second, graph)):
        return None
    shape = second.outputs[0].shape
    op = Attention(found.steps, shape, order or tuple(range(len(shape))), found.drops_nan, tile_for(None, 32, machine))
    return [Node(op, (found.q, found.k, found.v, *found.others), node.outputs, origin=second.origin)]
