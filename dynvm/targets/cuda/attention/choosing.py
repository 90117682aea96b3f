"""Replaces attention by CUDA's kernels, which read q, k and v where they are stored and write the result in place."""

from collections.abc import Sequence
from typing import NamedTuple

from dynvm.compiler.raising.matching import Scaled
from dynvm.compiler.rewriting.def_use import DefUse
from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.compiler.rewriting.views import View, view_giving
from dynvm.gpu.machines import Gpu
from dynvm.ir.dtypes import DType, bfloat16, float16, float32
from dynvm.ir.graph import Node, TensorType, Value, applies
from dynvm.ops.attention import Attention
from dynvm.ops.elementwise import Map
from dynvm.ops.narrow import Decode, Encode
from dynvm.ops.primitive import operator
from dynvm.ops.scores import (
    RawScore,
    ScoreCast,
    ScoreConstant,
    ScoreInput,
    ScoreMap,
    Term,
    mapped,
    rewrite_term,
    subterms,
)
from dynvm.ops.sources import Reshape
from dynvm.targets.attention import AttentionSite, as_stored, attention_site, is_plain_attention
from dynvm.targets.cuda.attention.split import AttendChunks, is_worth_splitting
from dynvm.targets.cuda.attention.tiled import TiledAttention

# Beyond this, the tiles fit neither in shared memory nor in registers.
_LONGEST_HEAD = 128
# A factor between this and its inverse can be moved or inverted with no risk of leaving float32.
_LARGEST_FACTOR = 2.0**20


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
    views: tuple[View, ...]
    factor: float


def fits_kernel(node: Node) -> bool:
    """Whether it is an attention whose heads are short enough, and of a length that is known. It has no sink."""
    if not applies(node, Attention) or node.op.sink is not None:
        return False
    if not is_plain_attention(node) or any(0 in x.shape for x in node.inputs):
        return False
    q, _, v = node.inputs[:3]
    return all(isinstance(length, int) and length <= _LONGEST_HEAD for length in (q.shape[-1], v.shape[-1]))


def select_attention(node: Node, graph: DefUse, machine: Gpu) -> list[Node] | None:
    """The kernels take q, k and v in one dtype: the narrowest that all three come from."""
    site = attention_site(node, graph)
    if site is None:
        return None
    for stored in float16, bfloat16, float32:
        # Tensor cores round the weights to `stored`, and the kernels have no other rounding for them.
        if site.attention.op.rounds_weights not in (None, stored):
            continue
        q = _operand(site.attention.inputs[0], graph, stored, may_scale=True)
        k = _operand(site.attention.inputs[1], graph, stored, may_scale=True)
        v = _operand(site.attention.inputs[2], graph, stored, may_scale=False)
        if q and k and v:
            return _kernels(site, q, k, v, graph, machine)
    return None


def _operand(value: Value, graph: DefUse, stored: DType, may_scale: bool) -> _Operand | None:
    """The earliest value of the dtype `stored` from which this one follows. Exporters scale q and k beforehand."""
    views: tuple[View, ...] = ()
    factor = 1.0
    earliest = None
    while True:
        if value.dtype is stored:
            earliest = _Operand(value, views, factor)
        node = graph.producer(value)
        scaled = scaled_by_constant(node, graph) if node and may_scale else None
        if view := view_giving(value, graph):
            value = view.inputs[0]
            views = (view, *views)
        elif node and node.op in (Encode(stored), Decode(stored)):
            value = node.inputs[0]
        elif scaled and _is_moderate(factor * scaled.factor):
            value = scaled.value
            factor *= scaled.factor
        else:
            return earliest


def scaled_by_constant(node: Node, graph: DefUse) -> Scaled | None:
    """What `node` multiplies by a constant, and that."""
    if node.op not in (Map("mul"), Map("div")):
        return None
    x, y = node.inputs
    if node.op == Map("mul") and graph.number(x) is not None:  # It was folded after operands were put in order.
        x, y = y, x
    number = graph.number(y)
    if number is None or not _is_moderate(number) or x.type != node.outputs[0].type:
        return None
    return Scaled(x, number if node.op == Map("mul") else 1 / number)


def _is_moderate(number: float) -> bool:
    return 1 / _LARGEST_FACTOR <= abs(number) <= _LARGEST_FACTOR


def _kernels(site: AttentionSite, q: _Operand, k: _Operand, v: _Operand, graph: DefUse, machine: Gpu) -> list[Node]:
    op = site.attention.op
    extras = site.attention.inputs[3:]
    stored = q.source.dtype
    nodes = site.replacement()
    inputs = [_viewed(x, nodes) for x in (q, k, v)] + [as_stored(x, graph, nodes) for x in extras]
    score = _score(op.score, q.factor * k.factor, stored, [graph.number(x) for x in extras])
    is_split = is_worth_splitting(site.extents[-2], site.attention.inputs[2].shape[-2])
    meaning = tuple(x.dtype for x in inputs), score, op.drops_nan, site.extents, site.order, site.result, is_split
    if is_split != 0:
        inputs.append(nodes.add(AttendChunks(*meaning), *inputs))
    return site.finish(nodes, TiledAttention(*meaning, machine.shared_bytes), inputs)


def _viewed(operand: _Operand, nodes: Replacement) -> Value:
    value = operand.source
    for view in operand.views:
        shape = view.outputs[0].shape
        keeps_rows = isinstance(view.op, Reshape) and shape[-1:] == value.shape[-1:]
        value = nodes.add(Regroup(shape) if keeps_rows else view.op, value, kind=TensorType(value.dtype, shape))
    return value


def _score(score: Term, factor: float, stored: DType, numbers: Sequence[float | None]) -> Term:
    """`score` for a product that still lacks `factor`. `numbers` has the value of each further input that is one."""

    def number_in(term: Term) -> float | None:
        if isinstance(term, ScoreInput):
            return numbers[term.position]
        return term.value if isinstance(term, ScoreConstant) else None

    def rewrite(term: Term) -> Term:
        match term:
            case RawScore() if factor != 1:
                return mapped("mul", term, ScoreConstant(factor, float32))
            case ScoreCast(to, operand) if to is stored and RawScore() in subterms(operand):
                return operand  # Scores stay in float32 between the two products on tensor cores.
            case ScoreMap("div", (dividend, divisor)):
                number = number_in(divisor)
                if number is not None and _is_moderate(number):  # A GPU divides slowly.
                    return mapped("mul", dividend, ScoreConstant(1 / number, float32))
        return term

    return rewrite_term(score, rewrite)
