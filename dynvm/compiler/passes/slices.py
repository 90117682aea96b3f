"""Computes only the rows that are read, as where a model takes the last position of its logits.

A slice or gather of rows moves up through the nodes that treat each row by itself, for as long as nothing else reads
what they give. Those nodes are its *region*. Fusion does the same for elementwise nodes, so a region is narrowed only
if it has a product.
"""

import heapq
from collections import defaultdict
from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir import sizes
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, applies, rewrite_nodes, values_used
from dynvm.ir.sizes import Size
from dynvm.ops.elementwise import Map
from dynvm.ops.gelu import Gelu
from dynvm.ops.indexing import Gather, Take
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Conversion
from dynvm.ops.normalisation import Normalise
from dynvm.ops.primitive import FormulaOp, Primitive
from dynvm.ops.reductions import Reduce
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Remap, Window
from dynvm.shape_funcs.common import with_axis


class _Rows(NamedTuple):
    """The rows that `node`, a `Window` or a `Take`, picks: `length` of them along `axis`, which counts from the end."""

    node: Node
    axis: int
    length: Size

    def type_of(self, value: Value) -> TensorType:
        return TensorType(value.dtype, with_axis(value.shape, value.ndim + self.axis, self.length))

    def picked(self, nodes: Replacement, value: Value) -> Value:
        op, axis, kind = self.node.op, value.ndim + self.axis, self.type_of(value)
        if isinstance(op, Window):
            starts = with_axis((0,) * value.ndim, axis, op.starts[self.axis])
            steps = with_axis((1,) * value.ndim, axis, op.steps[self.axis])
            return nodes.add(Window(starts, steps, kind.shape), value, kind=kind)
        return nodes.add(Take(axis), value, nodes.add(Reshape((self.length,)), self.node.inputs[1]), kind=kind)


def push_slices_up(function: Function) -> Function:
    """The nodes of each region are built again on fewer rows, in place of the slice. The old ones become dead code."""
    graph = _Graph(function)

    def rewrite(node: Node) -> list[Node]:
        rows = _rows_picked_by(node)
        region = graph.region_of(rows) if rows else []
        if not rows or not any(map(_is_product, region)) or graph.skips_a_check(rows, region):
            return [node]
        made = Replacement(node)
        narrowed: dict[Value, Value] = {}
        for old in region:
            inputs = list(old.inputs)
            for position in _inputs_by_row(old, rows.axis) or ():
                value = old.inputs[position]
                narrowed[value] = inputs[position] = narrowed.get(value) or rows.picked(made, value)
            narrowed[old.outputs[0]] = Value(rows.type_of(old.outputs[0]), old.outputs[0].name)
            made.made.append(Node(old.op, tuple(inputs), (narrowed[old.outputs[0]],), origin=old.origin))
        return made.finish(Reshape(node.outputs[0].shape), narrowed[node.inputs[0]])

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


def _is_product(node: Node) -> bool:
    return applies(node, Primitive) and node.op.column_axis is not None


def _is_unchecked(node: Node) -> bool:
    """Whether it is one of the common operators that no data can make fail."""
    if applies(node, Map):
        return not node.op.may_fail(node.inputs[0].dtype)
    return isinstance(node.op, Conversion | Gelu | Normalise | Reduce | Remap | Reshape | Concat)


def _inputs_by_row(node: Node, axis: int) -> list[int] | None:
    """The positions of the inputs of which each row along `axis` gives that row of the output.

    The other inputs are the same for every row. It is None if the node is not of that kind.
    """
    if len(node.outputs) != 1 or axis == -1:
        return None
    shape = node.outputs[0].shape
    if _is_product(node):
        # With no columns or no depth, a gather would check its indices on only one side of the product.
        has_elements = sizes.provably_le(1, node.inputs[0].shape[-1] * shape[-1])
        return [0] if node.inputs[1].ndim == 2 and has_elements else None
    if not _is_unchecked(node):
        return None
    if isinstance(node.op, Normalise | Reduce):
        return None if len(shape) + axis in node.op.axes else [0]
    if not isinstance(node.op, Map | Conversion | Gelu):
        return None
    varying = [position for position, x in enumerate(node.inputs) if x.ndim >= -axis and x.shape[axis] != 1]
    return varying if varying and all(node.inputs[at].shape[axis] == shape[axis] for at in varying) else None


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

    def region_of(self, rows: _Rows) -> list[Node]:
        """In order, the nodes of which only these `rows` are needed."""
        region: list[Node] = []
        needs_rows: defaultdict[Value, set[Node | None]] = defaultdict(set)  # the readers that need no more
        pending: list[int] = []  # The last node comes first, so that all its readers have had their turn.

        def need(value: Value, reader: Node) -> None:
            producer = self.def_use.producer(value)
            if producer and not needs_rows[value] and self.blocks[producer] == self.blocks[rows.node]:
                heapq.heappush(pending, -self.positions[producer])
            needs_rows[value].add(reader)

        need(rows.node.inputs[0], rows.node)
        while pending:
            node = self.nodes[-heapq.heappop(pending)]
            by_row = _inputs_by_row(node, rows.axis) if applies(node, Primitive) else None
            if by_row is None or needs_rows[node.outputs[0]] != self.readers[node.outputs[0]]:
                continue
            region.append(node)
            whole = {value for position, value in enumerate(node.inputs) if position not in by_row}
            for value in set(node.inputs) - whole:
                need(value, node)
        return region[::-1]

    def skips_a_check(self, rows: _Rows, region: list[Node]) -> bool:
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
