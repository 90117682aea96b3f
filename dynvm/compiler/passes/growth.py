"""Lets state grow in place, and finds the state that a step may leave as it is.

The *past* of a state is its input, and the *present* is its output. Where the present is the past with more rows,

    present = Concat(past, new)

becomes

    buffer = Overwrite(GrowBuffer(), new)
    present = Window(buffer)

and the function gives `CloseBuffer(buffer)`. The window fuses into the kernels that read it, so nothing copies the
past. If the present comes out of an `If`, each branch is treated by itself. One that gives anything else replaces the
state, buffer and all.
"""

import functools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import attrs

from dynvm.compiler.passes.narrow_state import grow_narrow_state
from dynvm.compiler.passes.simplify import remove_dead_code
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Function, If, Node, Read, TensorType, Value, all_nodes, applies, values_used
from dynvm.ir.sizes import Size, Symbol
from dynvm.ir.states import State
from dynvm.ops.caches import Append
from dynvm.ops.growing import CloseBuffer, GrowBuffer, OpenBuffer, Overwrite
from dynvm.ops.reductions import Reduce
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Concat, Window
from dynvm.shape_funcs.common import with_axis


class _Ending(NamedTuple):
    """One of the results that a present may be. Exactly one of a present's endings is reached in each run."""

    block: Block
    position: int
    is_private: bool  # whether nothing reads it once it has left that block

    @property
    def value(self) -> Value:
        return self.block.results[self.position]


def grow_state_in_place(function: Function) -> Function:
    if not function.state:
        return function
    function = remove_dead_code(grow_narrow_state(remove_dead_code(function)))
    plan = _Plan(function)
    states = tuple(plan.add(number, state) for number, state in enumerate(function.state))
    function = remove_dead_code(attrs.evolve(function, body=plan.rewritten(function.body), state=states))
    return _with_buffers_opened(function)


def _uses(body: Block) -> Counter[Value]:
    """How often each value is an input or a result, at any depth."""
    uses = Counter(body.results)
    for node in all_nodes(body):
        uses.update(node.inputs)
        uses.update(result for block in node.blocks for result in block.results)
    return uses


class _Plan:
    """What is to change in a function."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.graph = DefUse(function)
        self.uses = _uses(function.body)
        self.params = {param.name: param for param in function.body.params}
        self.appends: dict[Node, int] = {}  # the number of the state that each makes longer
        # For a result that is to be a buffer: the append that gives it, or the number and axis of the state that it is.
        self.closings: dict[Block, dict[int, Node | tuple[int, int]]] = {}
        self._own_nodes = functools.cache(lambda block: frozenset(block.nodes))

    def add(self, number: int, state: State) -> State:
        """Plan for one state, and give what was found out about it."""
        past = self.params[state.input]
        position = self.function.output_names.index(state.output)
        endings = list(self._endings(self.function.body, position, is_private=True))
        unchanged = [ending for ending in endings if self._is_past(ending.value, past)]
        appends = {ending: node for ending in endings if (node := self._append_giving(ending, past))}
        axes = {node.op.axis for node in appends.values()}
        if len(axes) != 1 or not self._may_write(past, appends.values()):
            return self._with_settling(state, past, endings, unchanged)

        (axis,) = axes
        for ending, node in appends.items():
            self.appends[node] = number
            self.closings.setdefault(ending.block, {})[ending.position] = node
        for ending in unchanged:
            if ending.is_private:
                self.closings.setdefault(ending.block, {})[ending.position] = number, axis
        return state.replace(axis=axis)

    # Finding

    def _endings(self, block: Block, position: int, is_private: bool) -> Iterator[_Ending]:
        value = block.results[position]
        node = self.graph.producer(value)
        if not applies(node, If) or node not in self._own_nodes(block):
            yield _Ending(block, position, is_private)
            return
        for branch in node.blocks:
            yield from self._endings(branch, node.outputs.index(value), is_private and self.uses[value] == 1)

    def _views_behind(self, value: Value) -> list[Value]:
        """`value`, the tensor that it reshapes, and so on."""
        chain = [value]
        while applies(node := self.graph.producer(chain[-1]), Reshape):
            chain.append(node.inputs[0])
        return chain

    def _is_past(self, value: Value, past: Value) -> bool:
        """Front ends reshape the past to give its sizes other names. `GrowBuffer` is right for any reshape."""
        return value is past or (self._views_behind(value)[-1] is past and value.ndim == past.ndim)

    def _append_giving(self, ending: _Ending, past: Value) -> Node[Concat] | Node[Append] | None:
        node = self.graph.producer(ending.value)
        if not ending.is_private or node not in self._own_nodes(ending.block):
            return None
        if not (applies(node, Concat) or applies(node, Append)):
            return None
        return node if self._is_past(node.inputs[0], past) else None

    def _may_write(self, past: Value, appends: Collection[Node]) -> bool:
        """An `Append` may change the rows of the past, which nothing else must then read."""
        if not any(isinstance(node.op, Append) for node in appends):
            return True
        chain = {value for node in appends for value in self._views_behind(node.inputs[0])}
        return sum(self.uses[value] for value in chain) == len(chain - {past}) + len(appends)

    def _with_settling(self, state: State, past: Value, endings: list[_Ending], unchanged: list[_Ending]) -> State:
        """A decoder's first step computes its cache of the encoder's keys, and the later ones only read that.

        Their branch must still give some output. Exporters give the past itself, or a tensor that is always empty.
        """
        others = [ending for ending in endings if ending not in unchanged]
        placeholders = [ending for ending in others if len(endings) > 1 and _is_placeholder(ending, past)]
        fresh = [ending.value for ending in others if ending not in placeholders]
        if not unchanged + placeholders or any(self._depends_on(value, past) for value in fresh):
            return state
        shape = _common_shape([ending.value for ending in placeholders]) if placeholders else None
        return state.replace(is_settled=True, placeholder=shape)

    def _depends_on(self, value: Value, past: Value) -> bool:
        seen, waiting = {value}, [value]
        while waiting:
            if node := self.graph.producer(waiting.pop()):
                found = set(values_used(node)) - seen
                seen |= found
                waiting += found
        return past in seen

    # Rewriting

    def rewritten(self, block: Block) -> Block:
        """The block with its appends done in place, and with buffers for its results that are state."""
        nodes: list[Node] = []
        buffers: dict[Node, Value] = {}
        extremes: dict[Value, tuple[Size, Size]] = {}
        for node in block.nodes:
            if node in self.appends:
                replacement = Replacement(node)
                buffers[node] = _append_in_place(replacement, self.appends[node], extremes)
                nodes += replacement.finish(_first_rows(node.outputs[0].shape), buffers[node])
            else:
                nodes.append(attrs.evolve(node, blocks=tuple(map(self.rewritten, node.blocks))))

        results = list(block.results)
        for position, closing in self.closings.get(block, {}).items():
            present = results[position]
            if isinstance(closing, Node):
                buffer = buffers[closing]
            else:
                number, axis = closing
                length = present.shape[axis]
                nodes.append(_buffer_node(GrowBuffer(number, axis, length, length, length, length), present))
                (buffer,) = nodes[-1].outputs
            results[position] = Value(present.type, present.name)
            nodes.append(Node(CloseBuffer(), (buffer,), (results[position],)))
        return attrs.evolve(block, nodes=tuple(nodes), results=tuple(results))


def _is_placeholder(ending: _Ending, past: Value) -> bool:
    """Whether a branch that reads the past gives a tensor with no elements, whatever its inputs."""
    if not isinstance(ending.value.type, TensorType) or not isinstance(past.type, TensorType):
        return False
    is_empty = ending.value.size == 0 and ending.value.ndim == past.ndim
    return is_empty and any(past in node.inputs for node in all_nodes(ending.block))


def _common_shape(values: list[Value]) -> tuple[int | None, ...]:
    """On each axis, the size that all the values are known to have, or None."""
    by_axis = zip(*(value.shape for value in values))
    return tuple(first if isinstance(first, int) and set(rest) <= {first} else None for first, *rest in by_axis)


def _buffer_node(op: OpenBuffer | GrowBuffer, like: Value, origin: str = "", count: int = 1) -> Node:
    room = Symbol("room", upper=sizes.MAX_VALUE)
    kind = TensorType(like.dtype, with_axis(like.shape, op.axis, room))
    outputs = tuple(Value(kind, "buffer") for _ in range(count))
    return Node(op, (), outputs, (room,), origin=origin)


def _first_rows(shape: sizes.Shape) -> Window:
    return Window((0,) * len(shape), (1,) * len(shape), shape)


def _append_in_place(nodes: Replacement, number: int, extremes: dict[Value, tuple[Size, Size]]) -> Value:
    """Add the nodes that write the rows which the replaced one adds to the past, and give the buffer that has them."""
    node = nodes.replaced
    assert isinstance(node.op, Concat | Append)
    axis = node.op.axis
    past, *parts = node.inputs
    (present,) = node.outputs
    length, wanted = past.shape[axis], present.shape[axis]

    def with_rows(count: Size) -> TensorType:
        return TensorType(present.dtype, with_axis(present.shape, axis, count))

    def grow(first: Size, end: Size, count: int) -> tuple[Value, ...]:
        nodes.made.append(
            _buffer_node(GrowBuffer(number, axis, length, wanted, first, end), present, node.origin, count)
        )
        return nodes.made[-1].outputs

    if isinstance(node.op, Concat):
        first = length
        (grown,) = grow(first, wanted, count=1)
        rows = parts[0] if len(parts) == 1 else nodes.add(node.op, *parts, kind=with_rows(wanted - length))
    else:
        # The rows that may change are computed as before, from the old ones and the new.
        new, starts = parts
        if starts not in extremes:
            extremes[starts] = _read_extreme(nodes, "min", starts), _read_extreme(nodes, "max", starts)
        earliest, latest = extremes[starts]
        first = sizes.minimum(sizes.maximum(earliest, 0), length)
        last_end = sizes.minimum(sizes.maximum(latest + new.shape[axis], first), wanted)
        end = sizes.select(sizes.less(length, wanted), wanted, last_end)
        grown, to_read = grow(first, end, count=2)
        old_type, changed_type = with_rows(length), with_rows(end - first)
        old = nodes.add(_first_rows(old_type.shape), to_read, kind=old_type)
        whole = nodes.add(node.op, old, new, starts, kind=present.tensor_type)
        changed = Window(with_axis((0,) * past.ndim, axis, first), (1,) * past.ndim, changed_type.shape)
        rows = nodes.add(changed, whole, kind=changed_type)
    return nodes.add(Overwrite(axis, first), grown, rows, kind=grown.tensor_type)


def _read_extreme(nodes: Replacement, combine: str, starts: Value) -> Symbol:
    symbol = Symbol("start", -sizes.MAX_VALUE, sizes.MAX_VALUE)
    extreme = nodes.add(Reduce(combine, (0,)), starts)
    nodes.made.append(Node(Read(), (extreme,), (), (symbol,), origin=nodes.replaced.origin))
    return symbol


def _with_buffers_opened(function: Function) -> Function:
    """The input of a state that grows is not laid out as its type says, so what still reads it gets a window."""
    body = function.body
    uses = _uses(body)
    params = {param.name: param for param in body.params}
    opening: list[Node] = []
    for number, state in enumerate(function.state):
        past = params[state.input]
        if state.axis is not None and uses[past]:
            opened = _buffer_node(OpenBuffer(number, state.axis, past.shape[state.axis]), past)
            opening += [opened, Node(_first_rows(past.shape), opened.outputs, (past,))]
            params[state.input] = Value(past.type, past.name)
    body = attrs.evolve(body, params=tuple(params.values()), nodes=(*opening, *body.nodes))
    return attrs.evolve(function, body=body)
