"""Cuts a function of constants into pieces that can run one at a time, such as the packing of each weight.

A piece takes its constants as inputs. So no weight is copied into a program, the pieces of equal layers share one
entry, and a weight that is mapped from a file needs memory only while its own piece runs.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from dynvm.ir.graph import Block, Constant, Function, Module, Node, Value, applies

# An entry and a run of its own cost about as much as copying this many bytes. Smaller pieces are joined into one.
_FEWEST_BYTES = 1 << 15


class Piece(NamedTuple):
    """The entry that computes `results` from `feed`."""

    entry: str
    feed: dict[str, np.ndarray]
    results: tuple[Value, ...]


def cut_into_pieces(function: Function) -> tuple[Module, list[Piece]]:
    """`function` has no inputs, no inner blocks and no symbols. Each of its results comes from one of the pieces."""
    constants = {node.outputs[0]: node for node in function.body.nodes if applies(node, Constant)}
    wanted = set(function.body.results)
    large: list[list[Node]] = []
    small: list[Node] = []
    for nodes in _connected([node for node in function.body.nodes if not applies(node, Constant)]):
        read = {value for node in nodes for value in node.inputs if value in constants}
        if sum(constants[value].op.array.data.nbytes for value in read) >= _FEWEST_BYTES:
            large.append(nodes)
        else:
            small += nodes

    entries: dict[str, Function] = {}
    names: dict[Hashable, str] = {}
    pieces = []
    for nodes in filter(None, [small, *large]):
        block, feed = _with_inputs(nodes, constants, wanted)
        name = names.setdefault(_structure(block), f"piece{len(names)}")
        entries.setdefault(name, Function(block, output_names=("",) * len(block.results)))
        pieces.append(Piece(name, feed, block.results))
    return Module(entries), pieces


def _connected(nodes: list[Node]) -> list[list[Node]]:
    """The groups of nodes that pass values to each other, each in its order. This is union-find."""
    parents = {node: node for node in nodes}

    def root_of(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    producers = {output: node for node in nodes for output in node.outputs}
    for node in nodes:
        for value in node.inputs:
            if value in producers:
                parents[root_of(node)] = root_of(producers[value])
    groups = defaultdict(list)
    for node in nodes:
        groups[root_of(node)].append(node)
    return list(groups.values())


def _with_inputs(
    nodes: list[Node], constants: dict[Value, Node[Constant]], wanted: set[Value]
) -> tuple[Block, dict[str, np.ndarray]]:
    """The block of `nodes`, and what to feed it. Single numbers stay constants, which kernels hold in their code."""
    params: dict[Value, Value] = {}
    numbers: list[Node] = []
    feed = {}
    for value in dict.fromkeys(value for node in nodes for value in node.inputs if value in constants):
        if value.size == 1:
            numbers.append(constants[value])
        else:
            params[value] = Value(value.type, f"input{len(params)}")
            feed[params[value].name] = constants[value].op.array.data
    rewired = (
        Node(node.op, tuple(params.get(value, value) for value in node.inputs), node.outputs, origin=node.origin)
        for node in nodes
    )
    results = tuple(output for node in nodes for output in node.outputs if output in wanted)
    return Block(tuple(params.values()), (*numbers, *rewired), results), feed


def _structure(block: Block) -> Hashable:
    """Equal for two blocks only if they compute the same from their parameters."""
    values = [*block.params, *(output for node in block.nodes for output in node.outputs)]
    positions = {value: position for position, value in enumerate(values)}
    steps = tuple((node.op, tuple(positions[value] for value in node.inputs)) for node in block.nodes)
    return tuple(value.type for value in values), steps, tuple(positions[value] for value in block.results)
