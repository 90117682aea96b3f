"""Finds a mixture of experts that is spelled out expert by expert, and runs all the experts at once.

    for expert in experts:
        places = argwhere(mask[expert])
        total = scatter_add(total, index(places), network[expert](places))

Each expert is a *branch*: the nodes from its argwhere to its scatter. They must treat each row of `places` alone, and
be the same in all branches but for their weights. One argwhere of all the masks then lists every expert's rows in
turn, and one copy of the branch serves them all, with grouped products. Nothing is assumed of the masks, and the
scatter adds the same terms in the same order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from dynvm.compiler.passes.folding import constant_values
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.rows import is_elementwise
from dynvm.compiler.rewriting.views import behind_views
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.graph import Function, Node, TensorType, Value, all_nodes, applies, map_sizes, rewrite_nodes
from dynvm.ir.sizes import Size, Symbol, product
from dynvm.ops.compaction import ArgWhere
from dynvm.ops.elementwise import Map
from dynvm.ops.grouped_products import GroupedMatMul
from dynvm.ops.indexing import GatherND, Scatter, ScatterAlong, ScatterND, Take
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Primitive
from dynvm.ops.quantisation import Dequantise
from dynvm.ops.reductions import Reduce
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Expand, Transpose, Window


class _Branch(NamedTuple):
    """`steps` are the nodes between the other two, in order. Each has one axis of the size `rows`."""

    search: Node[ArgWhere]
    steps: list[Node]
    scatter: Node

    @property
    def rows(self) -> Symbol:
        return self.search.defines[0]

    @property
    def nodes(self) -> list[Node]:
        return [self.search, *self.steps, self.scatter]


def raise_experts(function: Function) -> Function:
    if sum(applies(node, ArgWhere) for node in all_nodes(function.body)) < 2:
        return function
    function = remove_dead_code(eliminate_common_subexpressions(function))
    graph = DefUse(function)
    constants = constant_values(function)
    chains: dict[Value, list[_Branch]] = {}  # by the total that the last branch gives
    for node in all_nodes(function.body):
        if branch := _branch_into(node, graph, constants):
            chain = chains.get(node.inputs[0], [])
            continues = chain and graph.source(node.inputs[0]) and _are_alike(chain[0], branch, constants)
            chains[node.outputs[0]] = [*chains.pop(node.inputs[0]), branch] if continues else [branch]
    replacements = {chain[-1].scatter: _merged(chain) for chain in chains.values() if len(chain) > 1}
    return remove_dead_code(rewrite_nodes(function, lambda node: replacements.get(node, [node])))


# Finding branches


def _depends_on(value: Value, count: Symbol) -> bool:
    return count in sizes.symbols_of(value.shape)


def _branch_into(scatter: Node, graph: DefUse, constants: set[Value]) -> _Branch | None:
    if not applies(scatter, Scatter) or not isinstance(scatter.op, ScatterND | ScatterAlong):
        return None
    total, indices, updates = scatter.inputs
    count = indices.shape[0] if indices.ndim > 1 else None
    if not isinstance(count, Symbol) or _depends_on(total, count) or updates.shape[0] != count:
        return None
    if isinstance(scatter.op, ScatterAlong) and scatter.op.axis != 0:
        return None

    # A node is listed after all those that it reads, in an order that depends only on how they are connected.
    nodes: dict[Node, None] = {}
    pending = [indices, updates]
    while pending:
        node = graph.producer(pending[-1])
        if node is None or not (applies(node, ArgWhere) or _treats_rows_alone(node, count)):
            return None
        if waiting := [x for x in node.inputs if _depends_on(x, count) and graph.producer(x) not in nodes]:
            pending += waiting
        else:
            nodes[node] = None
            pending.pop()
    searches = [node for node in nodes if applies(node, ArgWhere)]
    steps = [node for node in nodes if node not in searches]
    if len(searches) != 1 or searches[0].defines != (count,) or not graph.is_private(nodes, scatter):
        return None
    matrices = [node.inputs[1] for node in steps if applies(node, MatMul)]
    # Quantised weights are left to the products that keep them narrow.
    is_quantised = any(applies(graph.producer(behind_views(matrix, graph)[0]), Dequantise) for matrix in matrices)
    has_layer = not constants.isdisjoint(matrices)
    return _Branch(searches[0], steps, scatter) if has_layer and not is_quantised else None


def _row_axis(value: Value, count: Symbol) -> int | None:
    """The axis of the size `count`, if no other depends on that."""
    axes = [axis for axis, size in enumerate(value.shape) if count in sizes.symbols_of([size])]
    return axes[0] if len(axes) == 1 and value.shape[axes[0]] == count else None


def _treats_rows_alone(node: Node, count: Symbol) -> bool:
    """Whether each row of the output depends on no other row of an input, nor on its place or the number of rows."""
    if not applies(node, Primitive) or len(node.outputs) != 1 or node.defines or not node.inputs:
        return False
    (out,) = node.outputs
    first = node.inputs[0]
    axis = _row_axis(out, count)
    if axis is None or any(_depends_on(x, count) and _row_axis(x, count) is None for x in node.inputs):
        return False
    first_axis = _row_axis(first, count)
    match node.op:
        case Transpose():
            return True
        case Reshape():
            return first_axis is not None and product(first.shape[:first_axis]) == product(out.shape[:axis])
        case Window(starts, steps):
            is_whole = first_axis == axis and (starts[axis], steps[axis]) == (0, 1)
            return is_whole and count not in sizes.symbols_of(starts + steps)
        case Concat():
            return node.op.axis != axis and first_axis == axis
        case Reduce():
            return first_axis == axis
        case Take():
            return first_axis != node.op.axis and any(_depends_on(x, count) for x in node.inputs)
        case GatherND(_, batch):
            return batch == 0 and first_axis is None
        case MatMul():
            return axis == first_axis == 0 and out.ndim == 2 and not _depends_on(node.inputs[1], count)
    # It is not enough that an operator reads its operands elementwise, since a user's formula may use its index too.
    if not (isinstance(node.op, Map | Expand) or is_elementwise(node)):
        return False
    from_end = axis - out.ndim
    return all(x.ndim < -from_end or x.shape[from_end] in (1, count) for x in node.inputs)


def _are_alike(first: _Branch, other: _Branch, constants: set[Value]) -> bool:
    """Whether they differ only in their masks, their totals and their weights."""
    if len(first.steps) != len(other.steps) or first.search.op != other.search.op:
        return False
    if first.rows is other.rows or first.search.inputs[0].type != other.search.inputs[0].type:
        return False

    def renamed(size: Size) -> Size:
        return sizes.substitute(size, {other.rows: first.rows})

    twins = {other.search.outputs[0]: first.search.outputs[0], other.scatter.inputs[0]: first.scatter.inputs[0]}
    for model, node in zip(first.nodes[1:], other.nodes[1:]):
        if map_sizes(node.op, renamed) != model.op or len(node.inputs) != len(model.inputs):
            return False
        if map_sizes(node.outputs[0].tensor_type, renamed) != model.outputs[0].type:
            return False
        for position, (expected, given) in enumerate(zip(model.inputs, node.inputs)):
            is_total = node is other.scatter and position == 0
            is_same = twins.get(given) is expected if _depends_on(given, other.rows) else given is expected
            are_weights = {expected, given} <= constants and expected.type == given.type
            if not (is_total or is_same or (are_weights and _takes_weights(model, position, first.rows))):
                return False
        twins[node.outputs[0]] = model.outputs[0]
    return True


def _takes_weights(node: Node, position: int, count: Symbol) -> bool:
    """Whether this input may differ by expert: a product's matrix, or an elementwise operand such as a bias."""
    if applies(node, MatMul):
        return position == 1
    return applies(node, Map) and _row_axis(node.outputs[0], count) == 0


# Building the merged branch


def _merged(chain: list[_Branch]) -> list[Node]:
    """The nodes that give the last total."""
    first = chain[0]
    nodes = Replacement(first.search)
    count, experts, places = _search_all(nodes, chain)

    def renamed(size: Size) -> Size:
        return sizes.substitute(size, {first.rows: count})

    copies = {first.search.outputs[0]: places}
    for alike in zip(*(branch.steps for branch in chain)):
        model = alike[0]
        nodes.replaced = model
        kind = map_sizes(model.outputs[0].tensor_type, renamed)
        op = map_sizes(model.op, renamed)
        inputs: list[Value] = []
        for values in zip(*(node.inputs for node in alike)):
            if values[0] in copies or len(set(values)) == 1:
                inputs.append(copies.get(values[0], values[0]))
            elif applies(model, MatMul):
                op = GroupedMatMul()
                inputs += [_stacked(nodes, values), experts]
            else:
                row = ((1,) * len(kind.shape) + values[0].shape)[values[0].ndim + 1 :]
                table = nodes.add(Reshape((len(chain), *row)), _stacked(nodes, values))
                inputs.append(nodes.add(Take(0), table, experts))
        copies[model.outputs[0]] = nodes.add(op, *inputs, kind=kind)
    total, indices, updates = first.scatter.inputs
    scatter = attrs.evolve(chain[-1].scatter, inputs=(total, copies[indices], copies[updates]))
    return [*nodes.made, scatter]


def _search_all(nodes: Replacement, chain: list[_Branch]) -> tuple[Symbol, Value, Value]:
    """How many rows all the branches have, the branch of each, and their places as one branch would have them."""
    search = chain[0].search
    masks = _stacked(nodes, [branch.search.inputs[0] for branch in chain])
    count = Symbol("routed", upper=masks.size)
    rank = masks.ndim - 1
    found = Value(TensorType(int64, (rank + 1, count)), "routes")
    nodes.made.append(Node(ArgWhere(by_axis=True), (masks,), (found,), (count,), origin=search.origin))
    experts = nodes.add(Reshape((count,)), nodes.add(Window((0, 0), (1, 1), (1, count)), found))
    places = nodes.add(Window((1, 0), (1, 1), (rank, count)), found)
    return count, experts, places if search.op.by_axis else nodes.add(Transpose((1, 0)), places)


def _stacked(nodes: Replacement, values: Sequence[Value]) -> Value:
    return nodes.add(Concat(0), *(nodes.add(Reshape((1, *value.shape)), value) for value in values))
