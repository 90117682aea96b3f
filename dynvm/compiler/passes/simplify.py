"""The passes that only tidy: common subexpressions and dead code."""

from collections import ChainMap
from collections.abc import Hashable

import attrs

from dynvm.ir import sizes
from dynvm.ir.graph import Block, Function, MakeClosure, Node, Value, sizes_in, symbols_used
from dynvm.ir.sizes import Symbol
from dynvm.ops.sources import Reshape


def eliminate_common_subexpressions(function: Function) -> Function:
    """Drop each node that repeats one already computed, or changes nothing."""
    replacements: dict[Value, Value] = {}

    def replaced(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(replacements.get(value, value) for value in values)

    def rewrite(block: Block, seen: ChainMap[Hashable, Node]) -> Block:
        """`seen` has the nodes that are sure to have run: the earlier ones of this block and of those round it."""
        nodes = []
        for node in block.nodes:
            inputs = replaced(node.inputs)
            blocks = tuple(rewrite(inner, seen.new_child()) for inner in node.blocks)
            # Symbols and blocks are compared by identity, so a node that has any is equal to no other.
            key = node.op, inputs, tuple(output.type for output in node.outputs), node.defines, blocks
            if isinstance(node.op, Reshape) and inputs[0].type == node.outputs[0].type:
                replacements[node.outputs[0]] = inputs[0]
            elif key in seen:
                replacements.update(zip(node.outputs, seen[key].outputs))
            else:
                seen[key] = node
                is_unchanged = inputs == node.inputs and not blocks
                nodes.append(node if is_unchanged else attrs.evolve(node, inputs=inputs, blocks=blocks))
        return attrs.evolve(block, nodes=tuple(nodes), results=replaced(block.results))

    return attrs.evolve(function, body=rewrite(function.body, ChainMap()))


def remove_dead_code(function: Function) -> Function:
    """Drop nodes that neither reach a result nor have an effect."""
    body, _ = _live_part(function.body, set())
    return attrs.evolve(function, body=body)


def _live_part(block: Block, live: set[Value | Symbol]) -> tuple[Block, bool]:
    """The part of `block` to keep, and whether it has an effect. What that part needs is added to `live`."""
    result_types = tuple(result.type for result in block.results)
    live.update(block.results, sizes.symbols_of(sizes_in(result_types)))
    kept = []
    block_has_effect = False
    for node in reversed(block.nodes):
        needed_inside: set[Value | Symbol] = set()
        parts = [_live_part(inner, needed_inside) for inner in node.blocks]
        # A check has no users, yet dropping it would admit bad input. A closure's checks run only when it is called.
        runs_an_effect = any(effect for _, effect in parts) and not isinstance(node.op, MakeClosure)
        has_effect = node.op.has_effect or runs_an_effect
        if has_effect or not live.isdisjoint(node.outputs + node.defines):
            live.update(needed_inside, node.inputs, symbols_used(node))
            if node.defines:
                live.update(sizes.symbols_of(symbol.upper for symbol in node.defines))
            kept.append(attrs.evolve(node, blocks=tuple(inner for inner, _ in parts)) if parts else node)
            block_has_effect |= has_effect
    return attrs.evolve(block, nodes=tuple(reversed(kept))), block_has_effect
