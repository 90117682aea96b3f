"""Rewrites a region to compute only the tokens that it needs.

What the region reads is packed once. Its nodes then run as they did, on a batch of one long sequence, but for
attention, which keeps the spans apart. What leaves the region is padded again. There is no second path: where no token
can be left out, the spans are the whole sequences.
"""

import math

import attrs

from dynvm.compiler.padding.bounds import Bounds
from dynvm.compiler.padding.demand import (
    Batch,
    Layout,
    Region,
    descendants,
    find_region,
    masked_attentions,
    operands_of,
)
from dynvm.compiler.padding.operators import FindSpans, PackedAttention, pack, unpack
from dynvm.compiler.padding.spans import needed_tokens, selectors_of
from dynvm.compiler.passes.counting import separate_counts
from dynvm.compiler.passes.expansion import expand_composites
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.rows import with_output_shape
from dynvm.ir.graph import (
    Block,
    Function,
    Node,
    Operator,
    TensorType,
    Value,
    applies,
    attributes_of,
    evolved,
    values_used,
)
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import views
from dynvm.ops.attention import Attention
from dynvm.ops.builder import Tensor, apply, current
from dynvm.ops.composite import rebuilt


def skip_padding(function: Function) -> Function:
    """Each size of batch that some attention has is tried in turn, as a model may have several encoders."""
    extents = (node.op.extents for node in reversed(masked_attentions(function.body)))
    for batch in dict.fromkeys(Batch(shape[0], shape[-1]) for shape in extents if shape[-1] != 1):
        plain = expand_composites(function, keeps=lambda node: not applies(node, Attention) or node.op.sees is None)
        region = find_region(plain.body, batch)
        function = (region and _with_region_packed(plain, region)) or function
    return function


def _with_region_packed(function: Function, region: Region) -> Function | None:
    around = _nodes_around(function.body, region)
    if around is None:
        return None
    bounds = Bounds(function, region)
    is_finite = all(bounds.is_finite(node.outputs[0]) for node in region.members)
    if not is_finite or math.inf in map(bounds.largest_product, region.attentions):
        return None

    before, after = around
    read_after = {value for node in after for value in values_used(node)}
    exits = {node.outputs[0]: member.output for node, member in region.members.items() if node.outputs[0] in read_after}

    def build() -> tuple[Tensor, ...]:
        packer = _Packer(region, *apply(FindSpans(), needed_tokens(region, bounds, DefUse(function))))
        for node in region.members:
            packer.add(node)
        return tuple(packer.padded(value, layout) for value, layout in exits.items())

    packed = rebuilt(Node(FindSpans(), outputs=tuple(exits), origin=region.attentions[0].origin), build)
    body = attrs.evolve(function.body, nodes=(*before, *packed, *after))
    return separate_counts(attrs.evolve(function, body=body))


def _nodes_around(block: Block, region: Region) -> tuple[list[Node], list[Node]] | None:
    """The other nodes, as those to run before the region and those to run after it.

    It is None if there is no such order, as when a mask depends on the region's own results.
    """
    made = {node.outputs[0] for node in region.members}
    late = descendants(block, made)
    wanted = {value for node in region.members for value in operands_of(node)} - made
    wanted.update(value for node in region.attentions for value in node.inputs[3:])
    wanted.update(value for sink in region.sinks for value in selectors_of(sink))
    if not late.isdisjoint(wanted):
        return None
    end = block.nodes.index(region.sinks[-1].node) + 1
    before: list[Node] = []
    after: list[Node] = []
    for node in block.nodes[:end]:
        if late.isdisjoint(values_used(node)):
            if node not in region.members:
                before.append(node)
        elif node.defines or node.blocks or node.op.has_effect:
            return None  # Later nodes may rely on it without reading its outputs.
        elif node not in region.members:
            after.append(node)
    return before, [*after, *block.nodes[end:]]


class _Packer:
    """Builds the packed form of a region's nodes, in order."""

    def __init__(self, region: Region, spans: Tensor, sources: Tensor) -> None:
        self.region = region
        self.spans = spans
        self.sources = sources
        self.packed: dict[tuple[Value, Layout], Tensor] = {}

    def add(self, node: Node) -> None:
        member = self.region.members[node]
        (output,) = node.outputs
        inputs = [Tensor(value) for value in node.inputs]
        for position, layout in member.inputs.items():
            inputs[position] = self._packed(node.inputs[position], layout)
        shape = _with_batch(output.shape, member.output, 1, self.sources.size)
        if applies(node, Attention):
            extents = (self.region.batch.sequences, *node.op.extents[1:])
            op: Operator = PackedAttention(**attributes_of(evolved(node.op, extents=extents)))
            inputs += [self.spans, self.sources]
        else:
            op = with_output_shape(node.op, shape)
        current().origin = node.origin
        (self.packed[output, member.output],) = current().add(op, inputs, [TensorType(output.dtype, shape)])

    def _packed(self, value: Value, layout: Layout) -> Tensor:
        if (value, layout) not in self.packed:
            x = views.unsqueeze(Tensor(value), range(layout.rank - value.ndim))
            shape = _with_batch(x.shape, layout, *self.region.batch)
            if shape != x.shape:
                (x,) = current().add(views.Expand(shape), [x], [TensorType(x.dtype, shape)])
            x = _to_front(x, layout, *self.region.batch)
            self.packed[value, layout] = _from_front(pack(x, self.sources), layout)
        return self.packed[value, layout]

    def padded(self, value: Value, layout: Layout) -> Tensor:
        x = _to_front(self.packed[value, layout], layout, 1, self.sources.size)
        return _from_front(unpack(x, self.spans, self.region.batch.length), layout)


def _with_batch(shape: Shape, layout: Layout, sequences: Size, length: Size) -> Shape:
    sizes = list(shape)
    sizes[layout.sequence] = sequences
    sizes[layout.token] = sequences * length if layout.is_merged else length
    return tuple(sizes)


def _front_order(layout: Layout, rank: int) -> list[int]:
    """All the axes, with those of the layout first."""
    return list(dict.fromkeys([rank + layout.sequence, rank + layout.token, *range(rank)]))


def _to_front(x: Tensor, layout: Layout, sequences: Size, length: Size) -> Tensor:
    """`x` as `[sequences, length, ...]`."""
    x = views.transpose(x, _front_order(layout, x.ndim))
    return views.with_shape(x, (sequences, length, *x.shape[1:])) if layout.is_merged else x


def _from_front(x: Tensor, layout: Layout) -> Tensor:
    """The inverse of `_to_front`."""
    if layout.is_merged:
        x = views.with_shape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
    order = _front_order(layout, x.ndim)
    return views.transpose(x, [order.index(axis) for axis in range(x.ndim)])
