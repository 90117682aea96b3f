"""Attention: the operator, the function that builds it from what models ask for, and the handling of heads.

Masks are built from ordinary operators. The pass that raises attention moves them into the operator's formula, whether
they were built here or spelled out in a model.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from dynvm.errors import ModelError
from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.graph import TensorType, evolved
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, constant, current, require, scalar
from dynvm.ops.composite import CompositeOp
from dynvm.ops.creation import positions
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import LARGEST, positive, ranked, shaped
from dynvm.ops.primitive import common_dtype, operator
from dynvm.ops.reductions import reduce, softmax
from dynvm.ops.scores import RawScore, ScoreConstant, ScoreInput, Term, build_term, mapped, rounding_term
from dynvm.ops.sources import Reshape
from dynvm.shape_funcs.common import matmul_shape
from dynvm.shape_funcs.symbolic import Operand


@operator
class Attention(CompositeOp):
    """`softmax(score(q @ k)) @ v`, for `q[..., queries, depth]`, `k[..., depth, keys]` and `v[..., keys, columns]`.

    The scores have the shape `extents`, to which the product and the further inputs are known to broadcast. So heads
    share their keys and values by broadcasting. A query that sees no key has weights that are NaN, unless:

    - `drops_nan`, by which weights that are NaN count as 0, as PyTorch has it; or
    - there is a formula `sees`, and it is false for all that query's keys. Its result is then 0, as ONNX has it.

    With `rounds_weights`, the weights are rounded before they meet the values: to that narrow dtype, or by that
    formula, in which `RawScore` stands for a weight.

    A `sink` is one more score in each query's softmax, whose value is zero. It does not vary with the key.

    With `skips_hidden`, a key whose score is minus infinity for a product of 0 is hidden: a kernel need not read it.
    """

    extents: Shape
    score: Term
    drops_nan: bool = False
    sees: Term | None = None
    rounds_weights: DType | Term | None = None
    sink: Term | None = None
    skips_hidden: bool = False

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("attention", *inputs[:3], kinds=ew.FLOATS)

    @script
    def shape(self, q: Operand, k: Operand, v: Operand, *extras: Operand) -> Shape:
        matmul_shape(q.shape, k.shape)
        return matmul_shape(self.extents, v.shape)

    def decompose(self, q: Tensor, k: Tensor, v: Tensor, *extras: Tensor) -> Tensor:
        if self.sees is not None:
            # This leaves an `Attention` that more kernels can take.
            y = apply(evolved(self, sees=None), q, k, v, *extras)
            return ew.where(sees_a_key(build_term(self.sees, None, extras)), y, 0)
        scores = build_term(self.score, matmul(q, k), extras)
        sink = build_term(self.sink, None, extras) if self.sink else None
        weights = _weights(_stretched(scores, self.extents), sink)
        if self.drops_nan:
            weights = ew.where(ew.is_nan(weights), 0, weights)
        if self.rounds_weights:
            weights = build_term(rounding_term(self.rounds_weights), weights, ())
        return matmul(weights, v)


def _weights(scores: Tensor, sink: Tensor | None) -> Tensor:
    if sink is None:
        return softmax(scores, -1)
    peak = ew.maximum(reduce("larger", scores, [-1]), sink)
    powers = ew.exp(ew.subtract(scores, peak))
    total = ew.add(reduce("add", powers, [-1]), ew.exp(ew.subtract(sink, peak)))
    return ew.multiply(powers, ew.divide(1, total))


def _stretched(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to a shape that it is known to fit. `views.expand` would infer a longer form of the same sizes."""
    if x.shape == shape:
        return x
    (stretched,) = current().add(views.Expand(shape), [x], [TensorType(x.dtype, shape)])
    return stretched


def sees_a_key(visible: Tensor) -> Tensor:
    """For each query, whether any key is `visible`."""
    return reduce("max", visible, [-1]) if visible.ndim else visible


# Building attention by head


@attrs.frozen
class Scoring:
    """How a product becomes a score: it is scaled, then capped, and then each of `biases` is added.

    The default scale is one over the root of a head's depth. A `softcap` of 0 is none. Each bias has rank 4 and
    broadcasts to `[batch, heads, queries, keys]`. `sinks` are as `Attention` says, and are `[1, heads or 1, 1, 1]`.
    A key that is not `reached`, in the form of a bias, is hidden whatever it holds.
    """

    scale: float | None = None
    softcap: float = 0
    biases: Sequence[Tensor] = ()
    sinks: Tensor | None = None
    reached: Tensor | None = None


class _ScoreTerms(NamedTuple):
    scaled: Term
    capped: Term
    biased: Term
    inputs: list[Tensor]


class ScoreStages(NamedTuple):
    """The scores after each step, as `[batch, heads, queries, keys]`."""

    scaled: Tensor
    capped: Tensor
    biased: Tensor
    weights: Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, visible: Tensor | None = None) -> Tensor:
    """Attention on `[batch, heads, length, depth]`. There may be fewer heads of keys and values than of queries.

    If `visible` is given, in the form of a bias, a query for which it is false at every key gives zeros.
    """
    batch, heads, queries, depth = q.shape
    k = shaped(k, "the key, by head,", batch, None, None, depth)
    groups = _Groups.of(heads, k.shape[1])
    terms = _score_terms(scoring, depth, q.dtype.wide)
    extras = terms.inputs
    sees = None
    if visible:
        sees = ScoreInput(len(extras))
        extras = [*extras, visible]
    sink = None
    if scoring.sinks:
        sink = ScoreInput(len(extras))
        extras = [*extras, scoring.sinks]

    q = groups.of_queries(q)
    op = Attention(
        (*q.shape[:-1], k.shape[2]), terms.biased, sees=sees, sink=sink, skips_hidden=scoring.reached is not None
    )
    y = apply(op, q, views.move_axis(groups.of_keys(k), -1, -2), groups.of_keys(v), *map(groups.of_bias, extras))
    return views.with_shape(y, (batch, heads, queries, v.shape[3]))


def score_stages(q: Tensor, k: Tensor, scoring: Scoring, visible: Tensor | None = None) -> ScoreStages:
    """What `attend` computes on the way, for a model that asks to see it."""
    groups = _Groups.of(q.shape[1], k.shape[1])
    product = matmul(groups.of_queries(q), views.move_axis(groups.of_keys(k), -1, -2))
    product = views.with_shape(product, (*q.shape[:3], k.shape[2]))
    terms = _score_terms(scoring, q.shape[3], q.dtype.wide)
    scaled_scores, capped, biased = (build_term(term, product, terms.inputs) for term in terms[:3])
    biased = _stretched(biased, product.shape)
    weights = _weights(biased, scoring.sinks)
    if visible:
        weights = ew.where(sees_a_key(visible), weights, 0)
    return ScoreStages(scaled_scores, capped, biased, weights)


def _score_terms(scoring: Scoring, depth: Size, dtype: DType) -> _ScoreTerms:
    inputs: list[Tensor] = []

    def term_for(x: Tensor) -> Term:
        inputs.append(ew.cast(x, dtype))
        return ScoreInput(len(inputs) - 1)

    if scoring.scale is None:
        scaled_term = mapped("mul", RawScore(), term_for(_default_scale(depth, dtype)))
    else:
        scaled_term = mapped("mul", RawScore(), ScoreConstant(scoring.scale, dtype))
    capped = scaled_term
    if scoring.softcap:
        cap = ScoreConstant(scoring.softcap, dtype)
        capped = mapped("mul", mapped("tanh", mapped("div", scaled_term, cap)), cap)
    biased = capped
    for bias in scoring.biases:
        biased = mapped("add", biased, term_for(bias))
    if scoring.reached:
        inputs.append(scoring.reached)
        biased = mapped("where", ScoreInput(len(inputs) - 1), biased, ScoreConstant(-math.inf, dtype))
    return _ScoreTerms(scaled_term, capped, biased, inputs)


@attrs.frozen
class _Groups:
    """Heads of queries that share their keys get an axis of their own, so that the keys need not be copied."""

    count: Size
    size: Size

    @staticmethod
    def of(query_heads: Size, key_heads: Size) -> "_Groups":
        size = 1 if query_heads == key_heads else query_heads // sizes.maximum(key_heads, 1)
        is_even = sizes.equal(size * key_heads, query_heads)
        require(is_even, "the queries' ", query_heads, " heads cannot share the keys' ", key_heads)
        return _Groups(key_heads, size)

    def of_queries(self, x: Tensor) -> Tensor:
        return self._split(x, self.count, self.size)

    def of_keys(self, x: Tensor) -> Tensor:
        return self._split(x, self.count, 1)

    def of_bias(self, x: Tensor) -> Tensor:
        if not x.ndim:
            return x
        is_shared = sizes.equal(x.shape[1], 1)
        return self._split(x, sizes.select(is_shared, 1, self.count), sizes.select(is_shared, 1, self.size))

    def _split(self, x: Tensor, count: Size, size: Size) -> Tensor:
        return x if self.size == 1 else views.with_shape(x, (x.shape[0], count, size, *x.shape[2:]))


def _default_scale(depth: Size, dtype: DType) -> Tensor:
    return ew.divide(1, ew.sqrt(ew.cast(scalar(sizes.maximum(depth, 1)), dtype)))


def scaled(x: Tensor, scale: float | None, depth: Size) -> Tensor:
    """`x` times `scale`, which by default is one over the root of `depth`."""
    return ew.multiply(x, _default_scale(depth, x.dtype) if scale is None else scale)


# Masks, for scores of the shape `[batch, heads, queries, keys]`


def hiding(visible: Tensor, dtype: DType, fill: float = -math.inf) -> Tensor:
    """The bias that hides each key that is not `visible`."""
    return ew.where(visible, constant(0, dtype), fill)


def left_by(bias: Tensor, dtype: DType) -> Tensor:
    """Which keys a bias leaves visible. Exporters write the lowest finite number of `dtype` for minus infinity."""
    return ew.bit_not(ew.less_equal(bias, -LARGEST[dtype]))


def within_lengths(shape: Shape, lengths: Tensor) -> Tensor:
    """Whether a key is among the first so many of its sequence. There is one of `lengths` for each in the batch."""
    return ew.less(positions(shape, 3), views.unsqueeze(ew.cast(lengths, int64), [1, 2, 3]))


def first_query_at(shape: Shape, new_keys: Size, lengths: Tensor | None = None) -> Tensor:
    """The position of the first query among the keys: after the past, or so that the last ends each of `lengths`."""
    _, _, queries, keys = shape
    if lengths is None:
        return scalar(keys - new_keys)
    return ew.subtract(views.unsqueeze(ew.cast(lengths, int64), [1, 2, 3]), scalar(queries))


def at_most_ahead(shape: Shape, first_query: Tensor, reach: int) -> Tensor:
    """Whether a key is at most `reach` positions after the query. A causal mask has a `reach` of 0."""
    return ew.less_equal(_distance(shape, first_query), reach)


def at_most_behind(shape: Shape, first_query: Tensor, reach: int) -> Tensor:
    """Whether a key is at most `reach` positions before the query, as in a sliding window."""
    return ew.less_equal(-reach, _distance(shape, first_query))


def _distance(shape: Shape, first_query: Tensor) -> Tensor:
    return ew.subtract(positions(shape, 3), ew.add(positions(shape, 2), first_query))


# Heads and the past


def heads_of(x: Tensor, what: str, heads: int) -> Tensor:
    """From `[batch, length, heads * depth]` to `[batch, length, heads, depth]`."""
    batch, length, width = ranked(x, what, 3)
    positive(heads, f"the number of heads of {what}")
    require(sizes.equal(width % heads, 0), f"{what} ", x.shape, f" does not divide into {heads} heads")
    return views.with_shape(x, (batch, length, heads, width // heads))


def split_heads(x: Tensor, what: str, heads: int) -> Tensor:
    """From `[batch, length, heads * depth]` to `[batch, heads, length, depth]`."""
    return views.move_axis(heads_of(x, what, heads), 2, 1)


def join_heads(x: Tensor) -> Tensor:
    """The inverse of `split_heads`."""
    batch, heads, length, depth = x.shape
    if isinstance(x.op, Reshape) and isinstance(x.inputs[0].op, Attention):
        grouped = x.inputs[0]
        if grouped.shape[0] == batch and grouped.shape[-2:] == (length, depth):
            # A kernel can store its result transposed, but only if no reshape comes between.
            x = grouped
    return views.with_shape(views.move_axis(x, -2, 1), (batch, length, heads * depth))


def after_past(k: Tensor, v: Tensor, past_k: Tensor | None, past_v: Tensor | None) -> tuple[Tensor, Tensor]:
    """All the keys and values, by head."""
    v = shaped(v, "the value, by head,", *k.shape[:3], None)
    if past_k is None and past_v is None:
        return k, v
    if past_k is None or past_v is None:
        raise ModelError("past_key and past_value must be given together")
    past_k = shaped(past_k, "past_key", *k.shape[:2], None, k.shape[3])
    past_v = shaped(past_v, "past_value", *past_k.shape[:3], v.shape[3])
    return views.concat([past_k, k], 2), views.concat([past_v, v], 2)
