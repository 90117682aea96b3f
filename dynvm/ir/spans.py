"""Interval arithmetic on sizes: the least and the most that one can be, given as much for some of its symbols.

Both ends are sizes themselves, over the ends of the symbols. Where each symbol's two ends are equal, so are a size's.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from dynvm.ir import sizes
from dynvm.ir.sizes import Apply, Size, SizeExpr, Symbol

_SATURATED = 1 << 28  # A product of two of these leaves room to add many.


class Span(NamedTuple):
    least: Size
    most: Size


class Spans:
    """If `saturating`, huge factors count as merely large, so that a size can be compared and never overflows."""

    def __init__(self, known: Mapping[Symbol, Span], saturating: bool = False) -> None:
        self._symbols, self._saturating = frozenset(known), saturating
        self._found: dict[SizeExpr, Span] = dict(known.items())

    def most(self, size: Size) -> Size:
        return self.of(size).most

    def of(self, size: Size) -> Span:
        if isinstance(size, int) or size.symbols.isdisjoint(self._symbols):
            return Span(size, size)
        if size not in self._found:
            least, most = self._applied(size) if isinstance(size, Apply) else self._polynomial(size)
            # The arithmetic forgets that a symbol has one value throughout, and so may lose a sign that is known.
            self._found[size] = Span(sizes.maximum(least, 0) if size.lo >= 0 else least, most)
        return self._found[size]

    def _polynomial(self, size: SizeExpr) -> Span:
        terms = [
            functools.reduce(self._product, map(self.of, monomial), Span(factor, factor))
            for monomial, factor in sizes.terms_of(size).items()
        ]
        return Span(sum(term.least for term in terms), sum(term.most for term in terms))

    def _product(self, a: Span, b: Span) -> Span:
        if self._saturating:
            a, b = Span(*map(_saturated, a)), Span(*map(_saturated, b))
        if _is_natural(a) and _is_natural(b):
            return Span(a.least * b.least, a.most * b.most)
        if isinstance(a.least, int) and a.least == a.most:
            ends = a.least * b.least, a.least * b.most
            return Span(*ends) if a.least >= 0 else Span(*reversed(ends))
        return _hull(*(x * y for x in a for y in b))

    def _applied(self, size: Apply) -> Span:
        args = list(map(self.of, size.args))
        match size.function:
            case "min" | "max":
                function = sizes.FUNCTIONS[size.function]
                return Span(function(*(arg.least for arg in args)), function(*(arg.most for arg in args)))
            case "le":
                return _less_equal(*args)
            case "eq":
                return _equal(*args)
            case "select":
                return _select(*args)
            case "floordiv":
                return _quotient(*args)
        assert size.function == "broadcast"
        return functools.reduce(lambda total, arg: _select(_equal(total, Span(1, 1)), arg, total), args)


def _saturated(size: Size) -> Size:
    return sizes.maximum(sizes.minimum(size, _SATURATED), -_SATURATED)


def _is_natural(span: Span) -> bool:
    return sizes.bounds(span.least)[0] >= 0


def _hull(*values: Size) -> Span:
    return Span(sizes.minimum(*values), sizes.maximum(*values))


def _less_equal(a: Span, b: Span) -> Span:
    return Span(sizes.less_equal(a.most, b.least), sizes.less_equal(a.least, b.most))


def _equal(a: Span, b: Span) -> Span:
    return Span(*map(sizes.minimum, _less_equal(a, b), _less_equal(b, a)))


def _select(condition: Span, a: Span, b: Span) -> Span:
    def pick(first: Size, either: Size, second: Size) -> Size:
        return sizes.select(condition.least, first, sizes.select(condition.most, either, second))

    least = pick(a.least, sizes.minimum(a.least, b.least), b.least)
    return Span(least, pick(a.most, sizes.maximum(a.most, b.most), b.most))


def _quotient(a: Span, b: Span) -> Span:
    """Division by zero gives 0, in the VM and in kernels alike."""
    if sizes.bounds(b.least)[0] > 0 and _is_natural(a):
        return Span(a.least // b.most, a.most // b.least)
    # The quotient is at an extreme where the divisor is, or else where that is nearest to zero.
    near_zero = (sizes.maximum(b.least, sizes.minimum(b.most, divisor)) for divisor in (-1, 0, 1))
    divisors = {b.least, b.most, *near_zero}
    return _hull(*(sizes.floordiv(x, divisor) for x in a for divisor in sorted(divisors, key=sizes.order)))
