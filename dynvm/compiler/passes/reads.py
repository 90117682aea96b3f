"""Gathers the reads of a device's memory, since each makes the host wait for the device."""

from collections.abc import Iterator
from typing import Any, NamedTuple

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
    symbols = iter(read.defines)
    for tensor, origin in zip(read.inputs, read.op.origins if isinstance(read.op, Reads) else (read.origin,)):
        yield Source(tensor, tuple(next(symbols) for _ in range(tensor.size)), origin)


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
            elif isinstance(node.op, Read) and node.inputs[0] not in given:
                reads.append(node)
            else:
                ordered.append(node)
                continue
            unready.update(node.outputs + node.defines)
        ordered, rest = ordered + (reads if len(reads) < 2 else [_as_one(reads)]), waiting
    return attrs.evolve(block, nodes=tuple(ordered))


def _as_one(reads: list[Node]) -> Node:
    inputs, symbols = (read.inputs[0] for read in reads), (symbol for read in reads for symbol in read.defines)
    return Node(Reads(tuple(read.origin for read in reads)), tuple(inputs), (), tuple(symbols), origin=reads[0].origin)
