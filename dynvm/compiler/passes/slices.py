"""Computes only the rows that are read, as where a model takes its first token, or the last position of its logits.

A slice or gather of rows moves up through the nodes that treat each row by itself, for as long as nothing else reads
what they give. Those nodes are its *region*. Attention is one of them for its queries, so of a last layer only the keys
and values are computed in full. Fusion does the same for elementwise nodes, so a region is narrowed only if it has a
product.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.rows import input_axes, is_elementwise, is_product, with_output_shape
from dynvm.ir import sizes
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, applies, rewrite_nodes, values_used
from dynvm.ir.sizes import Size
from dynvm.ops.attention import Attention
from dynvm.ops.indexing import Gather, Take
from dynvm.ops.matmul import MatMul
from dynvm.ops.normalisation import Normalise
from dynvm.ops.primitive import FormulaOp, Primitive
from dynvm.ops.reductions import Reduce
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Expand, Remap, Window
from dynvm.shape_funcs.common import with_axis


class _Rows(NamedTuple):
    """The rows that `node`, a `Window` or a `Take`, picks: `length` of them along `axis`, which counts from the end."""

    node: Node
    axis: int
    length: Size

    def type_of(self, value: Value, axis: int) -> TensorType:
        """Views may have moved the rows, so that `value` has them along another `axis`."""
        return TensorType(value.dtype, with_axis(value.shape, value.ndim + axis, self.length))

    def picked(self, nodes: Replacement, value: Value, axis: int) -> Value:
        op, own, kind = self.node.op, value.ndim + axis, self.type_of(value, axis)
        if isinstance(op, Window):
            starts = with_axis((0,) * value.ndim, own, op.starts[self.axis])
            steps = with_axis((1,) * value.ndim, own, op.steps[self.axis])
            return nodes.add(Window(starts, steps, kind.shape), value, kind=kind)
        return nodes.add(Take(own), value, nodes.add(Reshape((self.length,)), self.node.inputs[1]), kind=kind)


def push_slices_up(function: Function) -> Function:
    """The nodes of each region are built again on fewer rows, in place of the slice. The old ones become dead code."""
    graph = _Graph(function)

    def rewrite(node: Node) -> list[Node]:
        rows = _rows_picked_by(node)
        region = graph.region_of(rows) if rows else {}
        if not rows or not any(map(_is_layer, region)) or graph.skips_a_check(rows, region):
            return [node]
        made = Replacement(node)
        narrowed: dict[tuple[Value, int], Value] = {}
        for old, axis in region.items():
            inputs = list(old.inputs)
            for position, own in (_inputs_by_row(old, axis) or {}).items():
                key = old.inputs[position], own
                narrowed[key] = inputs[position] = narrowed.get(key) or rows.picked(made, *key)
            (output,) = old.outputs
            fewer = narrowed[output, axis] = Value(rows.type_of(output, axis), output.name)
            made.made.append(Node(with_output_shape(old.op, fewer.shape), tuple(inputs), (fewer,), origin=old.origin))
        return made.finish(Reshape(node.outputs[0].shape), narrowed[node.inputs[0], rows.axis])

    return rewrite_nodes(function, rewrite)


def _rows_picked_by(node: Node) -> _Rows | None:
    if applies(node, Window):
        whole = node.inputs[0].shape
        spans = zip(node.op.starts, node.op.steps, node.op.extents, whole)
        cut = [axis for axis, (start, step, extent, size) in enumerate(spans) if (start, step, extent) != (0, 1, size)]
        return _Rows(node, cut[0] - len(whole), node.op.extents[cut[0]]) if len(cut) == 1 else None
    if applies(node, Take):
        x, indices = node.inputs
        picks_fewer = indices.size == 1 or sizes.provably_le(indices.size, x.shape[node.op.axis])
        return _Rows(node, node.op.axis - x.ndim, indices.size) if picks_fewer else None
    return None


def _is_layer(node: Node) -> bool:
    return applies(node, Primitive) and node.op.column_axis is not None


def _is_unchecked(node: Node) -> bool:
    """Whether it is one of the common operators that no data can make fail."""
    return is_elementwise(node) or isinstance(node.op, Normalise | Reduce | Remap | Reshape | Concat)


def _inputs_by_row(node: Node, axis: int) -> dict[int, int] | None:
    """What `input_axes` gives, if each of those inputs is sure to have all the rows."""
    axes = input_axes(node, axis) if axis != -1 else None
    if not axes:
        return None
    shape = node.outputs[0].shape
    if any(node.inputs[position].shape[own] != shape[axis] for position, own in axes.items()):
        return None
    if is_product(node) or isinstance(node.op, Attention | Window | Concat | Expand):
        # If only one side of the node were empty, a gather would check its indices on only that side.
        changed = set(shape) ^ set(node.inputs[min(axes)].shape)
        return axes if sizes.provably_le(1, sizes.product(changed)) else None
    return axes


class _Graph:
    def __init__(self, function: Function) -> None:
        self.def_use = DefUse(function)
        self.nodes = list(all_nodes(function.body))
        self.positions = {node: position for position, node in enumerate(self.nodes)}
        self.blocks: dict[Node, int] = {}
        self.readers: defaultdict[Value, set[Node | None]] = defaultdict(set)  # None stands for a block's result.
        for number, block in enumerate((function.body, *(inner for node in self.nodes for inner in node.blocks))):
            for node in block.nodes:
                self.blocks[node] = number
                for value in values_used(node):
                    self.readers[value].add(node)
            for value in block.results:
                self.readers[value].add(None)

    def region_of(self, rows: _Rows) -> dict[Node, int]:
        """In order, the nodes of which only these `rows` are needed, each with the axis on which it has them."""
        region: dict[Node, int] = {}
        needs_rows: defaultdict[Value, set[Node | None]] = defaultdict(set)  # the readers that need no more
        axes: defaultdict[Value, set[int]] = defaultdict(set)
        pending: list[int] = []  # The last node comes first, so that all its readers have had their turn.

        def need(value: Value, axis: int, reader: Node) -> None:
            producer = self.def_use.producer(value)
            if producer and not needs_rows[value] and self.blocks[producer] == self.blocks[rows.node]:
                heapq.heappush(pending, -self.positions[producer])
            needs_rows[value].add(reader)
            axes[value].add(axis)

        need(rows.node.inputs[0], rows.axis, rows.node)
        while pending:
            node = self.nodes[-heapq.heappop(pending)]
            output = node.outputs[0]
            if len(axes[output]) != 1 or needs_rows[output] != self.readers[output]:
                continue
            (axis,) = axes[output]
            by_row = _inputs_by_row(node, axis)
            if by_row is None:
                continue
            region[node] = axis
            whole = {value for position, value in enumerate(node.inputs) if position not in by_row}
            for position, own in by_row.items():
                if node.inputs[position] not in whole:
                    need(node.inputs[position], own, node)
        return dict(reversed(region.items()))

    def skips_a_check(self, rows: _Rows, region: Collection[Node]) -> bool:
        """Whether fusion could carry the slice on, into a formula that checks its data as a gather does."""
        partly_computed = {rows.node, *region}
        pending = [value for node in region for value in node.inputs]
        while pending:
            value = pending.pop()
            node = self.def_use.producer(value)
            if node is None or node in partly_computed or not node.inputs or isinstance(node.op, MatMul):
                continue
            others = self.readers[value] - partly_computed
            is_read_whole = any(reader is None or not isinstance(reader.op, Remap | Gather) for reader in others)
            if is_read_whole or not (isinstance(node.op, FormulaOp) or _is_unchecked(node)):
                continue
            if not _is_unchecked(node):
                return True
            partly_computed.add(node)
            pending += node.inputs
        return False
