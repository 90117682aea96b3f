"""Gathers the reads of a device's memory, since each makes the host wait for the device."""

from typing import Any

import attrs

from dynvm.compiler.fusion import view_offset
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64, uint64
from dynvm.ir.graph import Block, Check, Function, Node, Read, Value, register, symbols_used
from dynvm.ops.elementwise import Cast
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat
from dynvm.tuning.nodes import Nodes


@register
@attrs.frozen
class Reads(Read):
    """Several reads as one. It has the origin of each symbol."""

    origins: tuple[str, ...]


def gather_reads(function: Function) -> Function:
    """Put off each read for as long as other work can go on, and make one of all that are then waiting."""
    given = set(function.body.params)
    for node in function.body.nodes:
        if view_offset(node) is not None and node.inputs[0] in given:
            given.update(node.outputs)
    return attrs.evolve(function, body=_reordered(function.body, given))


def _reordered(block: Block, given: set[Value]) -> Block:
    """`given` are the inputs, which the host can usually read without waiting."""
    ordered: list[Node] = []
    rest = [
        attrs.evolve(n, blocks=tuple(_reordered(b, given) for b in n.blocks)) if n.blocks else n for n in block.nodes
    ]
    while rest:
        reads, waiting = [], []
        unready: set[Any] = set()  # values and symbols that are still to come, or that a waiting check speaks of
        for position, node in enumerate(rest):
            in_order = node.blocks or (node.op.has_effect and not isinstance(node.op, Check))
            if in_order and unready:
                waiting += rest[position:]
                break
            if not unready.isdisjoint((*node.inputs, *symbols_used(node))):
                waiting.append(node)
                unready.update(sizes.symbols_of([node.op.condition]) if isinstance(node.op, Check) else ())
            elif isinstance(node.op, Read) and node.inputs[0] not in given and node.inputs[0].type.dtype is not uint64:
                reads.append(node)
            else:
                ordered.append(node)
                continue
            unready.update(node.outputs + node.defines)
        ordered, rest = ordered + (reads if len(reads) < 2 else _as_one(reads)), waiting
    return attrs.evolve(block, nodes=tuple(ordered))


def _as_one(reads: list[Node]) -> list[Node]:
    nodes = Nodes(reads[0])
    parts = [nodes.add(Cast(int64), nodes.add(Reshape((len(read.defines),)), *read.inputs)) for read in reads]
    together, symbols = nodes.add(Concat(0), *parts), tuple(symbol for read in reads for symbol in read.defines)
    op = Reads(tuple(read.origin for read in reads for _ in read.defines))
    return [*nodes.made, Node(op, (together,), (), symbols, origin=reads[0].origin)]
