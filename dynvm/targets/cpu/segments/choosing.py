"""Finds the scatters that move whole rows, and reduces by segments those that gain from it.

Exporters give `scatter_add` an index for each element, by expanding one for each row. Such a `ScatterAlong` is a
`ScatterND`, which at least works in vectors. Segments also make it parallel, at the price of a sort, which all the
scatters with one index share, and of writing every destination.
"""

from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.positions import position_behind
from dynvm.compiler.rewriting.views import behind_views, view_giving
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, int64, string
from dynvm.ir.graph import Constant, Function, Node, Value, applies, rewrite_nodes
from dynvm.ir.indexing import ravel
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.composite import rebuilt
from dynvm.ops.creation import positions
from dynvm.ops.indexing import Scatter, ScatterAlong, ScatterND
from dynvm.ops.primitive import FormulaOp, Primitive
from dynvm.ops.subscripts import COMBINE
from dynvm.targets.cpu.segments.grouping import GroupByDestination
from dynvm.targets.cpu.segments.reducing import ReduceSegments
from dynvm.te.compute import axis

# Up to this many updates, known when compiling, are applied in less time than another kernel takes to start.
_MOST_UNGROUPED = 16


class _Index(NamedTuple):
    """An index, as the elements of `source` in row-major order, with `conversions` applied to each."""

    source: Value
    conversions: tuple[FormulaOp, ...]

    def converted(self, shape: Shape) -> Tensor:
        index = views.with_shape(Tensor(self.source), shape)
        for conversion in self.conversions:
            index = apply(conversion, index)
        return index


class _Rows(NamedTuple):
    """A scatter of rows. The updates have the leading axes `listed`, and the data those of `extents`.

    `entries` has one for each row, or else for each element. If there is an `axis`, an entry gives the position on
    only that one, as for `ScatterAlong`. Scatters for which all this is equal have the same segments.
    """

    entries: _Index
    listed: Shape
    extents: Shape
    axis: int | None = None
    repeated: Shape = ()  # the axes along which each entry is repeated
    has_elements: Size = 1  # It is 0 if the rows are empty, and then the scatter has no index to check.

    def addresses(self) -> Tensor:
        """The indices of the equivalent `ScatterND`."""
        if self.axis is None:
            return self.entries.converted((*self.listed, len(self.extents)))
        index = self.entries.converted(self.listed + self.repeated)
        for repeated in range(len(self.listed), index.ndim):
            index = views.narrow(index, repeated, 0, 1)
        column = (*self.listed, 1)
        columns = [views.expand(positions(column, other), column) for other in range(len(self.listed))]
        columns[self.axis] = ew.cast(views.with_shape(index, column), int64)
        return views.concat(columns, -1)

    def segments(self) -> tuple[Tensor, ...]:
        checked = views.narrow(self.addresses(), 0, 0, self.listed[0] * self.has_elements)
        return apply(GroupByDestination(self.extents), checked)


def select_segments(function: Function) -> Function:
    """Each scatter gets a `GroupByDestination` of its own. Equal ones are common subexpressions."""
    graph = DefUse(function)
    grouped: set[_Rows] = set()
    reduced: dict[Value, _Rows] = {}
    # An input that is no state belongs to the caller, so a scatter could not update it in place.
    borrowed = set() if function.state else set(function.body.params)

    def is_written_anyway(x: Value, rows: _Rows) -> bool:
        """Whether all of `x` is written for this scatter's sake, so that to write it once more is no great loss."""
        x, _ = behind_views(x, graph)
        producer = graph.producer(x)
        if applies(producer, Scatter):
            return reduced.get(x) == rows
        return x in borrowed or applies(producer, Primitive) or applies(producer, Constant)

    def gains_from_segments(node: Node[Scatter], rows: _Rows) -> bool:
        x, _, updates = node.inputs
        if x.dtype.is_narrow or x.dtype is string or (x.dtype is bool_ and node.op.combine in ("add", "mul")):
            return False
        if node.op.combine == "set" and _only_element(updates, graph) is None:
            return False
        if sizes.provably_le(product(rows.listed), _MOST_UNGROUPED) or not is_written_anyway(x, rows):
            return False
        if rows in grouped:
            return True
        # To sort single elements takes longer than to scatter them, but it keeps a sum of floats from drifting.
        is_wide = product(x.shape[len(rows.extents) :]) != 1
        return is_wide or (node.op.combine == "add" and x.dtype.is_float)

    def select(node: Node) -> list[Node]:
        if not applies(node, Scatter) or (rows := _rows_of(node, graph)) is None:
            return [node]
        x, _, updates = map(Tensor, node.inputs)
        combine = node.op.combine
        if gains_from_segments(node, rows):
            grouped.add(rows)
            reduced[node.outputs[0]] = rows
            number = _only_element(updates.value, graph)
            if number is None or combine == "mul":
                return rebuilt(node, lambda: _reduce_segments(x, rows, updates, combine))
            return rebuilt(node, lambda: _repeat_number(x, rows, Tensor(number), combine))
        if applies(node, ScatterAlong) and len(rows.extents) < x.ndim and rows.has_elements == 1:
            return rebuilt(node, lambda: apply(ScatterND(len(rows.extents), combine), x, rows.addresses(), updates))
        return [node]

    return rewrite_nodes(function, select)


def _reduce_segments(x: Tensor, rows: _Rows, updates: Tensor, combine: str) -> Tensor:
    starts, order = rows.segments()
    return apply(ReduceSegments(len(rows.extents), combine), x, starts, order, updates)


def _repeat_number(x: Tensor, rows: _Rows, number: Tensor, combine: str) -> Tensor:
    """If every update is one `number`, as when a node's edges are counted, only the segments' lengths matter."""
    starts, _ = rows.segments()
    count = product(rows.extents)
    lengths = ew.subtract(views.narrow(starts, 0, 1, count), views.narrow(starts, 0, 0, count))
    lengths = views.with_shape(lengths, rows.extents + (1,) * (x.ndim - len(rows.extents)))
    total = views.with_shape(number, ())
    if combine == "add":
        total = ew.multiply(total, ew.cast(lengths, x.dtype))
    return ew.where(ew.less(0, lengths), COMBINE[combine](x, total), x)


def _only_element(value: Value, graph: DefUse) -> Value | None:
    """The tensor of one element that `value` repeats, if there is one."""
    while value.size != 1 and (view := view_giving(value, graph)):
        value = view.inputs[0]
    return value if value.size == 1 else None


def _rows_of(node: Node[Scatter], graph: DefUse) -> _Rows | None:
    x, indices, updates = node.inputs
    if 0 in x.shape + indices.shape:
        return None
    spellings = _spellings(indices, graph)
    if applies(node, ScatterND):
        depth, listed = node.op.depth, indices.shape[:-1]
        index = next(each.entries for each in spellings if each.is_in_order(indices.shape))
        return _Rows(index, listed, x.shape[:depth], 0 if depth == len(listed) == 1 else None) if depth else None
    assert applies(node, ScatterAlong)
    depth = max(node.op.axis + 1, min(each.varying_axes() for each in spellings))
    listed, row = indices.shape[:depth], x.shape[depth:]
    if row not in (indices.shape[depth:], updates.shape[depth:]):  # It updates only a part of each row.
        return None
    has_elements = sizes.minimum(1, *row)
    for each in spellings:
        if each.is_in_order(listed):
            return _Rows(each.entries, listed, x.shape[:depth], node.op.axis, has_elements=has_elements)
    if has_elements != 1:
        return None
    return _Rows(_Index(indices, ()), listed, x.shape[:depth], node.op.axis, indices.shape[depth:])


class _Spelling(NamedTuple):
    """The indices of a scatter, as views and conversions of `entries.source`: `position` there gives their `at`."""

    entries: _Index
    at: Shape
    position: Size

    def varying_axes(self) -> int:
        """How many axes there are, up to the last along which the indices may differ."""
        used = sizes.symbols_of([self.position])
        return max((count for count, at in enumerate(self.at, start=1) if at in used), default=0)

    def is_in_order(self, leading: Shape) -> bool:
        """Whether the source holds just one entry for each index of the `leading` axes, in order."""
        expected = ravel(self.at[: len(leading)], leading)
        return self.position == expected and self.entries.source.size == product(leading)


def have_same_entries(first: Value, second: Value, listed: Shape, graph: DefUse) -> bool:
    """Whether two indices, both with the leading axes `listed`, repeat the same entry for each row."""

    def entries(indices: Value) -> set[_Index]:
        return {each.entries for each in _spellings(indices, graph) if each.is_in_order(listed)}

    return not entries(first).isdisjoint(entries(second))


def _spellings(indices: Value, graph: DefUse) -> list[_Spelling]:
    """One for each tensor on the way back from `indices`, the earliest first."""
    at = tuple(axis("i", extent) for extent in indices.shape)
    source = indices
    chain: list[Node[FormulaOp]] = []
    conversions: tuple[FormulaOp, ...] = ()
    found = []
    while (position := position_behind(chain, source.shape, at)) is not None:
        found.append(_Spelling(_Index(source, conversions), at, position))
        producer = graph.producer(source)
        if view := view_giving(source, graph):
            chain.insert(0, view)
            source = view.inputs[0]
        elif (applies(producer, ew.Map) or applies(producer, ew.Cast)) and len(producer.inputs) == 1:
            conversions = (producer.op, *conversions)
            source = producer.inputs[0]
        else:
            break
    return found[::-1]
