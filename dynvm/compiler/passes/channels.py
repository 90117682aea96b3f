"""Computes only the channel that is picked from each image, as a mask head's is by its region's class.

Exporters flatten `masks[region, class]` to one axis and gather from that. If the masks come from a pointwise
convolution, through elementwise operators, each picked plane needs only its own filter.
"""

from typing import NamedTuple

from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.ir import sizes
from dynvm.ir.graph import Function, Node, Value, applies, rewrite_nodes
from dynvm.ir.sizes import Size, product
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, scalar
from dynvm.ops.composite import rebuilt
from dynvm.ops.convolution import Conv
from dynvm.ops.creation import positions
from dynvm.ops.elementwise import Map
from dynvm.ops.indexing import Take
from dynvm.ops.reductions import reduce
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Transpose

# A product computes about this many filters in the time that memory takes to bring the features for one.
_FEWEST_FILTERS = 16


class _Head(NamedTuple):
    """A pointwise convolution, and in order the elementwise nodes that follow it, with channels last."""

    conv: Node[Conv]
    steps: list[Node[Map]]


def pick_channels_early(function: Function) -> Function:
    graph = DefUse(function)

    def rewrite(node: Node) -> list[Node]:
        head = _head_picked_by(node, graph) if node.op == Take(0) else None
        return rebuilt(node, lambda: _picked_planes(head, node)) if head else [node]

    return rewrite_nodes(function, rewrite)


def _head_picked_by(take: Node, graph: DefUse) -> _Head | None:
    planes, indices = take.inputs
    flattening = graph.source(planes)
    transposing = graph.source(flattening.inputs[0]) if applies(flattening, Reshape) else None
    if not applies(transposing, Transpose):
        return None
    (images,) = transposing.inputs
    if images.ndim < 3 or transposing.op.order != (0, images.ndim - 1, *range(1, images.ndim - 1)):
        return None
    batch, *_, filters = images.shape
    if planes.shape[0] != batch * filters or not sizes.provably_le(indices.size, batch):
        return None
    if not images.dtype.is_float or not isinstance(filters, int) or filters < _FEWEST_FILTERS:
        return None
    steps: list[Node[Map]] = []
    node = graph.source(images)
    while applies(node, Map):
        varying = [value for value in node.inputs if product(value.shape[:-1]) != 1]
        if len(varying) != 1 or varying[0].type != images.type:
            return None
        if any(value.size != 1 and value.shape[-1] != filters for value in node.inputs):
            return None
        steps.insert(0, node)
        node = graph.source(varying[0])
    if not applies(node, Conv) or not node.op.is_pointwise(*(value.shape for value in node.inputs)):
        return None
    return _Head(node, steps)


def _picked_planes(head: _Head, take: Node) -> Tensor:
    features, weights = map(Tensor, head.conv.inputs)
    batch, *image, channels = features.shape
    filters = weights.shape[-1]
    indices = Tensor(take.inputs[1])
    # Gathering from the planes' own numbers checks the indices, and resolves the negative ones.
    planes = apply(Take(0), positions([batch * filters], 0), views.flat(indices))
    own_filters = ew.modulo(planes, scalar(filters))

    def by_plane(by_filter: Tensor, rows: Size) -> Tensor:
        columns = views.transpose(views.with_shape(by_filter, (rows, filters)), (1, 0))
        return views.with_shape(apply(Take(0), columns, own_filters), (indices.size, 1, rows))

    pixels = views.with_shape(features, (batch, product(image), channels))
    own_pixels = apply(Take(0), pixels, ew.divide(planes, scalar(filters)))
    result = reduce("add", ew.multiply(own_pixels, by_plane(weights, channels)), [2])

    def operand(value: Value) -> Tensor:
        return views.with_shape(Tensor(value), ()) if value.size == 1 else by_plane(Tensor(value), 1)

    previous = head.conv.outputs[0]
    for step in head.steps:
        result = apply(step.op, *(result if value is previous else operand(value) for value in step.inputs))
        previous = step.outputs[0]
    return views.with_shape(result, take.outputs[0].shape)
