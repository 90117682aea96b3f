"""Emits the reads by which integers in tensors come into registers: at once, or only when the host needs them."""

from collections.abc import Iterable

from dynvm.bytecode import opcodes
from dynvm.compiler.emitting.linker import Pending
from dynvm.compiler.emitting.notes import ReadNote, WaitNote
from dynvm.compiler.emitting.places import Places
from dynvm.compiler.launch_nodes import Count, Estimate, Settle
from dynvm.compiler.passes.reads import Source
from dynvm.ir import sizes
from dynvm.ir.graph import Node
from dynvm.ir.sizes import Size


def emit_reads(out: Places, sources: Iterable[Source], only_if_large: bool = False) -> None:
    """Each symbol gets a register, unless it has one. All the copies come first, so that they share one wait."""
    sources = list(sources)
    if out.has_own_memory:
        symbols = tuple(symbol for source in sources for symbol in source.symbols)
        of_input = sources[0].tensor in out.as_given
        out.notes.waits.append(WaitNote(sources[0].origin, symbols, of_input, out.here(), only_if_large))
    on_host = []
    for source in sources:
        # An input is read where the caller gave it, which may spare a copy back from the device.
        place = out.as_given.get(source.tensor) or out.places[source.tensor]
        on_host.append(out.bring(place, source.tensor, to_device=False))
    for place, source in zip(on_host, sources):
        dtype = source.tensor.dtype
        for position, symbol in enumerate(source.symbols):
            offset = out.register(place.offset + position * dtype.itemsize)
            in_bound = sorted(sizes.symbols_of([symbol.upper]), key=sizes.order)
            holders = {each: out.holder_of(out.highs.get(each, each)) for each in in_bound}
            out.notes.reads.append(ReadNote(symbol, source.origin, out.here(), holders))
            register = out.define(symbol, out.holder_of(symbol))
            out.emit(opcodes.READ, register, place.register, offset, dtype.code)


def emit_estimate(out: Places, node: Node[Estimate]) -> None:
    """Give each count a range: its bounds if those are affordable, or else the one value that a read finds."""
    counts = node.op.counts
    for count in counts:
        out.define(count.low)
        out.define(count.high)
    waited = out.define(counts[0].waited)
    read, done = Pending(), Pending()
    out.emit(opcodes.JUMP_UNLESS, out.register(node.op.affordable), read)
    with out.skippable():
        out.emit(opcodes.MOVE, waited, out.register(0))
        for count, span in zip(counts, node.op.spans):
            _set_range(out, count, *span)
    out.emit(opcodes.JUMP, done)
    out.bind(read)
    with out.skippable():
        out.emit(opcodes.MOVE, waited, out.register(1))
        _read_and_check(out, node, only_if_large=True)
        for count in counts:
            _set_range(out, count, count.symbol, count.symbol)
    out.bind(done)
    out.highs.update((count.symbol, count.high) for count in counts)


def emit_settle(out: Places, node: Node[Settle]) -> None:
    """Give each count its value. If the estimates have read them all, that takes no second wait."""
    counts = node.op.counts
    for count in counts:
        out.define(count.symbol)
    all_read = sizes.minimum(*(count.waited for count in counts))
    read, done = Pending(), Pending()
    out.emit(opcodes.JUMP_UNLESS, out.register(all_read), read)
    for count in counts:
        out.emit(opcodes.MOVE, out.register(count.symbol), out.register(count.low))
    out.emit(opcodes.JUMP, done)
    out.bind(read)
    with out.skippable():
        _read_and_check(out, node)
    out.bind(done)


def _set_range(out: Places, count: Count, least: Size, most: Size) -> None:
    out.emit(opcodes.MOVE, out.register(count.low), out.register(least))
    out.emit(opcodes.MOVE, out.register(count.high), out.register(most))


def _read_and_check(out: Places, node: Node[Estimate | Settle], only_if_large: bool = False) -> None:
    sources = [Source(tensor, (count.symbol,), count.origin) for tensor, count in zip(node.inputs, node.op.counts)]
    emit_reads(out, sources, only_if_large)
    for check, origin in node.op.checks:
        out.origins = (origin,)
        out.check(check.condition, check.message)
