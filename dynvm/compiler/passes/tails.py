"""Clears the way for tail calls, which must be the last node on their path."""

import attrs

from dynvm.ir import sizes
from dynvm.ir.graph import (
    Block,
    Check,
    Function,
    If,
    MakeClosure,
    Node,
    applies,
    map_sizes,
    rewrite_nodes,
    sizes_given_by,
)


def sink_result_checks(function: Function) -> Function:
    """Move the checks on a routine's results into the branches that give them. After a call, they are known to hold."""

    def rule(node: Node) -> list[Node]:
        return [attrs.evolve(node, blocks=(_sunk(node.blocks[0]),)) if isinstance(node.op, MakeClosure) else node]

    return rewrite_nodes(function, rule)


def _sunk(block: Block) -> Block:
    """`block`, with the checks that end it moved into the `If` before them, if that gives the block's results."""
    end = len(block.nodes)
    while end and isinstance(block.nodes[end - 1].op, Check):
        end -= 1
    last = block.nodes[end - 1] if end else None
    if not applies(last, If) or last.outputs != block.results:
        return block

    def with_checks(side: Block) -> Block:
        given = sizes_given_by(side, last)
        checks = []
        for node in block.nodes[end:]:
            assert isinstance(node.op, Check)
            check = map_sizes(node.op, lambda size: sizes.substitute(size, given))
            if check.condition != 1:
                checks.append(attrs.evolve(node, op=check))
        return _sunk(attrs.evolve(side, nodes=(*side.nodes, *checks)))

    branch = attrs.evolve(last, blocks=tuple(map(with_checks, last.blocks)))
    return attrs.evolve(block, nodes=(*block.nodes[: end - 1], branch))
