"""The passes that only tidy: common subexpressions and dead code."""

import functools
import weakref
from collections.abc import Callable, Hashable

import attrs

from dynvm.ir import sizes
from dynvm.ir.graph import (
    Block,
    Function,
    MakeClosure,
    Node,
    Value,
    sizes_in,
    symbols_used,
    with_blocks,
    with_body,
    with_nodes,
)
from dynvm.ir.sizes import Symbol
from dynvm.ops.sources import Reshape


def _idempotent(rewrite: Callable[[Function], Function]) -> Callable[[Function], Function]:
    """A pass that has nothing to do on its own result. These run after many passes that seldom change anything."""
    results: weakref.WeakSet[Block] = weakref.WeakSet()

    @functools.wraps(rewrite)
    def run(function: Function) -> Function:
        if function.body not in results:
            function = rewrite(function)
            results.add(function.body)
        return function

    return run


@_idempotent
def eliminate_common_subexpressions(function: Function) -> Function:
    """Drop each node that repeats one already computed, or changes nothing."""
    return with_body(function, _without_repeats(function.body, {}, {}))


def _without_repeats(block: Block, seen: dict[Hashable, Node], replacements: dict[Value, Value]) -> Block:
    """`seen` has the nodes that are sure to have run: the earlier ones of this block and of those round it."""
    outer_count = len(seen)
    nodes = []
    for node in block.nodes:
        inputs = tuple([replacements.get(value, value) for value in node.inputs])
        blocks = node.blocks and tuple(_without_repeats(inner, seen, replacements) for inner in node.blocks)
        if isinstance(node.op, Reshape) and inputs[0].type == node.outputs[0].type:
            replacements[node.outputs[0]] = inputs[0]
            continue
        # Symbols and blocks are compared by identity, so a node that has any is equal to no other.
        key = node.op, inputs, tuple([output.type for output in node.outputs]), node.defines, blocks
        count = len(seen)
        first = seen.setdefault(key, node)
        if len(seen) == count:
            replacements.update(zip(node.outputs, first.outputs))
        elif inputs == node.inputs:
            nodes.append(with_blocks(node, blocks))
        else:
            nodes.append(attrs.evolve(node, inputs=inputs, blocks=blocks))
    while len(seen) > outer_count:
        seen.popitem()
    results = tuple(replacements.get(value, value) for value in block.results)
    return with_nodes(block if results == block.results else attrs.evolve(block, results=results), tuple(nodes))


@_idempotent
def remove_dead_code(function: Function) -> Function:
    """Drop nodes that neither reach a result nor have an effect."""
    body, _ = _live_part(function.body, set())
    return with_body(function, body)


def _live_part(block: Block, live: set[Value | Symbol]) -> tuple[Block, bool]:
    """The part of `block` to keep, and whether it has an effect. What that part needs is added to `live`."""
    result_types = tuple(result.type for result in block.results)
    live.update(block.results, sizes.symbols_of(sizes_in(result_types)))
    kept = []
    block_has_effect = False
    for node in reversed(block.nodes):
        # A check has no users, yet dropping it would admit bad input.
        has_effect = node.op.has_effect
        is_used = not live.isdisjoint(node.outputs + node.defines)
        if node.blocks:
            needed_inside: set[Value | Symbol] = set()
            parts = [_live_part(inner, needed_inside) for inner in node.blocks]
            # A closure's checks run only when it is called.
            has_effect |= any(effect for _, effect in parts) and not isinstance(node.op, MakeClosure)
            if has_effect or is_used:
                live.update(needed_inside)
        if has_effect or is_used:
            live.update(node.inputs, symbols_used(node))
            if node.defines:
                live.update(sizes.symbols_of(symbol.upper for symbol in node.defines))
            kept.append(with_blocks(node, tuple(inner for inner, _ in parts)) if node.blocks else node)
            block_has_effect |= has_effect
    return with_nodes(block, tuple(reversed(kept))), block_has_effect
