"""Moves the checks on the inputs to the entry, where they fail before any work and settle the types that follow."""

import attrs

from dynvm.ir import sizes
from dynvm.ir.facts import Facts
from dynvm.ir.graph import (
    Block,
    Check,
    Define,
    Function,
    Length,
    Node,
    Read,
    Unwrap,
    Value,
    map_sizes,
    symbols_used,
    values_used,
)
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Window


def hoist_checks(function: Function) -> Function:
    """Move checks that always run and depend only on the inputs' sizes and integers to the entry, and use them.

    Branches and loops keep their types. What is proved may be that one never runs, and its sizes would then make no
    sense: they could be negative, or lead constant folding out of bounds.
    """
    body = function.body
    entry = _entry_nodes(body)
    facts = Facts()
    for node in entry.values():
        if isinstance(node.op, Check):
            facts.assume(node.op.condition)
    if any(isinstance(node.op, Check) and facts.simplify(node.op.condition) == 0 for node in body.nodes):
        return function  # It fails for every input, so its sizes could make no sense either.

    retyped: dict[Value, Value] = {}

    def with_new_type(value: Value) -> Value:
        if value not in retyped:
            kind = map_sizes(value.type, facts.simplify)
            retyped[value] = value if kind == value.type else Value(kind, value.name)
        return retyped[value]

    nodes = list(entry.values())
    for param in body.params:
        nodes += _view(param, with_new_type(param))
    has_old_type = {*body.params, *(output for node in entry for output in node.outputs)}
    for node in body.nodes:
        op = map_sizes(node.op, facts.simplify)
        if node in entry or (isinstance(op, Check) and op.condition == 1):
            continue
        for captured in values_used(attrs.evolve(node, inputs=())):
            if captured not in has_old_type:
                nodes += _view(with_new_type(captured), captured)
                has_old_type.add(captured)
        inputs = tuple(map(with_new_type, node.inputs))
        outputs = tuple(map(with_new_type, node.outputs))
        nodes.append(attrs.evolve(node, op=op, inputs=inputs, outputs=outputs))
    results = tuple(map(with_new_type, body.results))
    return attrs.evolve(function, body=attrs.evolve(body, nodes=tuple(nodes), results=results))


def _view(source: Value, target: Value) -> list[Node]:
    """What defines `target` as `source` under another type, if the two differ."""
    return [] if source is target else [Node(Reshape(target.shape), (source,), (target,))]


def _entry_nodes(body: Block) -> dict[Node, Node]:
    """The checks on the inputs, and the nodes that get their integers with no kernel, each with its entry form."""
    known = set(body.defines)
    at_hand = set(body.params)
    found: dict[Node, Node] = {}
    for node in body.nodes:
        if isinstance(node.op, Check):
            if sizes.symbols_of([node.op.condition]) <= known:
                # The message may show sizes that are not known yet.
                message = node.op.message.map(lambda size: size if size.symbols <= known else "?")
                found[node] = attrs.evolve(node, op=Check(node.op.condition, message))
            continue
        if isinstance(node.op, Define):
            moves = symbols_used(node) <= known
        else:
            moves = _needs_no_kernel(node) and at_hand.issuperset(node.inputs) and not symbols_used(node)
        if moves:
            found[node] = node
            known.update(node.defines)
            at_hand.update(node.outputs)
    return found


def _needs_no_kernel(node: Node) -> bool:
    """Whether it reads an integer, or views a list of them."""
    if isinstance(node.op, Window):
        return node.op.steps == (1,)
    return isinstance(node.op, Read | Unwrap | Length | Reshape)
