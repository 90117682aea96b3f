"""Passes that only tidy: entry checks, common subexpressions and dead code."""

from collections import ChainMap
from typing import Any

import attrs

from dynvm.ir import sizes
from dynvm.ir.facts import Facts
from dynvm.ir.graph import (
    Block,
    Check,
    Define,
    Function,
    Length,
    MakeClosure,
    Node,
    Read,
    Unwrap,
    Value,
    map_sizes,
    sizes_in,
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
    body, facts = function.body, Facts()
    entry = _on_inputs(body)
    for node in entry:
        if isinstance(node.op, Check):
            facts.assume(node.op.condition)
    if any(isinstance(node.op, Check) and facts.simplify(node.op.condition) == 0 for node in body.nodes):
        return function  # likewise: it fails for every input
    renamed: dict[Value, Value] = {}

    def retyped(value: Value) -> Value:
        if value not in renamed:
            kind = map_sizes(value.type, facts.simplify)
            renamed[value] = value if kind == value.type else Value(kind, value.name)
        return renamed[value]

    def view(source: Value, target: Value) -> list[Node]:
        return [] if source is target else [Node(Reshape(target.shape), (source,), (target,))]

    nodes = [*entry.values(), *(node for param in body.params for node in view(param, retyped(param)))]
    available = {*body.params, *(output for node in entry for output in node.outputs)}  # under their old types
    for node in body.nodes:
        op = map_sizes(node.op, facts.simplify)
        if node in entry or (isinstance(op, Check) and op.condition == 1):
            continue
        for value in values_used(attrs.evolve(node, inputs=())):
            nodes += [] if value in available else view(retyped(value), value)
            available.add(value)
        inputs, outputs = tuple(map(retyped, node.inputs)), tuple(map(retyped, node.outputs))
        nodes.append(attrs.evolve(node, op=op, inputs=inputs, outputs=outputs))
    results = tuple(map(retyped, body.results))
    return attrs.evolve(function, body=attrs.evolve(body, nodes=tuple(nodes), results=results))


def _on_inputs(body: Block) -> dict[Node, Node]:
    """The checks on the inputs, and the nodes that get their integers with no kernel, each in its entry form."""
    known, given, found = set(body.defines), set(body.params), {}
    for node in body.nodes:
        op = node.op
        if isinstance(op, Check) and sizes.symbols_of([op.condition]) <= known:
            message = op.message.map(lambda size: size if size.symbols <= known else "?")
            found[node] = attrs.evolve(node, op=Check(op.condition, message))
        elif (isinstance(op, Define) and symbols_used(node) <= known) or (
            given.issuperset(node.inputs)
            and (isinstance(op, Read | Unwrap | Length | Reshape) or (isinstance(op, Window) and op.steps == (1,)))
            and not symbols_used(node)
        ):
            found[node] = node
            known.update(node.defines)
            given.update(node.outputs)
    return found


def eliminate_common_subexpressions(function: Function) -> Function:
    """Drop each node that repeats one already computed, or changes nothing."""
    same: dict[Value, Value] = {}

    def rewrite(block: Block, seen: ChainMap[Any, Node]) -> Block:
        nodes = []
        for node in block.nodes:
            inputs = tuple(same.get(value, value) for value in node.inputs)
            blocks = tuple(rewrite(inner, seen.new_child()) for inner in node.blocks)
            key = node.op, inputs, tuple(output.type for output in node.outputs), node.defines, blocks
            if isinstance(node.op, Reshape) and inputs[0].type == node.outputs[0].type:
                same[node.outputs[0]] = inputs[0]
            elif key in seen:
                same.update(zip(node.outputs, seen[key].outputs))
            else:
                seen[key] = node
                nodes.append(attrs.evolve(node, inputs=inputs, blocks=blocks))
        return attrs.evolve(block, nodes=tuple(nodes), results=tuple(same.get(value, value) for value in block.results))

    return attrs.evolve(function, body=rewrite(function.body, ChainMap()))


def remove_dead_code(function: Function) -> Function:
    """Drop nodes that neither reach a result nor have an effect."""
    return attrs.evolve(function, body=_live_part(function.body, set())[0])


def _live_part(block: Block, live: set[Any]) -> tuple[Block, bool]:
    """The part of `block` to keep, and whether it has an effect. What it needs is added to `live`."""
    live.update(block.results, sizes.symbols_of(sizes_in(tuple(result.type for result in block.results))))
    kept, has_effect = [], False
    for node in reversed(block.nodes):
        needed: set[Any] = set()
        inner = [_live_part(each, needed) for each in node.blocks]
        # A check has no users, yet dropping it would admit bad input.
        effect = node.op.has_effect or (any(effect for _, effect in inner) and not isinstance(node.op, MakeClosure))
        if effect or not live.isdisjoint(node.outputs + node.defines):
            live.update(needed, node.inputs, symbols_used(node), sizes.symbols_of(s.upper for s in node.defines))
            kept.append(attrs.evolve(node, blocks=tuple(each for each, _ in inner)) if inner else node)
            has_effect |= effect
    return attrs.evolve(block, nodes=tuple(reversed(kept))), has_effect
