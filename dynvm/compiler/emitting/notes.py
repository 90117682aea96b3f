"""What the emitter notes about one entry as it goes, and the `Analysis` that comes of that for `dynvm explain`."""

from typing import NamedTuple

from dynvm.bytecode import analysis
from dynvm.compiler.emitting.input_uses import InputPart, input_elements, input_indices
from dynvm.compiler.emitting.linker import Pending, Word, resolved
from dynvm.ir import graph, sizes
from dynvm.ir.graph import Block, Function, TensorType, all_nodes
from dynvm.ir.messages import Message
from dynvm.ir.names import Names
from dynvm.ir.sizes import Size, Symbol

# The text of a size can be exponentially longer than the graph that computes it. These limit its number of terms.
_LONGEST_KEPT = 800  # where a tool evaluates it
_LONGEST_TEST = 48  # where a person reads it on a line of its own
_LONGEST_SHOWN = 12  # where it stands inside a message
_NO_BOUND = (1 << 31) - 1  # From here on, a limit is only that of a dtype.


class CheckNote(NamedTuple):
    condition: Size
    message: Message
    origin: str
    pc: Pending
    always_runs: bool


class ReadNote(NamedTuple):
    symbol: Symbol
    origin: str
    pc: Pending
    holders: dict[Symbol, Word | None]  # for each symbol in its bound, the register that then holds it, if any


class BranchNote(NamedTuple):
    origin: str
    pc: Pending
    condition: Size


class LoopNote(NamedTuple):
    origin: str
    head: Pending
    end: Pending
    last_counter: Word


class WaitNote(NamedTuple):
    origin: str
    symbols: tuple[Symbol, ...]
    of_input: bool
    pc: Pending
    only_if_large: bool


class Notes:
    """`bytecode.analysis` says what each kind of note means. Their positions and registers are known after linking."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.names = Names(sizes.FUNCTIONS)
        self.routines: list[int] = []  # the entry's own first
        self.axes: dict[Symbol, tuple[str, int]] = {}  # the input and the axis whose size each is
        self.checks: list[CheckNote] = []
        self.reads: list[ReadNote] = []
        self.branches: list[BranchNote] = []
        self.loops: list[LoopNote] = []
        self.waits: list[WaitNote] = []

    def finish(self) -> analysis.Analysis:
        body = self.function.body
        parts = {symbol: InputPart(name, axis=axis) for symbol, (name, axis) in self.axes.items()}
        parts.update(input_elements(body))
        variables = tuple(
            analysis.Variable(
                self._name(symbol), symbol.name, part.input, part.axis, part.element, symbol.lo, symbol.hi
            )
            for symbol, part in parts.items()
        )
        given = frozenset(parts)  # the integers that the caller chooses
        conditions, checks = self._conditions_and_checks(given)
        indices = self._index_ranges(given)

        deciding = [node for node in all_nodes(body) if isinstance(node.op, graph.If | graph.Loop | graph.Call)]
        in_shapes = symbols_in_shapes(body) if self.reads or deciding else frozenset()
        outcomes = tuple(
            analysis.Outcome(self._name(symbol), node.origin, self._bound(symbol))
            for node in deciding
            for symbol in node.defines
            if symbol in in_shapes
        )
        counts = tuple(self._count(read, read.symbol in in_shapes) for read in self.reads if read.symbol not in given)
        waits = tuple(
            analysis.Wait(origin, tuple(map(self._name, symbols)), of_input, pc.number, only_if_large)
            for origin, symbols, of_input, pc, only_if_large in self.waits
        )
        branches = tuple(
            analysis.Branch(origin, pc.number, self._text(condition, _LONGEST_TEST))
            for origin, pc, condition in self.branches
        )
        loops = tuple(
            analysis.LoopNote(origin, head.number, end.number, resolved(last)) for origin, head, end, last in self.loops
        )
        reads = tuple((read.pc.number, self._name(read.symbol)) for read in self.reads if read.symbol in given)
        outputs = tuple(
            tuple(map(self._text, result.shape)) if isinstance(result.type, TensorType) else None
            for result in body.results
        )
        return analysis.Analysis(
            variables,
            conditions,
            checks,
            indices,
            counts,
            outcomes,
            branches,
            loops,
            waits,
            reads,
            outputs,
            tuple(self.routines),
        )

    def _name(self, symbol: Symbol) -> str:
        return self.names(symbol, symbol.name)

    def _text(self, size: Size, longest: int = _LONGEST_KEPT) -> str | None:
        return sizes.format_size(size, self._name) if sizes.weight(size) <= longest else None

    def _conditions_and_checks(
        self, given: frozenset[Symbol]
    ) -> tuple[tuple[analysis.Condition, ...], tuple[analysis.Condition, ...]]:
        """The checks that every run makes on the `given` integers alone, and then the others."""
        conditions, checks = [], []
        for note in self.checks:
            shown = note.message.map(lambda size: self._text(size, _LONGEST_SHOWN) or "?")
            first_line = str(shown).split("\n")[0]
            is_on_inputs = note.always_runs and sizes.symbols_of([note.condition]) <= given
            if is_on_inputs and (text := self._text(note.condition)):
                conditions.append(analysis.Condition(text, first_line, note.origin, note.pc.number))
            else:
                text = self._text(note.condition, _LONGEST_TEST)
                checks.append(analysis.Condition(text, first_line, note.origin, note.pc.number))
        return tuple(conditions), tuple(checks)

    def _index_ranges(self, given: frozenset[Symbol]) -> tuple[analysis.IndexRange, ...]:
        ranges = [
            analysis.IndexRange(use.input, text, use.origin, use.is_whole)
            for use in input_indices(self.function.body)
            if sizes.symbols_of([use.size]) <= given and (text := self._text(use.size))
        ]
        return tuple(dict.fromkeys(ranges))

    def _bound(self, symbol: Symbol, symbolic: bool = True) -> str | None:
        if symbolic and not isinstance(symbol.upper, int) and (text := self._text(symbol.upper)):
            return text
        return str(symbol.hi) if symbol.hi < _NO_BOUND else None

    def _count(self, read: ReadNote, is_size: bool) -> analysis.Count:
        symbol = read.symbol
        bound = self._bound(symbol, symbolic=None not in read.holders.values())
        registers = tuple((self._name(each), resolved(at)) for each, at in read.holders.items() if at is not None)
        return analysis.Count(self._name(symbol), read.origin, read.pc.number, symbol.lo, bound, registers, is_size)


def symbols_in_shapes(body: Block) -> frozenset[Symbol]:
    """The symbols on which the shape of some tensor depends."""
    nodes = list(all_nodes(body))
    tensors = (output for node in nodes for output in node.outputs if isinstance(output.type, TensorType))
    found = set(sizes.symbols_of({size for tensor in tensors for size in tensor.shape}))
    for node in reversed(nodes):
        if isinstance(node.op, graph.Define) and node.defines[0] in found:
            found |= sizes.symbols_of([node.op.size])
    return frozenset(found)
