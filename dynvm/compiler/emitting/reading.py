"""Emits the reads by which integers in tensors come into registers: at once, or only when the host needs them."""

from collections.abc import Iterable

from dynvm.bytecode import opcodes
from dynvm.compiler.emitting.linker import Pending
from dynvm.compiler.emitting.places import Places
from dynvm.compiler.launch_nodes import Count, DeferredCheck
from dynvm.compiler.passes.reads import Source
from dynvm.ir import sizes
from dynvm.ir.graph import Node


class Reader(Places):
    def read(self, sources: Iterable[Source], only_if_large: bool = False) -> None:
        """Each symbol gets a register, unless it has one. All the copies come first, so that they share one wait."""
        sources = list(sources)
        if self.has_own_memory:
            symbols = tuple(symbol for source in sources for symbol in source.symbols)
            of_input = sources[0].tensor in self.as_given
            self.notes.waits.append((sources[0].origin, symbols, of_input, self.here(), only_if_large))
        given = (self.as_given.get(source.tensor) or self.places[source.tensor] for source in sources)
        places = [self.bring(place, source.tensor, to_device=False) for place, source in zip(given, sources)]
        for place, (tensor, symbols, origin) in zip(places, sources):
            dtype = tensor.dtype
            for position, symbol in enumerate(symbols):
                at = self.register(place.offset + position * dtype.itemsize)
                in_bound = sorted(sizes.symbols_of([symbol.upper]), key=sizes.order)
                bound = {each: self.known.get(self.highs.get(each, each)) for each in in_bound}
                self.notes.reads.append((symbol, origin, self.here(), bound))
                out = self.known[symbol] if symbol in self.known else self.define(symbol)
                self.emit(opcodes.READ, out, place.register, at, dtype.code)

    def estimate(self, node: Node) -> None:
        counts, wait, done = node.op.counts, Pending(), Pending()
        for count in counts:
            self.define(count.low), self.define(count.high)
        waited = self.define(counts[0].waited)
        self.emit(opcodes.JUMP_UNLESS, self.register(node.op.affordable), wait)
        with self.path():
            self.emit(opcodes.MOVE, waited, self.register(0))
            for count, (least, most) in zip(counts, node.op.spans):
                self._narrow(count, least, most)
        self.emit(opcodes.JUMP, done)
        self.place(wait)
        with self.path():
            self.emit(opcodes.MOVE, waited, self.register(1))
            self.read(_sources(node), only_if_large=True)
            self._check(node.op.checks)
            for count in counts:
                self._narrow(count, count.symbol, count.symbol)
        self.place(done)
        self.highs.update((count.symbol, count.high) for count in counts)

    def settle(self, node: Node) -> None:
        counts, wait, done = node.op.counts, Pending(), Pending()
        for count in counts:
            self.define(count.symbol)
        self.emit(opcodes.JUMP_UNLESS, self.register(sizes.minimum(*(count.waited for count in counts))), wait)
        for count in counts:
            self.emit(opcodes.MOVE, self.register(count.symbol), self.register(count.low))
        self.emit(opcodes.JUMP, done)
        self.place(wait)
        with self.path():
            self.read(_sources(node))
            self._check(node.op.checks)
        self.place(done)

    def _narrow(self, count: Count, least: sizes.Size, most: sizes.Size) -> None:
        self.emit(opcodes.MOVE, self.register(count.low), self.register(least))
        self.emit(opcodes.MOVE, self.register(count.high), self.register(most))

    def _check(self, checks: tuple[DeferredCheck, ...]) -> None:
        for check, origin in checks:
            self.origins = (origin,)
            self.check(check.condition, check.message)


def _sources(node: Node) -> list[Source]:
    return [Source(tensor, (count.symbol,), count.origin) for tensor, count in zip(node.inputs, node.op.counts)]
