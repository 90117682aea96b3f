"""Finds the nodes of which only some tokens can reach a result.

This is a liveness analysis, which walks back from the results. A reader demands either all of a value, or only some
tokens along a `Layout`. The second kind of demand starts at a *sink*: a reader that picks tokens, or ignores those that
a mask removes. It passes up through the nodes that treat each token by itself, and through masked attention, which
also demands the keys that it can see. The nodes that meet no other demand are the *region*.

Which tokens are demanded is known only at run time. `spans` builds the nodes that find them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs

from dynvm.compiler.rewriting.rows import find_axis, input_axes, is_product, stride_of
from dynvm.ir.dtypes import float32
from dynvm.ir.graph import Block, Node, Value, applies, values_used
from dynvm.ir.sizes import Size
from dynvm.ops.attention import Attention
from dynvm.ops.elementwise import Map
from dynvm.ops.indexing import Gather
from dynvm.ops.matmul import MatMul
from dynvm.ops.reductions import Reduce
from dynvm.ops.scores import is_monotonic
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose, Window


class Batch(NamedTuple):
    """So many `sequences`, each padded to `length` tokens."""

    sequences: Size
    length: Size


class Layout(NamedTuple):
    """The axes of a value's sequences and tokens, counted from the end. If they are one axis, it is `merged`."""

    sequence: int
    token: int

    @property
    def is_merged(self) -> bool:
        return self.sequence == self.token

    @property
    def rank(self) -> int:
        """The least that a value with both axes can have."""
        return -min(self)


class Member(NamedTuple):
    """The layout of a node's output and, by position, of each input that varies with the sequence or the token."""

    output: Layout
    inputs: dict[int, Layout]


class Sink(NamedTuple):
    """A node that needs only some tokens of its input at this `position`."""

    node: Node
    position: int
    layout: Layout

    @property
    def operand(self) -> Value:
        return self.node.inputs[self.position]


@attrs.frozen
class Region:
    """`members` are in the order of the block."""

    batch: Batch
    members: dict[Node, Member]
    sinks: list[Sink]

    @property
    def attentions(self) -> list[Node[Attention]]:
        """Those that must give no weight to the tokens that are left out."""
        nodes = dict.fromkeys([*self.members, *(sink.node for sink in self.sinks)])
        return [node for node in nodes if applies(node, Attention)]


def operands_of(member: Node) -> tuple[Value, ...]:
    """The inputs of a member, less attention's masks, which stay padded."""
    return member.inputs[:3] if applies(member, Attention) else member.inputs


def descendants(block: Block, roots: Iterable[Value]) -> set[Value]:
    """`roots`, and the values that are computed from them."""
    found = set(roots)
    for node in block.nodes:
        if not found.isdisjoint(values_used(node)):
            found.update(node.outputs)
    return found


def masked_attentions(block: Block) -> list[Node[Attention]]:
    """Those from which the data, and not only the positions, may hide keys."""
    candidates = [node for node in block.nodes if applies(node, Attention) and type(node.op) is Attention]
    fed = descendants(block, block.params) if candidates else set()

    def is_masked(node: Node[Attention]) -> bool:
        is_plain = node.op.sink is None and node.outputs[0].dtype is float32 and node.outputs[0].ndim >= 3
        return is_plain and is_monotonic(node.op.score) and not fed.isdisjoint(node.inputs[3:])

    return list(filter(is_masked, candidates))


def find_region(block: Block, batch: Batch) -> Region | None:
    """The region for a batch of these sizes, if it has attention."""
    analysis = _Analysis(block, batch)
    members, sinks = analysis.run()

    # What comes before the first product is cheap, and gives fewer tensors to pack than it takes.
    packed: set[Value] = set()
    for node in list(members):
        if is_product(node) or applies(node, Attention) or not packed.isdisjoint(node.inputs):
            packed.update(node.outputs)
        else:
            del members[node]
    sinks = [sink for sink in sinks if sink.operand in packed]

    # A view at the end costs nothing if it is left to its reader.
    for node in reversed(list(members)):
        if isinstance(node.op, Transpose | Reshape) and not any(map(members.get, analysis.readers[node.outputs[0]])):
            del members[node]
    return Region(batch, members, sinks) if any(applies(node, Attention) for node in members) else None


class _Analysis:
    def __init__(self, block: Block, batch: Batch) -> None:
        self.block = block
        self.batch = batch
        self.attentions: set[Node] = set(masked_attentions(block))
        self.attended = descendants(block, (node.outputs[0] for node in self.attentions))
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in block.nodes:
            for value in values_used(node):
                self.readers[value].append(node)

    def run(self) -> tuple[dict[Node, Member], list[Sink]]:
        demands: defaultdict[Value, set[Layout | None]] = defaultdict(set)  # None is a demand for the whole.
        for value in self.block.results:
            demands[value].add(None)
        members: dict[Node, Member] = {}
        sinks: list[Sink] = []
        for node in reversed(self.block.nodes):
            wanted = [demand for output in node.outputs for demand in demands[output]]
            layout = wanted[0] if len(wanted) == 1 else None
            inputs = self._input_layouts(node, layout) if layout else None
            if layout and inputs is not None:
                members[node] = Member(layout, inputs)
            else:
                own = [sink for sink in self._sinks(node) if sink.operand in self.attended]
                sinks += own
                inputs = {sink.position: sink.layout for sink in own}
            for position, value in enumerate(values_used(node) if node.blocks else node.inputs):
                demands[value].add(inputs.get(position))
        return dict(reversed(members.items())), sinks[::-1]

    # Members

    def _input_layouts(self, node: Node, layout: Layout) -> dict[int, Layout] | None:
        """It is None unless each token of the output follows from the same token of the inputs, and its keys."""
        if len(node.outputs) != 1 or not self._has_every_token(node.outputs[0], layout):
            return None
        if applies(node, Attention):
            is_by_query = layout == Layout(-node.outputs[0].ndim, -2) and self._attends_to_batch(node)
            return {0: layout, 1: layout._replace(token=-1), 2: layout} if is_by_query else None
        if applies(node, Reshape):
            before = self._before_reshape(node, layout)
            return {0: before} if before else None
        by_sequence, by_token = input_axes(node, layout.sequence), input_axes(node, layout.token)
        if by_sequence is None or by_token is None:
            return None
        inputs = {
            position: Layout(by_sequence.get(position, layout.sequence), by_token.get(position, layout.token))
            for position in by_sequence | by_token
        }
        if layout.is_merged and not all(self._has_every_token(node.inputs[at], own) for at, own in inputs.items()):
            return None
        return inputs

    def _has_every_token(self, value: Value, layout: Layout) -> bool:
        """The number of sequences may be spelled in another way, since it reaches the sinks only by broadcasting."""
        sequences, length = self.batch
        if value.ndim < layout.rank:
            return False
        if layout.is_merged:
            return value.shape[layout.token] == sequences * length
        return value.shape[layout.token] == length and (value.shape[layout.sequence] != 1 or sequences == 1)

    def _attends_to_batch(self, node: Node[Attention]) -> bool:
        """Whether its keys are the tokens of the batch, under a mask."""
        q, k, v = node.inputs[:3]
        has_all_axes = q.ndim == k.ndim == v.ndim == len(node.op.extents)
        has_all_keys = k.shape[-1] == v.shape[-2] == node.op.extents[-1] == self.batch.length
        return node in self.attentions and has_all_axes and has_all_keys

    def _before_reshape(self, node: Node[Reshape], layout: Layout) -> Layout | None:
        """A reshape leaves the strides of sequences and tokens as they were."""
        before, after = node.inputs[0].shape, node.outputs[0].shape
        length = self.batch.length
        token_stride = stride_of(after, layout.token)
        if layout.is_merged:
            sequences, sequence_stride = self.batch.sequences, length * token_stride
        else:
            sequences, sequence_stride = after[layout.sequence], stride_of(after, layout.sequence)
        sequence, token = find_axis(before, sequences, sequence_stride), find_axis(before, length, token_stride)
        if sequence and token:
            return Layout(sequence, token)
        merged = find_axis(before, sequences * length, token_stride)
        if merged and sequences == self.batch.sequences and sequence_stride == length * token_stride:
            return Layout(merged, merged)
        return None

    # Sinks

    def _sinks(self, node: Node) -> Iterator[Sink]:
        for position, token_axes in self._sparse_reads(node):
            layouts = (self._layout_along(node.inputs[position], axis) for axis in token_axes)
            layout = next(filter(None, layouts), None)
            if layout and (isinstance(node.op, Gather) or not layout.is_merged):
                yield Sink(node, position, layout)

    def _sparse_reads(self, node: Node) -> Iterator[tuple[int, Iterable[int]]]:
        """The position of each input that `node` may read only in part, and the axes along which it may."""
        match node.op:
            case Window(_, steps, extents):
                whole = node.inputs[0].shape
                yield 0, [axis for axis in range(-len(whole), 0) if extents[axis] != whole[axis] and steps[axis] == 1]
            case Gather() as gather:
                yield 0, [axis - node.inputs[0].ndim for axis in reversed(gather.addressed_axes())]
            case Map("mul") if sum(x in self.attended for x in node.inputs) == 1:
                # A sum has no use for the sign of a zero, which is all that a finite token adds to this product.
                axes = self._reduced_axes(node, "add")
                yield from ((0, axes), (1, axes))
            case Map("where"):
                axes = self._reduced_axes(node, None)
                yield from ((1, axes), (2, axes))
            case MatMul() if node.inputs[0] not in self.attended:
                yield 1, [-2]
        if applies(node, Attention) and self._attends_to_batch(node) and node.op.extents[-2] != self.batch.length:
            yield from ((1, [-1]), (2, [-2]))

    def _reduced_axes(self, node: Node, combine: str | None) -> list[int]:
        """The axes of the output that its only reader reduces, with this operation if one is given."""
        (output,) = node.outputs
        readers = self.readers[output]
        if len(readers) != 1 or output in self.block.results or not applies(reduction := readers[0], Reduce):
            return []
        return [axis - output.ndim for axis in reduction.op.axes] if combine in (None, reduction.op.combine) else []

    def _layout_along(self, value: Value, token: int) -> Layout | None:
        """This is a guess from the sizes. A wrong one comes to nothing, since no attention accepts it."""
        sequences, length = self.batch
        if value.ndim < -token:
            return None
        others = [axis for axis in range(-value.ndim, 0) if axis != token and value.shape[axis] == sequences]
        if others and value.shape[token] == length:
            return Layout(others[0], token)
        return Layout(token, token) if value.shape[token] == sequences * length else None
