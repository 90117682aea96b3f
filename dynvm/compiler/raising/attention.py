"""What attention looks like in a graph, on every target: a product, elementwise steps, a softmax and a product."""

from typing import Any, NamedTuple

import attrs

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, float32
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops.elementwise import Map, formula
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.primitive import ScriptOp, operator, reordered
from dynvm.ops.reductions import Reduce
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import broadcast_to

Steps = tuple[tuple[str, int, int], ...]  # for each: the function, the score's position, the number of operands
_MOST_STEPS = 6


@operator
class Attending(ScriptOp):
    """`softmax(adjusted(q @ k)) @ v` in the shape `extents`, then transposed by `order`.

    Each of `adjustments` names a `Map`, and which of its operands is the score; its others are the next of the further
    inputs. With `drops_nan`, a row of weights that is NaN counts as zeros.
    """

    adjustments: Steps
    extents: Shape
    order: tuple[int, ...]
    drops_nan: bool

    @script
    def shape(self, *inputs: Operand) -> Shape:
        return reordered(self.extents, self.order)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * product(self.extents[:-1]) * inputs[2].shape[-2] * (inputs[0].shape[-1] + self.extents[-1])

    def read(self, x: KernelTensor, *at: Any) -> Any:
        """An element of an input, as arithmetic takes it."""
        return x[at]

    def adjusted(self, score: Any, others: Any, *at: Any) -> Any:
        given = (self.read(x, *at) for x in others)
        for function, position, count in self.adjustments:
            score = formula(function)(*(score if n == position else next(given) for n in range(count)))
        return score

    def broadcast(
        self, q: KernelTensor, k: KernelTensor, v: KernelTensor, *others: KernelTensor
    ) -> tuple[KernelTensor, ...]:
        """The inputs, stretched to one batch."""
        (*batch, rows, _), depth, keys = self.extents, q.shape[-1], v.shape[-2]
        shapes = [(rows, depth), (depth, keys), v.shape[-2:], *[(rows, keys)] * len(others)]
        return tuple(broadcast_to(x, (*batch, *shape)) for x, shape in zip((q, k, v, *others), shapes))

    def untransposed(self, out: KernelTensor) -> KernelTensor:
        return out.view(self.extents, lambda at: reordered(at, self.order))


class Match(NamedTuple):
    """The inputs and attributes of an `Attending` that means the same as the nodes that were found."""

    q: Value
    k: Value
    v: Value
    others: tuple[Value, ...]
    steps: Steps
    drops_nan: bool


def match_attention(second: Node, graph: DefUse, stored: DType = float32) -> Match | None:
    """The attention whose second product is this node, if there is one.

    If `stored` is narrow, the roundings to it between the two products are left out, and `others` may be of it.
    """
    if second.op != MatMul() or (kind := second.outputs[0].type).dtype is not float32:
        return None
    finder, (weights, v) = _Finder(graph, stored), second.inputs
    weights, _ = finder.unrounded(weights, 1)
    with_nan = finder.before_dropping_nan(weights)
    scores = finder.before_softmax(*(finder.unrounded(with_nan, 2) if with_nan else (weights, 1)))
    if not scores or kind.ndim < 3 or graph.is_constant(v) or not (found := finder.steps(scores, 2, _MOST_STEPS)):
        return None
    first, steps, others = found
    q, k = first.inputs
    return Match(q, k, v, others, steps, with_nan is not None)


@attrs.frozen
class _Finder:
    """Each method looks back from a value that nothing but so many `readers` within the attention may need."""

    graph: DefUse
    stored: DType

    def unrounded(self, value: Value, readers: int) -> tuple[Value, int]:
        while (node := self.graph.source(value, readers)) and node.op in (Encode(self.stored), Decode(self.stored)):
            value, readers = node.inputs[0], 1
        return value, readers

    def before_dropping_nan(self, weights: Value) -> Value | None:
        graph = self.graph
        condition, zero, x = graph.operands(weights, Map("where")) or (None, None, None)
        (tested,) = graph.operands(condition, Map("is_nan")) or (None,)
        if not x or not tested or graph.number(zero) != 0 or x.type != weights.type:
            return None
        return x if tested is x or graph.operands(tested, Decode(self.stored)) == (x,) else None

    def before_softmax(self, weights: Value, readers: int) -> Value | None:
        graph, last = self.graph, (weights.ndim - 1,)
        powers, inverse = graph.operands(weights, Map("mul"), readers) or (None, None)
        one, total = graph.operands(inverse, Map("div")) or (None, None)
        (shifted,) = graph.operands(powers, Map("exp"), 2) or (None,)
        scores, peak = graph.operands(shifted, Map("sub")) or (None, None)
        sums = graph.operands(total, Reduce("add", last)) == (powers,) and graph.number(one) == 1
        return scores if sums and graph.operands(peak, Reduce("larger", last)) == (scores,) else None

    def steps(self, scores: Value, readers: int, most: int) -> tuple[Node, Steps, tuple[Value, ...]] | None:
        """The first product, the steps that lead from it to `scores`, and their other operands."""
        node = self.graph.source(*self.unrounded(scores, readers))
        if not node or node.outputs[0].dtype not in (float32, self.stored):
            return None
        if node.op == MatMul():
            return node, (), ()
        if most and isinstance(node.op, Map):
            for position, value in enumerate(node.inputs):
                if found := self.steps(value, 1, most - 1):
                    first, steps, others = found
                    step = node.op.function, position, len(node.inputs)
                    return first, (*steps, step), (*others, *node.inputs[:position], *node.inputs[position + 1 :])
        return None
