"""Attention on the CPU in one kernel, with no matrix of scores in memory.

A task takes one panel's width of queries, a query in each lane. Keys and values are then the left operands of the two
products and are read where they lie, and the softmax runs down the lanes with no reduction across them. A few queries
alone, as in decoding, are taken one by one instead.
"""

from typing import Any

from dynvm.cpu import mathlib
from dynvm.cpu.target import Target
from dynvm.hybrid.intrinsics import allocate, cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.elementwise import Map, formula
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Primitive, operator, reordered
from dynvm.ops.reductions import Reduce
from dynvm.ops.views import Transpose
from dynvm.te.compute import broadcast_to
from dynvm.tuning.matrices import rows_from, transposed
from dynvm.tuning.patterns import Graph
from dynvm.tuning.tile import Rows, Tile, tile_for

_FEW = 4  # queries
_MOST_STEPS = 6


@operator
class Attention(Primitive):
    """`softmax(adjusted(q @ k)) @ v` in the shape `extents`, then transposed by `order`.

    Each of `steps` names a `Map`, and which of its operands is the score; its others are the next of the further
    inputs. With `drops_nan`, a row of weights that is NaN counts as zeros.
    """

    steps: tuple[tuple[str, int, int], ...]  # the function, the score's position, the number of operands
    extents: Shape
    order: tuple[int, ...]
    drops_nan: bool
    tile: Tile

    @script
    def shape(self, *inputs: Any) -> Any:
        return reordered(self.extents, self.order)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * product(self.extents[:-1]) * inputs[2].shape[-2] * (inputs[0].shape[-1] + self.extents[-1])

    def adjusted(self, score: Any, others: Any, *at: Any) -> Any:
        given = (x[at] for x in others)
        for function, position, count in self.steps:
            score = formula(function)(*(score if n == position else next(given) for n in range(count)))
        return score

    def arranged(self, tensors: Any) -> Any:
        """The inputs broadcast to one batch, and the output before it is transposed."""
        q, k, v, *others, out = tensors
        (*batch, rows, _), depth, keys = self.extents, q.shape[-1], v.shape[-2]
        shapes = [(rows, depth), (depth, keys), v.shape[-2:], *[(rows, keys)] * len(others)]
        inputs = (broadcast_to(x, (*batch, *shape)) for x, shape in zip((q, k, v, *others), shapes))
        return *inputs, out.view(self.extents, lambda at: reordered(at, self.order))

    @script
    def kernel(self, *tensors: Any) -> None:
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
            self.tile.products(Rows(k), queries, rows_from(weights, key, height), key, keys)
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
            self.tile.products(Rows(transposed(v)), rows_from(weights, 0, keys), target, column, columns)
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
        for column in vectorize(columns):
            mixed[column] = 0
        for key in range(keys):
            for column in vectorize(columns):
                mixed[column] += weights[key] * v[key, column]
        for column in vectorize(columns):
            out[row, column] = self.normalised(mixed[column], 1 / total if keys else 0)

    def normalised(self, mixed: Any, factor: Any) -> Any:
        factor = exprs.cast(factor, float32)
        return exprs.select(factor != factor, 0.0, mixed * factor) if self.drops_nan else mixed * factor


def recognise_attention(node: Node, graph: Graph, target: Target) -> list[Node] | None:
    """`node` is the second product, or a transpose of it."""
    order = node.op.order if isinstance(node.op, Transpose) else None
    second = graph.source(node.inputs[0]) if order else node
    if not second or second.op != MatMul() or (kind := second.outputs[0].type).dtype is not float32:
        return None
    weights, v = second.inputs
    drops_nan = _without_nan(weights, graph)
    scores = _before_softmax(drops_nan or weights, graph, 2 if drops_nan else 1)
    if not scores or kind.ndim < 3 or graph.is_constant(v) or not (found := _steps(scores, graph, 2, _MOST_STEPS)):
        return None
    first, steps, others = found
    op = Attention(steps, kind.shape, order or tuple(range(kind.ndim)), bool(drops_nan), tile_for(None, 32, target))
    return [Node(op, (*first.inputs, v, *others), node.outputs, origin=second.origin)]


def _without_nan(weights: Value, graph: Graph) -> Value | None:
    match graph.operands(weights, Map("where")):
        case [condition, zero, x] if graph.number(zero) == 0 and graph.operands(condition, Map("is_nan")) == (x,):
            return x if x.type == weights.type else None
    return None


def _before_softmax(weights: Value, graph: Graph, readers: int) -> Value | None:
    last = (weights.type.ndim - 1,)
    powers, inverse = graph.operands(weights, Map("mul"), readers) or (None, None)
    one, total = graph.operands(inverse, Map("div")) or (None, None)
    (shifted,) = graph.operands(powers, Map("exp"), 2) or (None,)
    scores, peak = graph.operands(shifted, Map("sub")) or (None, None)
    sums = graph.operands(total, Reduce("add", last)) == (powers,) and graph.number(one) == 1
    return scores if sums and graph.operands(peak, Reduce("larger", last)) == (scores,) else None


def _steps(scores: Value, graph: Graph, readers: int, most: int) -> Any:
    """The first product, the steps that lead from it to `scores`, and their other operands."""
    node = graph.source(scores, readers)
    if node and node.op == MatMul():
        return node, (), ()
    if node and most and isinstance(node.op, Map):
        for position, value in enumerate(node.inputs):
            if value.type.dtype is float32 and (found := _steps(value, graph, 1, most - 1)):
                first, steps, others = found
                step = node.op.function, position, len(node.inputs)
                return first, (*steps, step), (*others, *node.inputs[:position], *node.inputs[position + 1 :])
    return None
