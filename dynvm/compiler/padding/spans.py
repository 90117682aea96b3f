"""Builds the nodes that decide, at run time, which tokens a region needs.

They evaluate the model's own masks, so they assume nothing of how a mask is spelled or of what it holds.
"""

import functools
import math
from collections.abc import Iterator, Sequence

from dynvm.compiler.padding.bounds import Bounds
from dynvm.compiler.padding.demand import Batch, Layout, Region, Sink
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, float32
from dynvm.ir.graph import Value, applies
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.attention import Attention
from dynvm.ops.builder import Tensor, apply, constant, current, scalar
from dynvm.ops.creation import full, positions
from dynvm.ops.elementwise import Map
from dynvm.ops.indexing import Gather, scatter_nd
from dynvm.ops.matmul import MatMul
from dynvm.ops.reductions import reduce
from dynvm.ops.scores import Term, build_term
from dynvm.ops.views import Expand, Window

# The exponential of anything less is 0 in float32, and not even a denormal.
_WEIGHTLESS = -110.0


def needed_tokens(region: Region, bounds: Bounds, graph: DefUse) -> Tensor:
    """Bools of the shape `[sequences, length]`. They are all true if what `bounds` assumed does not hold."""
    read = (_read_by(sink, region.batch) for sink in region.sinks if not applies(sink.node, Attention))
    doubts = (_exceeds(Tensor(value), limit) for value, limit in bounds.assumed.items())
    needed = functools.reduce(ew.bit_or, [*_seen_by_attention(region, bounds, graph), *read, *doubts])
    return views.expand(needed, region.batch)


def selectors_of(sink: Sink) -> Sequence[Value]:
    """The inputs of a sink that decide which tokens it reads."""
    inputs = sink.node.inputs
    if applies(sink.node, Attention):
        return inputs[3:]
    return inputs[:1] if sink.node.op == Map("where") else inputs[: sink.position] + inputs[sink.position + 1 :]


def _exceeds(x: Tensor, limit: float) -> Tensor:
    """Whether any element is NaN or has a magnitude above `limit`. Rows come first, since they share out."""
    peaks = reduce("max", ew.absolute(ew.cast(x, x.dtype.wide)), range(x.ndim)[-1:])
    return ew.bit_not(ew.less_equal(reduce("max", peaks, range(x.ndim), keep=False), limit))


def _seen_by_attention(region: Region, bounds: Bounds, graph: DefUse) -> Iterator[Tensor]:
    """Layers that have the same mask share one test, for the largest of their products."""
    reaches: dict[tuple[Term, tuple[Value, ...], int], float] = {}
    for node in region.attentions:
        masks = tuple(_unexpanded(value, graph) for value in node.inputs[3:])
        key = node.op.score, masks, len(node.op.extents)
        reaches[key] = max(reaches.get(key, 0), bounds.largest_product(node))
    for (score, masks, rank), reach in reaches.items():
        seen = _seen_keys(score, [Tensor(value) for value in masks], reach)
        yield _by_token(seen, Layout(-rank, -1), region.batch)


def _unexpanded(value: Value, graph: DefUse) -> Value:
    node = graph.producer(value)
    return node.inputs[0] if applies(node, Expand) else value


def _seen_keys(score: Term, masks: Sequence[Tensor], reach: float) -> Tensor:
    """For each query and key, whether the key could have any weight, if no product has a magnitude above `reach`.

    The formula is monotonic, so a score lies between those for the two extreme products. A query whose weights could
    be NaN sees every key, as does one whose keys are all masked alike.
    """
    ends = [build_term(score, constant(product, float32), masks) for product in (-reach, reach)]
    low, high = ew.minimum(*ends), ew.maximum(*ends)
    if not high.ndim:
        return constant(True)
    least_peak = reduce("max", ew.where(ew.less(high, math.inf), low, math.nan), [-1])
    return ew.bit_not(ew.less(ew.subtract(high, least_peak), _WEIGHTLESS))


def _read_by(sink: Sink, batch: Batch) -> Tensor:
    node, layout = sink.node, sink.layout
    selectors = [Tensor(value) for value in selectors_of(sink)]
    match node.op:
        case Window(starts, _, extents):
            offsets = ew.subtract(positions(batch, 1), scalar(starts[layout.token]))
            return ew.bit_and(ew.less_equal(0, offsets), ew.less(offsets, scalar(extents[layout.token])))
        case Gather() as gather:
            return _gathered(sink, gather, selectors[0], batch)
        case Map("where"):
            return _by_token(selectors[0] if sink.position == 1 else ew.bit_not(selectors[0]), layout, batch)
        case MatMul():
            layout = layout._replace(token=-1)
    return _by_token(ew.bit_not(ew.equal(selectors[0], 0)), layout, batch)


def _gathered(sink: Sink, gather: Gather, indices: Tensor, batch: Batch) -> Tensor:
    """The same gather is applied to the tokens' numbers. So it refuses the same indices, in the name of its node."""
    shape, layout = sink.operand.shape, sink.layout
    numbers = positions(shape, len(shape) + layout.token)
    if not layout.is_merged:
        numbers = ew.add(numbers, ew.multiply(positions(shape, len(shape) + layout.sequence), scalar(batch.length)))
    builder = current()
    origin, builder.origin = builder.origin, sink.node.origin
    picked = views.flat(apply(gather, views.expand(numbers, shape), indices))
    none = full([batch.sequences * batch.length], False, bool_)
    marked = scatter_nd(none, views.unsqueeze(picked, [1]), full(picked.shape, True, bool_))
    builder.origin = origin
    return views.with_shape(marked, batch)


def _by_token(flags: Tensor, layout: Layout, batch: Batch) -> Tensor:
    """For each token, whether any of the `flags` that broadcast against it is set."""
    flags = views.unsqueeze(flags, range(layout.rank - flags.ndim))
    others = [axis for axis in range(-flags.ndim, 0) if axis not in layout]
    flags = reduce("max", flags, others, keep=False)
    if layout.sequence > layout.token:
        flags = views.transpose(flags, (1, 0))
    if all(own in (1, size) for own, size in zip(flags.shape, batch)):
        return flags
    # Where the batch has an axis of 1, the flags may turn out to have a longer one, all of which meets the same token.
    flags = views.expand(flags, batch)
    split = [(size, sizes.select(sizes.equal(size, 1), own, 1)) for own, size in zip(flags.shape, batch)]
    return reduce("max", views.with_shape(flags, (*split[0], *split[1])), [1, 3], keep=False)
