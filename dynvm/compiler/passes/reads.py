"""Gathers the reads of a device's memory, since each makes the host wait for the device."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from dynvm.compiler.passes.fusion import view_offset
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Check, Function, Node, Read, Value, register, symbols_used
from dynvm.ir.sizes import Symbol


@register
@attrs.frozen
class Reads(Read):
    """Several reads that share one wait. It has the origin of each input."""

    origins: tuple[str, ...]


class Source(NamedTuple):
    """One tensor that is read, with a symbol for each element."""

    tensor: Value
    symbols: tuple[Symbol, ...]
    origin: str


def sources_of(read: Node) -> Iterator[Source]:
    origins = read.op.origins if isinstance(read.op, Reads) else (read.origin,)
    start = 0
    for tensor, origin in zip(read.inputs, origins):
        end = start + operator.index(tensor.size)
        yield Source(tensor, read.defines[start:end], origin)
        start = end


def inputs_and_views(body: Block) -> set[Value]:
    """The host can usually read these without waiting."""
    given = set(body.params)
    for node in body.nodes:
        if view_offset(node) is not None and node.inputs[0] in given:
            given.update(node.outputs)
    return given


def gather_reads(function: Function) -> Function:
    """Put off each read for as long as other work can go on, and make one of all that are then waiting."""
    return attrs.evolve(function, body=_reordered(function.body, inputs_and_views(function.body)))


def _reordered(block: Block, given: set[Value]) -> Block:
    """List scheduling, in rounds. Each runs all that needs no further read, and then the reads that are ready."""
    remaining = [
        attrs.evolve(node, blocks=tuple(_reordered(inner, given) for inner in node.blocks)) for node in block.nodes
    ]
    scheduled: list[Node] = []
    while remaining:
        ready, reads, remaining = _next_round(remaining, given)
        scheduled += ready
        scheduled += [_as_one(reads)] if len(reads) > 1 else reads
    return attrs.evolve(block, nodes=tuple(scheduled))


def _next_round(nodes: list[Node], given: set[Value]) -> tuple[list[Node], list[Node], list[Node]]:
    """The nodes that can run now, the reads that can follow those, and the nodes that must wait for the reads."""
    ready: list[Node] = []
    reads: list[Node] = []
    waiting: list[Node] = []
    pending: set[Value | Symbol] = set()  # what is still to come, and the symbols that a waiting check speaks of
    for position, node in enumerate(nodes):
        # Nothing overtakes control flow or a call, nor do those overtake anything.
        is_barrier = node.blocks or (node.op.has_effect and not isinstance(node.op, Check))
        if is_barrier and pending:
            return ready, reads, waiting + nodes[position:]
        if not pending.isdisjoint((*node.inputs, *symbols_used(node))):
            waiting.append(node)
            pending.update(node.outputs, node.defines)
            if isinstance(node.op, Check):  # Later nodes that use these sizes may rely on it.
                pending.update(sizes.symbols_of([node.op.condition]))
        elif isinstance(node.op, Read) and node.inputs[0] not in given:
            reads.append(node)
            pending.update(node.defines)
        else:
            ready.append(node)
    return ready, reads, waiting


def _as_one(reads: list[Node]) -> Node:
    op = Reads(tuple(read.origin for read in reads))
    tensors = tuple(read.inputs[0] for read in reads)
    symbols = tuple(symbol for read in reads for symbol in read.defines)
    return Node(op, tensors, (), symbols, origin=reads[0].origin)
