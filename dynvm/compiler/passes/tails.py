"""Clears the way for tail calls, which must be the last node on their path."""

import attrs

from dynvm.ir import sizes
from dynvm.ir.graph import Block, Check, Function, If, MakeClosure, Node, map_sizes, rewrite_nodes


def sink_result_checks(function: Function) -> Function:
    """Move the checks on a routine's results into the branches that give them. After a call, they are known to hold."""

    def rule(node: Node) -> list[Node]:
        return [attrs.evolve(node, blocks=(_sunk(node.blocks[0]),)) if isinstance(node.op, MakeClosure) else node]

    return rewrite_nodes(function, rule)


def _sunk(block: Block) -> Block:
    end = len(block.nodes)
    while end and isinstance(block.nodes[end - 1].op, Check):
        end -= 1
    if not end or not isinstance((last := block.nodes[end - 1]).op, If) or last.outputs != block.results:
        return block

    def checked(branch: Block) -> Block:
        shapes = (zip(*(getattr(x.type, "shape", ()) for x in pair)) for pair in zip(last.outputs, branch.results))
        known = {size: given for shape in shapes for size, given in shape if size in last.defines}
        checks = [
            attrs.evolve(node, op=map_sizes(node.op, lambda size: sizes.substitute(size, known)))
            for node in block.nodes[end:]
        ]
        return _sunk(attrs.evolve(branch, nodes=(*branch.nodes, *(each for each in checks if each.op.condition != 1))))

    sunk = attrs.evolve(last, blocks=tuple(map(checked, last.blocks)))
    return attrs.evolve(block, nodes=(*block.nodes[: end - 1], sunk))
