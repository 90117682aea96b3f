"""Lets attention read a cache as it is stored, where a model scales the keys or repeats them for a group of heads.

Either would copy the whole cache at every step. A factor moves to the queries, which are few. A repetition becomes an
axis of the queries, along which the keys and values are broadcast.
"""

from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir import sizes
from dynvm.ir.graph import Function, Node, Value, applies, evolved, rewrite_nodes
from dynvm.ir.sizes import Shape, product
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.attention import Attention
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.composite import rebuilt
from dynvm.ops.narrow import Decode
from dynvm.ops.sources import Reshape
from dynvm.shape_funcs.common import with_axis


class _Operand(NamedTuple):
    """`source`, after some transposes and widenings, and times each of `factors`."""

    source: Value
    steps: tuple[views.Transpose | Decode, ...]
    factors: tuple[Value, ...]

    @property
    def head_axis(self) -> int:
        """The axis of `source` that ends up as the last of the batch."""
        axis = self.source.ndim - 3
        for step in reversed(self.steps):
            axis = step.order[axis] if isinstance(step, views.Transpose) else axis
        return axis

    def after_steps(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = apply(step, x)
        return x


class _Repetition(NamedTuple):
    """Each head of `original`, when that is broadcast to `extents` and seen in this `shape`, so many `times` in a row.

    An exporter may expand the values to the length of the keys, and only the run can tell that this changes nothing.
    """

    original: Value
    extents: Shape
    shape: Shape
    times: int


def share_heads(function: Function) -> Function:
    graph = DefUse(function)
    return rewrite_nodes(function, lambda node: _shared(node, graph) if applies(node, Attention) else [node])


def _shared(node: Node[Attention], graph: DefUse) -> list[Node]:
    k = _operand(node.inputs[1], graph, may_scale=True)
    v = _operand(node.inputs[2], graph, may_scale=False)
    k_repeats, v_repeats = _repetition(k, graph), _repetition(v, graph)

    def queries() -> Tensor:
        q = Tensor(node.inputs[0])
        for factor in k.factors:
            q = ew.multiply(q, views.with_shape(Tensor(factor), ()))
        return q

    def ungrouped() -> Tensor:
        return apply(node.op, queries(), k.after_steps(Tensor(k.source)), *map(Tensor, node.inputs[2:]))

    if not (k_repeats and v_repeats and k_repeats.times == v_repeats.times):
        return rebuilt(node, ungrouped) if k.factors else [node]
    heads = node.op.extents[-3]
    if any(x.shape[-3] != heads for x in node.inputs[1:3]):
        return [node]

    def by_group(shape: Shape) -> Shape:
        if len(shape) < 3:
            return shape
        is_shared = 0 if shape[-3] == heads else sizes.equal(shape[-3], 1)
        split = sizes.select(is_shared, 1, heads // k_repeats.times), sizes.select(is_shared, 1, k_repeats.times)
        return (*shape[:-3], *split, *shape[-2:])

    def once_for_each_group(operand: _Operand, repeats: _Repetition) -> Tensor:
        x = views.expand(Tensor(repeats.original), repeats.extents)
        if x.shape != repeats.extents:  # They are equal or empty, as the model's own reshape has checked.
            x = views.window(x, {axis: (0, 1, size) for axis, size in enumerate(repeats.extents)})
        return views.unsqueeze(operand.after_steps(views.with_shape(x, repeats.shape)), [-3])

    def grouped() -> Tensor:
        q, *extras = (views.with_shape(x, by_group(x.shape)) for x in (queries(), *map(Tensor, node.inputs[3:])))
        op = evolved(node.op, extents=by_group(node.op.extents))
        y = apply(op, q, once_for_each_group(k, k_repeats), once_for_each_group(v, v_repeats), *extras)
        return views.with_shape(y, node.outputs[0].shape)

    return rebuilt(node, grouped)


def _operand(value: Value, graph: DefUse, may_scale: bool) -> _Operand:
    steps: list[views.Transpose | Decode] = []
    factors: list[Value] = []
    while node := graph.producer(value):
        if isinstance(node.op, views.Transpose | Decode):
            steps.insert(0, node.op)
            value = node.inputs[0]
        elif may_scale and (scaled := _scaled(node, graph)):
            value, factor = scaled
            factors.append(factor)
        else:
            break
    return _Operand(value, tuple(steps), tuple(factors))


def _scaled(node: Node, graph: DefUse) -> tuple[Value, Value] | None:
    """The tensor and the single number that `node` multiplies, if nothing else needs the product."""
    if node.op == ew.Map("mul") and graph.source(node.outputs[0]):
        for x, factor in node.inputs, node.inputs[::-1]:
            if factor.size == 1 and x.type == node.outputs[0].type:
                return x, factor
    return None


def _repetition(operand: _Operand, graph: DefUse) -> _Repetition | None:
    """An `Expand` of one axis, which reshapes then merge into the end of the axis of heads."""
    shape = operand.source.shape
    node = graph.producer(operand.source)
    while applies(node, Reshape):
        node = graph.producer(node.inputs[0])
    if len(shape) < 3 or not applies(node, views.Expand):
        return None
    (original,), expanded = node.inputs, node.outputs[0].shape
    own = (1,) * (len(expanded) - original.ndim) + original.shape
    stretched = [axis for axis, size in enumerate(own) if size == 1 and sizes.bounds(expanded[axis])[0] > 1]
    if len(stretched) != 1:
        return None
    axis, head_axis = stretched[0], operand.head_axis
    times, heads = expanded[axis], shape[head_axis]
    if not isinstance(times, int) or not isinstance(heads, int) or times < 2 or heads % times:
        return None
    wanted = (*shape[:head_axis], heads // times, times, *shape[head_axis + 1 :])
    if axis == head_axis + 1 and _is_broadcast_of(expanded, wanted):
        expanded = wanted
    elif product(expanded[axis + 1 :]) != product(shape[head_axis + 1 :]):
        return None
    return _Repetition(original, with_axis(expanded, axis, 1), with_axis(shape, head_axis, heads // times), times)


def _is_broadcast_of(shape: Shape, other: Shape) -> bool:
    """If so, and the two have the same number of elements, they are equal or empty."""
    return len(shape) == len(other) and all(
        set(sizes.operands("broadcast", part)) <= set(sizes.operands("broadcast", size))
        for size, part in zip(shape, other)
    )
