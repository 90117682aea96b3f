"""Winograd's transforms for three taps along one axis, in integers, where they are exact.

The points are 0, 1, -1, then 2 and -2 if there are six, and infinity. Interpolating from them needs divisions, which
usually go into the filters. Here the transform of the products is scaled instead, until its factors are whole, and the
outputs are divided by that `scale` at the very end.

In two dimensions the transforms magnify a pixel at most 100 times, and a weight 49 times. So a difference of two bytes
still fits in int16. Sums of products may wrap, which does no harm: all of this is arithmetic modulo 2**32.
"""

from collections.abc import Sequence

from dynvm.ir.dtypes import int32
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Operator
from dynvm.ops.primitive import operator

TAPS = 3


@operator
class ExactAxis(Operator):
    """The transforms with 4 or 6 `points`. It is an `Operator` only so that IR text can hold it."""

    points: int

    @property
    def outputs(self) -> int:
        return self.points - TAPS + 1

    @property
    def scale(self) -> int:
        """How many times too large the results of `transform_products` are."""
        return 2 if self.points == 4 else 24

    def transform_filter(self, weights: Sequence[Expr]) -> list[Expr]:
        """The value at each point of the polynomial that has these coefficients."""
        first, middle, last = weights
        between = []
        for point in range(1, self.points // 2):
            even = first + last * point**2
            odd = middle * point
            between += [even + odd, even - odd]
        return [first, *between, last]

    def transform_image(self, pixels: Sequence[Expr]) -> list[Expr]:
        if self.points == 4:
            a, b, c, d = pixels
            return [a - c, b + c, c - b, d - b]
        a, b, c, d, e, f = pixels
        even_at_one, odd_at_one = e - 4 * c, d - 4 * b
        even_at_two, half_odd_at_two = e - c, d - b
        odd_at_two = 2 * half_odd_at_two
        return [
            4 * (a - c) + even_at_two,
            even_at_one + odd_at_one,
            even_at_one - odd_at_one,
            even_at_two + odd_at_two,
            even_at_two - odd_at_two,
            f - d - 2 * odd_at_two,
        ]

    def transform_products(self, products: Sequence[Expr]) -> list[Expr]:
        """The outputs, times `scale`."""
        at_zero, at_one, at_minus_one, *others, at_infinity = products
        sum_at_one, difference_at_one = at_one + at_minus_one, at_one - at_minus_one
        if self.points == 4:
            return [2 * at_zero + sum_at_one, difference_at_one + 2 * at_infinity]
        at_two, at_minus_two = others
        sum_at_two, difference_at_two = at_two + at_minus_two, at_two - at_minus_two
        return [
            6 * at_zero - 4 * sum_at_one + sum_at_two,
            2 * difference_at_two - 4 * difference_at_one,
            4 * (sum_at_two - sum_at_one),
            8 * difference_at_two - 4 * difference_at_one + 24 * at_infinity,
        ]

    # Undoing the scale of both axes

    @property
    def lost_bits(self) -> int:
        """How many factors of 2 that scale has. As many of an output's top bits are lost when it wraps."""
        scale = self.scale**2
        return (scale & -scale).bit_length() - 1

    @property
    def largest_output(self) -> int:
        """The greatest magnitude that is sure to be exact."""
        return (1 << (int32.bits - 1 - self.lost_bits)) - 1

    def finish_products(self, products: Sequence[Expr]) -> list[Expr]:
        """`transform_products` along the second axis, and then the division, by a modular inverse and a shift."""
        odd_factor = self.scale**2 >> self.lost_bits
        inverse = pow(odd_factor, -1, 1 << int32.bits)
        return [(output * inverse) >> self.lost_bits for output in self.transform_products(products)]
