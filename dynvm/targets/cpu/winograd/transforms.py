"""Winograd's three transforms along one axis: of the filters, of the image, and of their products back to outputs.

Values at the points are always in one order: at 0, at each positive point and then its negative, and at infinity.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from dynvm.ir import exprs
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Operator
from dynvm.ops.primitive import operator

# For each number of points, the positive ones. These keep the errors least, and are exact in binary.
_POSITIVE_POINTS = {
    4: (Fraction(1),),
    6: (Fraction(5, 8), Fraction(3, 2)),
    8: (Fraction(1, 2), Fraction(1), Fraction(2)),
}


@operator
class Axis(Operator):
    """The transforms along one axis. It is an `Operator` only so that IR text can hold it."""

    points: int
    taps: int

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    def filter_matrix(self) -> np.ndarray:
        """The matrix `[points, taps]` that transforms a filter. It holds all the divisions of the interpolation."""
        finite = _finite_points(self.points)
        rows = []
        for point in finite:
            denominator = math.prod(point - other for other in finite if other != point)
            rows.append([float(point**power / denominator) for power in range(self.taps)])
        at_infinity = [0.0] * (self.taps - 1) + [1.0]
        return np.array([*rows, at_infinity], np.float64)

    def transform_image(self, pixels: Sequence[Expr]) -> list[Expr]:
        """The value at each point. A point and its negative share their even and odd parts, which halves the work."""
        at_zero, *between, at_infinity = _image_matrix(self.points)
        values = [_weighted_sum(at_zero, pixels)]
        for row in between[::2]:
            even = _weighted_sum(row[0::2], pixels[0::2])
            odd = _weighted_sum(row[1::2], pixels[1::2])
            values += [even + odd, even - odd]
        return [*values, _weighted_sum(at_infinity, pixels)]

    def transform_products(self, products: Sequence[Expr]) -> list[Expr]:
        """The outputs. Output `n` weighs each product by its point to the power `n`."""
        at_zero, *between, at_infinity = products
        pairs = list(zip(between[0::2], between[1::2]))
        sums = [positive + negative for positive, negative in pairs]
        differences = [positive - negative for positive, negative in pairs]
        outputs = []
        for n in range(self.outputs):
            zero_factor = 1.0 if n == 0 else 0.0
            infinity_factor = 1.0 if n == self.outputs - 1 else 0.0
            powers = [float(point**n) for point in _POSITIVE_POINTS[self.points]]
            paired = sums if n % 2 == 0 else differences
            outputs.append(_weighted_sum([zero_factor, infinity_factor, *powers], [at_zero, at_infinity, *paired]))
        return outputs


def _finite_points(points: int) -> list[Fraction]:
    return [Fraction(0), *(sign * point for point in _POSITIVE_POINTS[points] for sign in (1, -1))]


@functools.cache
def _image_matrix(points: int) -> list[list[float]]:
    """For each point, the coefficients of the polynomial that is zero at all the other finite ones."""
    finite = _finite_points(points)
    rows = []
    for point in (*finite, math.inf):
        roots = [float(other) for other in finite if other != point]
        coefficients = [float(each) for each in np.poly(roots)[::-1]]  # the constant one first
        rows.append(coefficients + [0.0] * (points - len(coefficients)))
    return rows


def _weighted_sum(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = [(factor, value) for factor, value in zip(factors, values) if factor != 0]
    # Starting with a factor of 1, if there is one, saves a multiplication.
    terms.sort(key=lambda term: term[0] != 1)
    factor, value = terms[0]
    total = value if factor == 1 else value * factor
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else exprs.op("fma", value, factor, total)
    return total
