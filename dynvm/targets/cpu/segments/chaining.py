"""Finds the segment reductions whose results are gathered back by the same index and reduced again, and chains them.

A chain holds only the reductions and the work between them. What comes before, such as the gathering of messages, is
left to fusion. If anything else reads a value of a chain, the reductions stay apart.
"""

from collections import Counter
from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir.dtypes import bool_, float32, float64
from dynvm.ir.graph import Function, Node, Value, all_nodes, applies, rewrite_nodes
from dynvm.ir.sizes import Shape, product
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.indexing import Take, TakeAlong
from dynvm.ops.primitive import FormulaOp
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Expand
from dynvm.targets.cpu.segments.chains import Link, ReduceChain
from dynvm.targets.cpu.segments.choosing import have_same_entries
from dynvm.targets.cpu.segments.reducing import ReduceSegments

_MOST_NODES = 32  # Formulas nest as deeply as the chain is long, and lowering recurs on them.


class _Role(NamedTuple):
    """A value has a row for each of the updates that `order` lists, or else for each of their destinations."""

    order: Value
    per_update: bool


def chain_segments(function: Function) -> Function:
    """Equal groupings must have been merged. The nodes that a chain replaces are left as dead code."""
    if not any(applies(node, ReduceSegments) for node in all_nodes(function.body)):
        return function
    graph = DefUse(function)
    nodes = list(all_nodes(function.body))
    roles: dict[Value, _Role] = {}  # of the values that follow from a segment reduction, row by row
    for node in nodes:
        if role := _role_of(node, roles, graph):
            roles[node.outputs[0]] = role

    chained: dict[Node, Node] = {}
    absorbed: set[Node] = set()
    for node in reversed(nodes):
        if not applies(node, ReduceSegments) or node in absorbed or node.outputs[0] not in roles:
            continue
        _, _, order, updates = node.inputs
        if roles.get(updates) != _Role(order, per_update=True):
            continue
        members = _members(node, roles, graph)
        if len(members) <= _MOST_NODES and graph.is_private(members, node):
            absorbed |= members
            chained[node] = _Chain(roles, graph).replacing(node)
    return rewrite_nodes(function, lambda node: [chained.get(node, node)])


def _role_of(node: Node, roles: dict[Value, _Role], graph: DefUse) -> _Role | None:
    if not isinstance(node.op, ReduceSegments | Take | TakeAlong | Map | Cast | Reshape | Expand):
        return None
    (out,) = node.outputs
    # Work on these dtypes has no checks to lose.
    if out.dtype not in (float32, float64, bool_) or not out.ndim or not _is_fixed(out.shape[1:]):
        return None
    if applies(node, ReduceSegments):
        is_plain = node.op.depth == 1 and node.inputs[-1].shape == (node.inputs[2].size, *out.shape[1:])
        # A chain's vectors run along its rows. Single elements are quicker apart, with vectors across the updates.
        is_wide = product(out.shape[1:]) != 1
        return _Role(node.inputs[2], per_update=False) if is_plain and is_wide else None
    if isinstance(node.op, Take | TakeAlong):
        role = roles.get(node.inputs[0])
        if role and not role.per_update and node.op.axis == 0 and _gathers_back(node, role.order, graph):
            return _Role(role.order, per_update=True)
        return None
    if isinstance(node.op, Reshape):
        return roles.get(node.inputs[0]) if node.inputs[0].shape[:1] == out.shape[:1] else None
    own = [x for x in node.inputs if x.ndim == out.ndim and x.shape[0] == out.shape[0]]
    rows = (x.shape[1:] if x in own else x.shape for x in node.inputs)
    if not all(map(_is_fixed, rows)) or any(x.dtype.is_narrow for x in node.inputs):
        return None
    if any(x.ndim == out.ndim and x.shape[0] != 1 and x not in own for x in node.inputs):
        return None
    return next((roles[x] for x in own if x in roles), None)


def _is_fixed(row: Shape) -> bool:
    return all(isinstance(extent, int) and extent > 0 for extent in row)


def _gathers_back(gather: Node, order: Value, graph: DefUse) -> bool:
    """Whether each update gets the whole row of its own destination. The grouping has then checked the indices."""
    x, indices = gather.inputs
    grouping = graph.producer(order)
    assert grouping
    is_whole = gather.outputs[0].shape == (order.size, *x.shape[1:])
    return is_whole and have_same_entries(indices, grouping.inputs[0], (order.size,), graph)


def _operands(node: Node, role: _Role) -> list[tuple[Value, _Role]]:
    """The inputs whose rows a member of a chain reads, and the role in which it reads each."""
    if applies(node, ReduceSegments):
        return [(node.inputs[0], role), (node.inputs[-1], _Role(role.order, per_update=True))]
    if isinstance(node.op, Take | TakeAlong):
        return [(node.inputs[0], _Role(role.order, per_update=False))]
    return [(value, role) for value in node.inputs]


def _member_giving(value: Value, reader: Node, role: _Role, roles: dict[Value, _Role], graph: DefUse) -> Node | None:
    """The member that gives `value`, or None if `reader` takes it as an operand of the chain."""
    return graph.producer(value) if roles.get(value) == role and _has_rows(value, reader) else None


def _has_rows(value: Value, reader: Node) -> bool:
    """Whether the first axis of `value` lists its rows. If not, `reader` broadcasts all of it to each row."""
    return applies(reader, Reshape) or value.ndim == reader.outputs[0].ndim


def _members(last: Node, roles: dict[Value, _Role], graph: DefUse) -> set[Node]:
    members = {last}
    pending = [last]
    while pending and len(members) <= _MOST_NODES:
        node = pending.pop()
        for value, role in _operands(node, roles[node.outputs[0]]):
            if (member := _member_giving(value, node, role, roles, graph)) and member not in members:
                members.add(member)
                pending.append(member)
    return members


class _Chain:
    """Turns the members of a chain into its links."""

    def __init__(self, roles: dict[Value, _Role], graph: DefUse) -> None:
        self.roles = roles
        self.graph = graph
        self.links: list[Link] = []
        self.operands: list[Value] = []
        self.known: dict[tuple[Value, _Role, bool], int] = {}

    def replacing(self, last: Node) -> Node:
        (out,) = last.outputs
        self.links.append(self.computed(last))
        reads: Counter[int] = Counter()
        for link in self.links:
            for at in link.inputs if link.op else ():
                source = self.links[at]
                is_repeated = product(source.row) != product(link.row) or link.per_update > source.per_update
                reads[at] += 2 if is_repeated else 1
        links = []
        shared = []
        for at, link in enumerate(self.links):
            is_shared = link.op is None and self.is_shared(link)
            is_staged = reads[at] > 1 and not is_shared
            links.append(Link(link.op, link.inputs, link.row, link.dtype, link.per_update, is_staged))
            if link.op is None:
                shared.append(is_shared)
        op = ReduceChain(tuple(links), tuple(shared), out.shape[0])
        return Node(op, (*last.inputs[1:3], *self.operands), last.outputs, origin=last.origin)

    def is_shared(self, link: Link) -> bool:
        """Whether an operand is the same for all rows."""
        shape = self.operands[link.inputs[0]].shape
        return shape == link.row or shape[0] == 1

    def computed(self, node: Node) -> Link:
        (out,) = node.outputs
        role = self.roles[out]
        row = out.shape[1:]
        inputs = tuple(self.position(value, node, own) for value, own in _operands(node, role))
        op = node.op
        if isinstance(op, Take | TakeAlong | Reshape):
            op = Reshape(row)
        elif isinstance(op, Expand):
            op = Expand(row)
        assert isinstance(op, FormulaOp)
        return Link(op, inputs, row, out.dtype, role.per_update)

    def position(self, value: Value, reader: Node, role: _Role) -> int:
        """The link for a value, which is added after those that it reads if it is new."""
        has_rows = _has_rows(value, reader)
        key = value, role, has_rows
        if key not in self.known:
            if member := _member_giving(value, reader, role, self.roles, self.graph):
                link = self.computed(member)
            else:
                row = value.shape[1:] if has_rows else value.shape
                link = Link(None, (len(self.operands),), row, value.dtype, role.per_update)
                self.operands.append(value)
            self.known[key] = len(self.links)
            self.links.append(link)
        return self.known[key]
