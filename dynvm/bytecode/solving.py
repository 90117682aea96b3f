"""Finds exactly which values of one integer meet some conditions.

Conditions with `//` repeat with the period of their divisors. So each remainder is taken on its own, and its range of
quotients is split until the bounds of the conditions decide each piece. Nothing is inferred from samples.
"""

import math
from collections.abc import Iterable

import attrs

from dynvm.ir import sizes
from dynvm.ir.sizes import Apply, Size, Symbol

_LONGEST_PERIOD = 1024
_MOST_PIECES = 6000
_MOST_LISTED = 1 << 16  # values that are gone through one by one, before the pattern sets in

Runs = tuple[tuple[int, int], ...]  # each from its first to its last


@attrs.frozen
class Solution:
    """The values in `runs`, and those in `span` whose remainder by `period` is in `remainders`."""

    runs: Runs
    span: tuple[int, int] | None = None
    period: int = 1
    remainders: Runs = ()

    @property
    def hull(self) -> tuple[int, int] | None:
        ends = [end for run in (*self.runs, *filter(None, [self.span])) for end in run]
        return (min(ends), max(ends)) if ends else None

    def text(self, symbol: Symbol) -> str:
        """Empty if every value will do."""
        name = symbol.name

        def between(lo: int, hi: int) -> str:
            if lo == hi:
                return f"{name} == {lo}"
            if hi > symbol.hi - self.period:
                return f"{name} >= {lo}" if lo > symbol.lo else ""
            return f"{lo} <= {name} <= {hi}" if lo > symbol.lo else f"{name} <= {hi}"

        options = [between(*run) for run in self.runs]
        if self.span:
            listed = ", ".join(str(lo) if lo == hi else f"{lo}..{hi}" for lo, hi in self.remainders)
            pattern = f"{name} % {self.period} " + (f"== {listed}" if listed.isdigit() else f"in {{{listed}}}")
            both = " and ".join(filter(None, [between(*self.span), pattern]))
            options.append(f"({both})" if options and both != pattern else both)
        elif len(self.runs) == 2 and self.hull == (symbol.lo, symbol.hi) and self.runs[0][1] + 2 == self.runs[1][0]:
            return f"{name} != {self.runs[0][1] + 1}"
        return " or ".join(options) if options else f"no value of {name} works"


def solve(conditions: list[Size], symbol: Symbol) -> Solution | None:
    """None if the conditions are too intricate."""
    periods: dict[Size, int] = {}
    period, budget = math.lcm(*(_period(each, periods) for each in conditions)), _MOST_PIECES
    if period > _LONGEST_PERIOD:
        return None
    found: list[Runs] = []  # for each remainder, the quotients
    for remainder in range(period):
        pieces, good = [(-((remainder - symbol.lo) // period), (symbol.hi - remainder) // period, conditions)], []
        while pieces:
            lo, hi, undecided = pieces.pop()
            budget -= 1
            if budget < 0:
                return None
            if lo > hi:
                continue
            value = {symbol: period * (lo if lo == hi else lo + Symbol("q", 0, hi - lo)) + remainder}
            memo: dict[sizes.SizeExpr, Size] = {}
            results = [sizes.substitute(each, value, memo) for each in undecided]
            if 0 in results:
                continue
            if undecided := [each for each, result in zip(undecided, results) if not isinstance(result, int)]:
                # What is undecided is usually near 0.
                middle = -1 if lo < 0 <= hi else min((lo + hi) // 2, 2 * lo) if lo >= 0 else max((lo + hi) // 2, 2 * hi)
                middle = min(middle, hi - 1)
                pieces += [(middle + 1, hi, undecided), (lo, middle, undecided)]
            else:
                good.append((lo, hi))
        found.append(_joined(good))
    return _pattern([tuple((period * a + r, period * b + r) for a, b in runs) for r, runs in enumerate(found)])


def _period(size: Size, known: dict[Size, int]) -> int:
    if size not in known:
        if isinstance(size, Apply):
            divisor = size.args[1] if size.function == "floordiv" and isinstance(size.args[1], int) else 1
            known[size] = math.lcm(*(_period(arg, known) for arg in size.args)) * divisor
        else:
            atoms = (atom for monomial in sizes.terms_of(size) for atom in monomial if atom is not size)
            known[size] = math.lcm(*(_period(atom, known) for atom in atoms))
    return known[size]


def _joined(runs: Iterable[tuple[int, int]]) -> Runs:
    joined: list[tuple[int, int]] = []
    for lo, hi in runs:
        joined.append((joined.pop()[0] if joined and joined[-1][1] + 1 == lo else lo, hi))
    return tuple(joined)


def _pattern(by_remainder: list[Runs]) -> Solution | None:
    """Each run has the values of one remainder, from its first to its last."""
    period, runs = len(by_remainder), [run for own in by_remainder for run in own]
    if period == 1 or not runs:
        return Solution(tuple(runs))
    least, most = min(runs)[0], max(hi for _, hi in runs)
    lasting = [bool(own) and own[-1][1] > most - period for own in by_remainder]
    start = max(
        own[-1][0] - period + 1 if lasts else own[-1][1] + 1 for own, lasts in zip(by_remainder, lasting) if own
    )
    start = next(value for value in range(max(start, least), most + 1) if lasting[value % period])
    if start - least > _MOST_LISTED:
        return None
    end = most + 1 if most - start < period else start  # too few to be called a pattern
    early = [(x, x) for x in range(least, end) if any(lo <= x <= hi for lo, hi in by_remainder[x % period])]
    if end > most:
        return Solution(_joined(early))
    shortest = next(n for n in range(1, period + 1) if lasting[:n] * (period // n) == lasting)
    if shortest == 1:
        return Solution(_joined([*early, (start, most)]))
    remainders = _joined((r, r) for r in range(shortest) if lasting[r])
    return Solution(_joined(early), (start, most), shortest, remainders)
