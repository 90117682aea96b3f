"""What passes share: rebuilding a function node by node."""

from collections.abc import Callable, Iterable

import attrs

from dynvm.ir.graph import Block, Function, Node


def rewrite_nodes(function: Function, rule: Callable[[Node], Iterable[Node]]) -> Function:
    """Replace each node, in order and at any depth, by nodes that define the same outputs."""

    def rewrite(block: Block) -> Block:
        inside = (attrs.evolve(n, blocks=tuple(map(rewrite, n.blocks))) if n.blocks else n for n in block.nodes)
        return attrs.evolve(block, nodes=tuple(new for node in inside for new in rule(node)))

    return attrs.evolve(function, body=rewrite(function.body))
