"""Rotary position embedding, which turns pairs of a head's elements by angles that depend on the position."""

import math

from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, float64
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, views
from dynvm.ops.attention import heads_of
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.composite import CompositeOp
from dynvm.ops.creation import positions
from dynvm.ops.operands import ranked, shaped, stretchable, widened
from dynvm.ops.primitive import common_dtype, operator
from dynvm.shape_funcs.symbolic import Operand


@operator
class Rotate(CompositeOp):
    """Turn the first `pairs` pairs on the last axis of `x` by the angles of `cos` and `sin`, and leave the rest.

    A pair is two neighbours if `interleaved`, and otherwise an element from each half of the part that turns. The
    pairs are known to fit, and `cos` and `sin` to have that many angles and to broadcast to the other axes of `x`.
    """

    pairs: Size
    interleaved: bool

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("rotary embedding", *inputs, kinds=ew.FLOATS)

    @script
    def shape(self, x: Operand, cos: Operand, sin: Operand) -> Shape:
        return x.shape

    def decompose(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        *outer, depth = x.shape
        last = x.ndim - 1
        turned = 2 * self.pairs
        # The two elements of a pair get an axis of their own, along which the angles are broadcast.
        pair_axis = last + 1 if self.interleaved else last
        paired = (self.pairs, 2) if self.interleaved else (2, self.pairs)
        angles = (self.pairs, 1) if self.interleaved else (1, self.pairs)
        cos = views.with_shape(cos, (*cos.shape[:-1], *angles))
        sin = views.with_shape(sin, (*sin.shape[:-1], *angles))
        by_pair = views.with_shape(views.narrow(x, last, 0, turned), (*outer, *paired))
        real, imaginary = views.split(by_pair, pair_axis, [1, 1])
        new_real = ew.subtract(ew.multiply(cos, real), ew.multiply(sin, imaginary))
        new_imaginary = ew.add(ew.multiply(sin, real), ew.multiply(cos, imaginary))
        y = views.with_shape(views.concat([new_real, new_imaginary], pair_axis), (*outer, turned))
        if turned == depth:
            return y
        return views.concat([y, views.narrow(x, last, turned, depth - turned)], last)


def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None, interleaved: bool, heads: int, turned: Size
) -> Tensor:
    """Rotate the first `turned` elements of each head, or all of them if that is 0.

    `x` is `[batch, heads, length, depth]` or `[batch, length, heads * depth]`. `cos` and `sin` are tables with a row
    for each position, if there are `position_ids`, and otherwise `[batch, length, turned / 2]`.
    """
    common_dtype("rotary embedding", x, cos, sin, kinds=ew.FLOATS)
    (wide,) = widened(x)
    is_packed = len(ranked(x, "X", 3, 4)) == 3
    by_head = heads_of(wide, "X", heads) if is_packed else wide
    batch = x.shape[0]
    length = x.shape[-2]
    depth = by_head.shape[3]
    turned = turned or depth
    fits = sizes.minimum(sizes.equal(turned % 2, 0), sizes.less_equal(0, turned), sizes.less_equal(turned, depth))
    require(fits, "cannot rotate ", turned, " of a head's ", depth, " elements in pairs")
    half = turned // 2

    def for_each_token(table: Tensor, what: str) -> Tensor:
        if position_ids:
            places = stretchable(position_ids, "position_ids", batch, length)
            table = indexing.take(shaped(table, what, None, half), places, 0)
        table = ew.cast(table, wide.dtype)
        table = stretchable(shaped(table, what, None, None, half), what, batch, length, half)
        return views.unsqueeze(table, [2 if is_packed else 1])

    y = apply(Rotate(half, interleaved), by_head, for_each_token(cos, "cos_cache"), for_each_token(sin, "sin_cache"))
    return ew.cast(views.with_shape(y, x.shape), x.dtype)


def rotate_from(x: Tensor, first: Size, turned: Size, base: float) -> Tensor:
    """Rotate `x[batch, heads, length, depth]`, whose tokens have the positions from `first` on, without tables.

    Pair `i` of the first `turned` elements, which is one from each half of them, turns by `base ** (-2 * i / turned)`
    for each position. The angles are computed in float64, since they grow with the position.
    """
    shape = (1, x.shape[2], turned // 2)
    pair = ew.cast(positions(shape, 2), float64)
    exponent = ew.divide(ew.multiply(pair, -2 * math.log(base)), ew.cast(scalar(turned), float64))
    angles = ew.multiply(ew.cast(ew.add(positions(shape, 1), scalar(first)), float64), ew.exp(exponent))
    cos, sin = (ew.cast(ew.MATH[function](angles), x.dtype) for function in ("cos", "sin"))
    return rotary_embedding(x, cos, sin, None, False, 0, turned)
