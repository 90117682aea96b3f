"""What the emitter notes about one entry as it goes, and the `Analysis` that comes of that."""

from typing import Any

from dynvm.bytecode import analysis
from dynvm.compiler.emitting.input_uses import input_elements, input_indices
from dynvm.compiler.emitting.linker import Pending
from dynvm.ir import graph, sizes
from dynvm.ir.graph import Block, Function, TensorType, all_nodes
from dynvm.ir.messages import Message
from dynvm.ir.names import Names
from dynvm.ir.sizes import Size, Symbol

_LONGEST_KEPT, _LONGEST_TEST, _LONGEST_SHOWN = 800, 48, 12  # terms of a size
_NO_BOUND = (1 << 31) - 1  # from here on, a limit is only that of a dtype


class Notes:
    """Positions and registers are `Pending` until the program is linked."""

    def __init__(self, function: Function) -> None:
        self.function, self.names = function, Names(sizes.FUNCTIONS)
        self.routines: list[int] = []
        self.axes: dict[Symbol, tuple[str, int]] = {}
        self.checks: list[tuple[Size, Message, str, Pending, bool]] = []  # the last: whether every run comes there
        self.reads: list[tuple[Symbol, str, Pending, dict[Symbol, Any]]] = []  # with the registers of its bound
        self.branches: list[tuple[str, Pending, Size]] = []
        self.loops: list[tuple[str, Pending, Pending, Any]] = []
        self.waits: list[tuple[str, tuple[Symbol, ...], bool, Pending, bool]] = []  # as in `analysis.Wait`

    def name(self, symbol: Symbol) -> str:
        return self.names(symbol, symbol.name)

    def text(self, size: Size, longest: int = _LONGEST_KEPT) -> Any:
        return sizes.format_size(size, self.name) if sizes.weight(size) <= longest else None

    def finish(self) -> analysis.Analysis:
        body = self.function.body
        places = {symbol: (name, axis, None) for symbol, (name, axis) in self.axes.items()} | dict(input_elements(body))
        variables = [
            analysis.Variable(self.name(symbol), symbol.name, name, axis, element, symbol.lo, symbol.hi)
            for symbol, (name, axis, element) in places.items()
        ]
        given, conditions, checks = frozenset(places), list[analysis.Condition](), list[analysis.Condition]()
        for holds, message, origin, pc, always in self.checks:
            on_inputs = always and sizes.symbols_of([holds]) <= given and sizes.weight(holds) <= _LONGEST_KEPT
            shown = str(message.map(lambda size: self.text(size, _LONGEST_SHOWN) or "?")).split("\n")[0]
            text = self.text(holds) if on_inputs else self.text(holds, _LONGEST_TEST)
            (conditions if on_inputs else checks).append(analysis.Condition(text, shown, origin, pc.number))
        indices = dict.fromkeys(
            analysis.IndexRange(name, self.text(size), origin, whole)
            for name, size, origin, whole in input_indices(body)
            if sizes.symbols_of([size]) <= given and sizes.weight(size) <= _LONGEST_KEPT
        )
        deciding = [node for node in all_nodes(body) if isinstance(node.op, graph.If | graph.Loop | graph.Call)]
        in_shapes = symbols_in_shapes(body) if self.reads or deciding else frozenset()
        outcomes = [
            analysis.Outcome(self.name(symbol), node.origin, self._bound(symbol))
            for node in deciding
            for symbol in filter(in_shapes.__contains__, node.defines)
        ]
        counts = [self._count(*read, read[0] in in_shapes) for read in self.reads if read[0] not in given]
        waits = [
            analysis.Wait(origin, tuple(map(self.name, symbols)), of_input, pc.number, only_if_large)
            for origin, symbols, of_input, pc, only_if_large in self.waits
        ]
        shapes = (result.shape if isinstance(result.type, TensorType) else None for result in body.results)
        return analysis.Analysis(
            tuple(variables),
            tuple(conditions),
            tuple(checks),
            tuple(indices),
            tuple(counts),
            tuple(outcomes),
            tuple(analysis.Branch(at, pc.number, self.text(size, _LONGEST_TEST)) for at, pc, size in self.branches),
            tuple(analysis.LoopNote(origin, *map(_number, numbers)) for origin, *numbers in self.loops),
            tuple(waits),
            tuple((pc.number, self.name(symbol)) for symbol, _, pc, _ in self.reads if symbol in given),
            tuple(None if shape is None else tuple(map(self.text, shape)) for shape in shapes),
            tuple(self.routines),
        )

    def _bound(self, symbol: Symbol, symbolic: bool = True) -> str | None:
        text = self.text(symbol.upper) if symbolic and not isinstance(symbol.upper, int) else None
        return text or (str(symbol.hi) if symbol.hi < _NO_BOUND else None)

    def _count(self, symbol: Symbol, origin: str, pc: Pending, held: Any, is_size: bool) -> analysis.Count:
        bound = self._bound(symbol, symbolic=None not in held.values())
        registers = tuple((self.name(each), _number(at)) for each, at in held.items() if at is not None)
        return analysis.Count(self.name(symbol), origin, pc.number, symbol.lo, bound, registers, is_size)


def _number(item: Any) -> int:
    return item.number if isinstance(item, Pending) else item


def symbols_in_shapes(body: Block) -> frozenset[Symbol]:
    """The symbols on which the shape of some tensor depends."""
    nodes = list(all_nodes(body))
    found = set(sizes.symbols_of({size for n in nodes for x in n.outputs for size in getattr(x.type, "shape", ())}))
    for node in reversed(nodes):
        if isinstance(node.op, graph.Define) and node.defines[0] in found:
            found |= sizes.symbols_of([node.op.size])
    return frozenset(found)
