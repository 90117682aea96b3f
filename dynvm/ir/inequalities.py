"""Proves that a polynomial over symbols is not negative, from others that are not. Each is called a *margin*.

The method is Fourier-Motzkin elimination, newest symbol first, with a budget. The integers here never wrap.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from dynvm.ir import sizes
from dynvm.ir.sizes import Size, SizeExpr, Symbol

_STEPS = 80  # that one proof may take
_MOST_KEPT = 12  # margins for one symbol


class Inequalities:
    """What is known at one point of a program. A margin is filed under its newest symbol, and is linear in that."""

    def __init__(self, inherited: Inequalities | None = None) -> None:
        self._margins: dict[Symbol, tuple[Size, ...]] = dict(inherited._margins) if inherited else {}
        self._cases: dict[Symbol, tuple[Size, ...]] = dict(inherited._cases) if inherited else {}

    def assume(self, *margins: Size) -> None:
        pending = list(margins)
        for margin in itertools.islice(pending, _STEPS):
            margin = _tightened(margin)
            if isinstance(margin, int) or margin.lo >= 0:
                continue
            symbol = _newest(margin)
            slope, known = _slope(margin, symbol), self._margins.get(symbol, ())
            gaps = [margin - other for other in known]
            if slope is None or any(isinstance(gap, int) and gap >= 0 for gap in gaps):
                continue
            kept = [other for other, gap in zip(known, gaps) if not isinstance(gap, int)]
            self._margins[symbol] = (*kept[: _MOST_KEPT - 1], margin)
            pending += _positive_factors(margin)
            # A lower and an upper bound say something of the older symbols too: `0 <= i < n` shows that `n > 0`.
            for other in (*kept, symbol - symbol.lo):
                opposite = _slope(other, symbol)
                if isinstance(slope, int) and isinstance(opposite, int) and slope * opposite < 0:
                    pending.append(abs(opposite) * margin + abs(slope) * other)

    def assume_one_of(self, symbol: Symbol, *cases: Size) -> None:
        """Take it that `symbol` equals one of `cases`, which are older than it."""
        self._cases[symbol] = cases

    def proves(self, margin: Size) -> bool:
        """Whether `margin >= 0`. False means only that no proof was found."""
        return self._proves(margin, iter(range(1, _STEPS)))

    def _proves(self, margin: Size, budget: Iterator[int]) -> bool:
        margin = _tightened(margin)
        lowest, highest = sizes.bounds(margin)
        if lowest >= 0:
            return True
        if isinstance(margin, int) or highest < 0 or not next(budget, 0):
            return False
        symbol = _newest(margin)
        if (slope := _slope(margin, symbol)) is None:
            return False
        for known in (*self._margins.get(symbol, ()), symbol - symbol.lo, symbol.hi - symbol):
            if (rest := self._reduced(margin, slope, known, _slope(known, symbol), budget)) is not None:
                if self._proves(rest, budget):
                    return True
        cases = self._cases.get(symbol, ())
        return bool(cases) and all(self._proves(margin + slope * (case - symbol), budget) for case in cases)

    def _reduced(self, margin: Size, slope: Size, known: Size, by: Size | None, budget: Iterator[int]) -> Size | None:
        """What is left to prove once `known` has cancelled a symbol, whose factors in the two are `slope` and `by`."""
        if by is None or by == 0:
            return None
        if isinstance(slope, int) and not isinstance(by, int):
            # Among integers, `margin >= 0` is the same as `scale * margin > -scale` for any positive scale.
            scale = by if slope > 0 else -by
            return scale * margin + scale - 1 - abs(slope) * known if self._proves(scale - 1, budget) else None
        scale = abs(by) if isinstance(by, int) else 1
        multiple = scale * slope // by
        cancels = multiple * by == scale * slope
        return scale * margin - multiple * known if cancels and self._proves(multiple, budget) else None


def _positive_factors(margin: Size) -> list[Size]:
    """If `margin` says that a product of natural numbers is positive, the margins that say so of each."""
    terms = sizes.terms_of(margin)
    if terms.pop((), 0) >= 0 or len(terms) != 1:
        return []
    ((monomial, factor),) = terms.items()
    return [atom - 1 for atom in monomial] if factor > 0 and all(atom.lo >= 0 for atom in monomial) else []


def _newest(margin: SizeExpr) -> Symbol:
    return max(margin.symbols, key=sizes.order)


def _slope(margin: Size, symbol: Symbol) -> Size | None:
    """What multiplies `symbol` in `margin`, or None if it is not linear in that."""
    slope: Size = 0
    for monomial, factor in sizes.terms_of(margin).items():
        if monomial.count(symbol) > 1:
            return None
        if symbol in monomial:
            slope = slope + factor * sizes.product(atom for atom in monomial if atom is not symbol)
    return slope


def _tightened(margin: Size) -> Size:
    """`margin` without a common factor. Among integers, `2 * i - 1 >= 0` means that `i - 1 >= 0`."""
    common = math.gcd(*(factor for monomial, factor in sizes.terms_of(margin).items() if monomial))
    return margin // common if common > 1 else margin
