"""What the emitter notes about one entry as it goes, and the `Analysis` that comes of that."""

from collections.abc import Iterator
from typing import Any

from dynvm.bytecode import analysis
from dynvm.compiler.linker import Pending
from dynvm.ir import graph, sizes
from dynvm.ir.graph import Block, Function, Node, TensorType, Value, all_nodes
from dynvm.ir.messages import Message
from dynvm.ir.names import Names
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.elementwise import Cast
from dynvm.ops.indexing import Indexed
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Remap, Window

_LONGEST_KEPT, _LONGEST_TEST, _LONGEST_SHOWN = 800, 48, 12  # terms of a size
_MOST_TRACED = 1024  # elements of an input that are followed one by one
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
        self.waits: list[tuple[Node, bool, Pending]] = []

    def name(self, symbol: Symbol) -> str:
        return self.names(symbol, symbol.name)

    def text(self, size: Size, longest: int = _LONGEST_KEPT) -> Any:
        return sizes.format_size(size, self.name) if sizes.weight(size) <= longest else None

    def finish(self) -> analysis.Analysis:
        body = self.function.body
        places = {symbol: (name, axis, None) for symbol, (name, axis) in self.axes.items()} | dict(_elements(body))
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
            for name, size, origin, whole in _indices(body, {param: (param.name, True) for param in body.params})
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
            analysis.Wait(node.origin, tuple(map(self.name, node.defines)), of_input, pc.number)
            for node, of_input, pc in self.waits
        ]
        shapes = (result.type.shape if isinstance(result.type, TensorType) else None for result in body.results)
        return analysis.Analysis(
            tuple(variables),
            tuple(conditions),
            tuple(checks),
            tuple(indices),
            tuple(counts),
            tuple(outcomes),
            tuple(analysis.Branch(at, pc.number, self.text(size, _LONGEST_TEST)) for at, pc, size in self.branches),
            tuple(analysis.Loop(origin, *map(_number, numbers)) for origin, *numbers in self.loops),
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


def _unfused(block: Block) -> Iterator[tuple[Node, list[Value], tuple[Value, ...]]]:
    """The nodes of `block`, with each kernel's in its place, and the values of `block` that they take and give."""
    for node in block.nodes:
        if isinstance(node.op, graph.Fused):
            (inner,) = node.blocks
            outer = dict(zip(inner.params + inner.results, node.inputs + node.outputs))
            for step in inner.nodes:
                yield step, [outer.get(x, x) for x in step.inputs], tuple(outer.get(x, x) for x in step.outputs)
        else:
            yield node, list(node.inputs), node.outputs


def _is_small(value: Value) -> bool:
    return isinstance(value.type.size, int) and value.type.size <= _MOST_TRACED


def _elements(body: Block) -> Iterator[tuple[Symbol, Any]]:
    """The symbols that are elements or lengths of inputs, each with its input, no axis, and its element."""
    held: dict[Value, Any] = {
        param: [(param.name, None, position) for position in range(param.type.size)]
        for param in body.params
        if isinstance(param.type, TensorType) and not param.type.dtype.is_float and _is_small(param)
    }
    for node, inputs, outputs in _unfused(body):
        if isinstance(node.op, graph.Unwrap | graph.Length) and inputs[0] in body.params:
            yield node.defines[0], (inputs[0].name, None, 0 if isinstance(node.op, graph.Unwrap) else None)
        elif isinstance(node.op, Concat) and outputs[0].type.ndim == 1 and not held.keys().isdisjoint(inputs):
            if _is_small(outputs[0]):
                held[outputs[0]] = [place for x in inputs for place in held.get(x, [None] * x.type.size)]
        elif inputs and inputs[0] in held:
            places, dtype = held[inputs[0]], inputs[0].type.dtype
            match node.op:
                case graph.Read():
                    yield from ((symbol, place) for symbol, place in zip(node.defines, places) if place)
                case Reshape():
                    held[outputs[0]] = places
                case Cast(to) if to.is_integer and to.lowest <= dtype.lowest and dtype.highest <= to.highest:
                    held[outputs[0]] = places
                case Window((int(start),), (1,), (int(count),)):
                    held[outputs[0]] = places[start : start + count]


def _indices(block: Block, sources: dict[Value, Any], always: bool = True) -> Iterator[tuple[str, Size, str, bool]]:
    """`sources` has, for each value that is made of an input's elements, that input and whether it has them all."""
    for node, inputs, outputs in _unfused(block):
        op = node.op
        for inner in node.blocks:
            yield from _indices(inner, sources, always=False)
        if isinstance(op, Indexed) and len(inputs) > 1 and inputs[1] in sources:
            (name, whole), shape, first = sources[inputs[1]], inputs[0].type.shape, getattr(op, "batch", 0)
            axes = shape[first : first + op.depth] if hasattr(op, "depth") else [shape[getattr(op, "axis")]]  # noqa: B009
            yield from ((name, size, node.origin, whole and always and len(axes) == 1) for size in axes)
        elif isinstance(op, Reshape | Remap | Cast) and inputs[0] in sources:
            name, whole = sources[inputs[0]]
            if inputs[0].type.dtype.is_integer and outputs[0].type.dtype.is_integer:
                sources[outputs[0]] = name, whole and not isinstance(op, Window)


def symbols_in_shapes(body: Block) -> frozenset[Symbol]:
    """The symbols on which the shape of some tensor depends."""
    nodes = list(all_nodes(body))
    found = set(sizes.symbols_of({size for n in nodes for x in n.outputs for size in getattr(x.type, "shape", ())}))
    for node in reversed(nodes):
        if isinstance(node.op, graph.Define) and node.defines[0] in found:
            found |= sizes.symbols_of([node.op.size])
    return frozenset(found)
