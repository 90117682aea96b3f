"""Moves work out of loops: what no iteration changes, and products whose rows the iterations take one by one.

A loop may not run at all, and a node in it may make sense only after a check that comes before it. Whatever moves must
therefore be harmless where it would not have run.
"""

from typing import NamedTuple

import attrs

from dynvm.compiler.passes.failing import can_fail
from dynvm.compiler.passes.induction import Induction, Linear
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir import sizes
from dynvm.ir.facts import Facts
from dynvm.ir.graph import (
    Check,
    Constant,
    Function,
    Loop,
    Node,
    TensorType,
    Value,
    applies,
    rewrite_nodes,
    symbols_used,
)
from dynvm.ir.sizes import Size
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Primitive
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose, Window
from dynvm.shape_funcs.common import with_axis


def hoist_from_loops(function: Function) -> Function:
    """Inner loops come first, so what leaves one can go on to leave the next."""
    return rewrite_nodes(function, lambda node: _Hoisting(node).run() if applies(node, Loop) else [node])


class _Slices(NamedTuple):
    """Each iteration takes the slice `window` of `source`, which has one position on `axis`: that of `position`."""

    source: Value
    window: Window
    axis: int
    position: Linear


class _Hoisting:
    """Sorts the nodes of one loop's body, in order, into those that go before the loop and those that stay."""

    def __init__(self, loop: Node[Loop]) -> None:
        self.loop = loop
        self.induction = Induction(loop)
        self.before: list[Node] = []
        self.inside: list[Node] = []
        self.producers: dict[Value, Node] = {}  # of the values that stay inside
        self.past_a_check = False
        # The checks that stay inside although no iteration changes them, and what they prove.
        self.invariant_checks: list[Node[Check]] = []
        self.facts = Facts()

    def run(self) -> list[Node]:
        (body,) = self.loop.blocks
        for node in body.nodes:
            if self._may_move(node):
                self.before.append(node)
            elif not self._try_to_batch(node):
                self._keep(node)
        return [*self.before, attrs.evolve(self.loop, blocks=(attrs.evolve(body, nodes=tuple(self.inside)),))]

    def _is_invariant(self, value: Value) -> bool:
        return value not in self.producers and value not in self.loop.blocks[0].params

    def _keep(self, node: Node) -> None:
        self.inside.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))
        self.past_a_check |= node.op.has_effect or bool(node.blocks)
        if applies(node, Check) and self.induction.is_invariant(*symbols_used(node)):
            self.invariant_checks.append(node)
            self.facts.assume(node.op.condition)

    def _may_move(self, node: Node) -> bool:
        if applies(node, Constant):
            return True
        if not applies(node, Primitive) or node.defines or not all(map(self._is_invariant, node.inputs)):
            return False
        symbols = symbols_used(node)
        if self.past_a_check and symbols:  # Checks speak of symbols, so a node that has none cannot rest on one.
            return False
        return self.induction.is_invariant(*symbols) and not can_fail(node)

    # Batching products

    def _try_to_batch(self, node: Node) -> bool:
        """Turn `x[t] @ w` into one product for every `t` before the loop, and a view of that inside it."""
        if node.op != MatMul():
            return False
        row, weights = node.inputs
        (output,) = node.outputs
        trips = self.induction.most_trips()
        if trips is None or weights.ndim != 2 or not self._is_invariant(weights):
            return False
        slices = self._slices_in(row)
        if slices is None or not self.induction.is_invariant(*row.shape, *output.shape):
            return False
        if not self._proves_equal(row.shape[-1], weights.shape[0]):
            return False

        self._repeat_checks_before_the_loop()
        outside = Replacement(node)
        stacked = _stack(outside, slices, trips)
        count = stacked.shape[0]
        rows = outside.add(Reshape((count, *row.shape)), stacked)
        product = outside.add(MatMul(), rows, weights, kind=TensorType(output.dtype, (count, *output.shape)))
        self.before += outside.made

        inside = Replacement(node)
        own = Window((self.induction.counter,) + (0,) * output.ndim, (1,) * product.ndim, (1, *output.shape))
        for made in inside.finish(Reshape(output.shape), inside.add(own, product)):
            self._keep(made)
        return True

    def _slices_in(self, row: Value) -> _Slices | None:
        """What `row` is, if it is only a reshaped slice of an invariant tensor, and each iteration takes a new one."""
        producer = self.producers.get(row)
        while applies(producer, Reshape):
            producer = self.producers.get(producer.inputs[0])
        if not applies(producer, Window) or not self._is_invariant(producer.inputs[0]):
            return None
        window, (source,) = producer.op, producer.inputs
        if not self.induction.is_invariant(*window.steps, *window.extents):
            return None
        moving = [axis for axis, start in enumerate(window.starts) if not self.induction.is_invariant(start)]
        if len(moving) != 1 or window.extents[moving[0]] != 1:
            return None
        (axis,) = moving
        position = self.induction.linear(window.starts[axis])
        if position is None or position.step == 0:
            return None
        others_fit = all(self._fits(window, source, other) for other in range(source.ndim) if other != axis)
        if not others_fit or not self._proves_equal(row.size, sizes.product(window.extents)):
            return None
        return _Slices(source, window, axis, position)

    def _fits(self, window: Window, source: Value, axis: int) -> bool:
        """Whether the window is in range on this axis, without the help of a check that varies."""
        start, room = self.facts.simplify(window.starts[axis]), self.facts.simplify(source.shape[axis])
        end = start + self.facts.simplify(window.extents[axis])
        return window.steps[axis] == 1 and sizes.provably_le(0, start) and sizes.provably_le(end, room)

    def _proves_equal(self, a: Size, b: Size) -> bool:
        return self.facts.simplify(a) == self.facts.simplify(b)

    def _repeat_checks_before_the_loop(self) -> None:
        """The first iteration would make them. If there is none they pass, and the batch has no rows."""
        never_runs = sizes.less_equal(self.loop.op.limit, 0)
        for node in self.invariant_checks:
            check = Check(sizes.maximum(never_runs, node.op.condition), node.op.message)
            self.before.append(attrs.evolve(node, op=check))
        self.invariant_checks.clear()


def _stack(nodes: Replacement, slices: _Slices, trips: Size) -> Value:
    """The slices of up to `trips` iterations, along the first axis.

    It ends where an iteration's slice would be out of range, since a check inside the loop then stops the run.
    """
    source, window, axis, (first, step) = slices
    length = source.shape[axis]
    if step > 0:
        starts_in_range = sizes.less_equal(0, first)
        available = sizes.ceildiv(length - first, step)
    else:
        starts_in_range = sizes.less(first, length)
        available = first // -step + 1
    count = sizes.select(starts_in_range, sizes.maximum(sizes.minimum(trips, available), 0), 0)
    if step == 1:
        first = sizes.maximum(sizes.minimum(first, length), 0)  # Even an empty view must start inside its storage.
    spans = (with_axis(window.starts, axis, first), with_axis(window.steps, axis, step))
    stacked = nodes.add(Window(*spans, with_axis(window.extents, axis, count)), source)
    if axis == 0:
        return stacked
    others = [other for other in range(source.ndim) if other != axis]
    return nodes.add(Transpose((axis, *others)), stacked)
