"""Replaces attention by CUDA's kernels, which read q, k and v where they are stored and write the result in place."""

import math
from typing import Any, NamedTuple

import numpy as np

from dynvm.compiler.raising.attention import Match, Steps, match_attention
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir.dtypes import DType, bfloat16, float16, float32
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ops.elementwise import Map
from dynvm.ops.matmul import MatMul
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.primitive import operator, reordered
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Remap, Transpose
from dynvm.targets.cuda.attention.split import AttendChunks, is_worth_splitting
from dynvm.targets.cuda.attention.tiled import TiledAttention

_LONGEST_HEAD = 128  # beyond this, the tiles fit neither in shared memory nor in registers
_FAR = 2.0**20  # a factor between this and its inverse can be moved or inverted with no risk of leaving float32


@operator
class Regroup(Reshape):
    """A reshape that keeps the last axis. Attention divides once for a head or a row, so even a merge is free there.

    Heads that share their keys by an `Expand` and a reshape thus need no copy of them.
    """

    def is_free(self, out: TensorType, *inputs: TensorType) -> bool:
        return True


class _Operand(NamedTuple):
    """`source`, seen through `views`, times `factor`."""

    source: Value
    views: tuple[Node, ...]
    factor: float


def recognise_attention(node: Node, graph: DefUse, machine: Gpu) -> list[Node] | None:
    """`node` is the second product, or the last of the transposes, reshapes and the rounding that follow it."""
    after: list[Node] = []
    second: Node | None = node
    while second and isinstance(second.op, Transpose | Reshape | Encode):
        after.insert(0, second)
        second = graph.source(second.inputs[0])
    if not second or second.op != MatMul():
        return None
    roundings, views = (
        [x.op for x in after if isinstance(x.op, Encode)],
        [x for x in after if not isinstance(x.op, Encode)],
    )
    if roundings not in ([], [Encode(float16)], [Encode(bfloat16)]):
        return None
    for stored in float16, bfloat16, float32:
        found = match_attention(second, graph, stored)
        if found and fits_kernel(found):
            q, k = (_operand(x, graph, stored, may_scale=True) for x in (found.q, found.k))
            v = _operand(found.v, graph, stored, may_scale=False)
            if q and k and v:
                return _replacement(node, second, views, found, (q, k, v), graph, machine)
    return None


def fits_kernel(found: Match) -> bool:
    lengths = found.q.shape[-1], found.v.shape[-1]
    is_empty = any(0 in x.shape for x in (found.q, found.k, found.v, *found.others))
    return not is_empty and all(isinstance(length, int) and length <= _LONGEST_HEAD for length in lengths)


def _operand(value: Value, graph: DefUse, stored: DType, may_scale: bool) -> _Operand | None:
    """The earliest value of the dtype `stored` from which this one follows. Exporters scale q and k beforehand."""
    views: tuple[Node, ...] = ()
    factor, earliest = 1.0, None
    while True:
        if value.dtype is stored:
            earliest = _Operand(value, views, factor)
        node = graph.producer(value)
        if node and isinstance(node.op, Remap | Reshape):
            value, views = node.inputs[0], (node, *views)
        elif node and node.op in (Encode(stored), Decode(stored)):
            value = node.inputs[0]
        elif node and may_scale and (scaled := scaled_by_constant(node, graph)) and _is_moderate(factor * scaled[1]):
            value, factor = scaled[0], factor * scaled[1]
        else:
            return earliest


def scaled_by_constant(node: Node, graph: DefUse) -> tuple[Value, float] | None:
    """What `node` multiplies by a constant, and that."""
    if node.op in (Map("mul"), Map("div")):
        x, y = node.inputs
        if node.op == Map("mul") and graph.number(x) is not None:
            x, y = y, x
        if _is_moderate(number := graph.number(y)) and x.type == node.outputs[0].type:
            return x, number if node.op == Map("mul") else 1 / number
    return None


def _is_moderate(number: float | None) -> bool:
    return number is not None and 1 / _FAR <= abs(number) <= _FAR


def _replacement(
    node: Node, second: Node, views: list[Node], found: Match, operands: Any, graph: DefUse, machine: Gpu
) -> list[Node]:
    """Nodes for the outputs of `node`, which follow from those of the `second` product by `views`."""
    nodes = Replacement(Node(second.op, second.inputs, node.outputs, origin=second.origin))
    extents, result, stored = second.outputs[0].shape, node.outputs[0].dtype, operands[0].source.dtype
    order = tuple(range(len(extents)))
    if views and isinstance(views[0].op, Transpose):
        order, views = views[0].op.order, views[1:]
    steps, others = _steps(found, math.prod(x.factor for x in operands), stored, graph, nodes)
    inputs = [*(_viewed(x.source, x.views, nodes, regroups=True) for x in operands), *others]
    is_split = is_worth_splitting(extents[-2], found.v.shape[-2])
    meaning = steps, extents, order, found.drops_nan, stored, is_split
    if is_split != 0:
        inputs.append(nodes.add(AttendChunks(*meaning), *inputs))
    op = TiledAttention(*meaning, result, machine.shared_bytes)
    if not views:
        return nodes.finish(op, *inputs)
    attended = nodes.add(op, *inputs, kind=TensorType(result, reordered(extents, order)))
    return nodes.finish(views[-1].op, _viewed(attended, views[:-1], nodes, regroups=False))


def _viewed(value: Value, views: Any, nodes: Replacement, regroups: bool) -> Value:
    for view in views:
        op, shape = view.op, view.outputs[0].shape
        if regroups and isinstance(op, Reshape) and shape[-1:] == value.shape[-1:]:
            op = Regroup(shape)
        value = nodes.add(op, value, kind=TensorType(value.dtype, shape))
    return value


def _steps(found: Match, factor: float, stored: DType, graph: DefUse, nodes: Replacement) -> tuple[Steps, list[Value]]:
    """The steps and their operands, starting with `factor`. A narrow operand stays so, and no constant is a divisor."""
    steps, others, given = [], [], iter(found.others)

    def multiply(number: float) -> None:
        steps.append(("mul", 0, 2))
        others.append(nodes.constant(np.array(number, np.float32)))

    if factor != 1:
        multiply(factor)
    for step in found.steps:
        own = [next(given) for _ in range(step[2] - 1)]
        if step == ("div", 0, 2) and _is_moderate(divisor := graph.number(own[0])):
            multiply(1 / divisor)
            continue
        steps.append(step)
        for value in own:
            source = graph.producer(value)
            others.append(source.inputs[0] if source and source.op == Decode(stored) else value)
    return tuple(steps), others
