"""What an entry's inputs must satisfy, in the model's own terms: simplified, solved and without repeats.

Axes of different inputs that the model gives one name are taken to be equal here, as whoever named them meant. The
compiled code does not rely on that, and also accepts whatever else broadcasting allows.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from dynvm.bytecode.analysis import Analysis, Variable, analysis_of
from dynvm.bytecode.program import Program
from dynvm.bytecode.solving import Solution, solve
from dynvm.ir import sizes
from dynvm.ir.size_text import parse_size
from dynvm.ir.sizes import Apply, Size, Symbol

_NO_NAMES = ("size", "?", "None", "unk", "dynamic", "-1")  # what is written for a size that has none
_LONGEST_HINT = 240


@attrs.frozen
class Requirement:
    text: str
    conditions: tuple[Size, ...]  # that it sums up
    origins: tuple[str, ...]


class Requirements:
    """`symbols` has, for each variable's name, the symbol that stands for it and for those taken to be equal."""

    def __init__(self, found: Analysis) -> None:
        self.variables = found.variables
        own = {each.name: Symbol(each.name, each.lo, each.hi) for each in found.variables}
        self.conditions = [(parse_size(each.holds or "1", own), each.origin) for each in found.conditions]
        self.own, self.symbols = own, dict(own)
        for holds, _ in self.conditions:
            for part in _conjuncts(holds):
                if isinstance(part, Apply) and part.function == "eq" and all(isinstance(x, Symbol) for x in part.args):
                    self._merge([symbol.name for symbol in part.symbols], same_label=True)
        namesakes = defaultdict(list)
        for each in found.variables:
            if each.axis is not None and each.label not in _NO_NAMES:
                namesakes[each.label].append(each)
        for group in namesakes.values():
            if len({each.input for each in group}) == len(group):
                self._merge([each.name for each in group])
        # Counting from its least value makes each term positive, and so lets bounds decide `2 * n * n - n > 0`.
        self._shifted: dict[Symbol, Size] = {}
        self._unshifted: dict[Symbol, Size] = {}
        self._names = _Names(self.symbols)
        self.rows = self._solved()

    def _merge(self, names: list[str], same_label: bool = False) -> None:
        """Unless the model then cannot work, which shows that its names are wrong."""
        old = {self.symbols[name] for name in names}
        if len(old) == 1 or (same_label and len({each.label for each in self.variables if each.name in names}) > 1):
            return
        first = min(old, key=sizes.order)
        symbols = {name: first if symbol in old else symbol for name, symbol in self.symbols.items()}
        values = {self.own[name]: symbol for name, symbol in symbols.items()}
        if all(sizes.substitute(holds, values) != 0 for holds, _ in self.conditions):
            self.symbols = symbols

    def _solved(self) -> list[Requirement]:
        values, parts = {self.own[name]: symbol for name, symbol in self.symbols.items()}, defaultdict(list)
        for holds, origin in self.conditions:
            for part in _conjuncts(sizes.substitute(holds, values)):
                parts[part].append(origin)
        rows, left = [], dict(parts)
        for symbol in dict.fromkeys(self.symbols.values()):
            alone = [part for part in left if sizes.symbols_of([part]) == {symbol}]
            solution: Solution | None = solve(alone, symbol) if alone else None
            if solution is None:
                continue
            origins = [origin for part in alone for origin in left.pop(part)]
            if text := solution.text(symbol):
                rows.append(Requirement(text, tuple(alone), tuple(dict.fromkeys(filter(None, origins)))))
            if hull := solution.hull:
                least = max(hull[0], 0)
                excess = Symbol("excess", hull[0] - least, hull[1] - least)
                self._shifted[symbol] = hull[0] if hull[0] == hull[1] else least + excess
                self._unshifted[excess] = Symbol(symbol.name, *hull) - least
        seen: set[Size] = {1}
        for part, origins in left.items():
            if (simpler := self._narrowed(part)) not in seen:
                seen.add(simpler)
                rows.append(Requirement(as_words(simpler), (part,), tuple(dict.fromkeys(filter(None, origins)))))
        return rows

    def simplified(self, text: str) -> Size:
        """A size as it is for inputs that meet the requirements. Names other than the variables' stay as they are."""
        return self._narrowed(parse_size(text, self._names))

    def _narrowed(self, size: Size) -> Size:
        return sizes.substitute(sizes.substitute(size, self._shifted), self._unshifted)

    def unmet(self, values: Mapping[str, int]) -> list[str]:
        """Why the variables cannot have these values, if they cannot. Some may be missing."""
        given = {self.own[name]: value for name, value in values.items()}
        if all(sizes.substitute(holds, given) != 0 for holds, _ in self.conditions):
            return []
        shared: dict[Symbol, dict[int, Variable]] = defaultdict(dict)
        for each in self.variables:
            if each.name in values:
                shared[self.symbols[each.name]].setdefault(values[each.name], each)
        if differing := [(symbol, found) for symbol, found in shared.items() if len(found) > 1]:
            return [
                f"{symbol.name} is " + " but ".join(f"{value} in {each.input!r}" for value, each in found.items())
                for symbol, found in differing
            ]
        known, reasons = {symbol: next(iter(found)) for symbol, found in shared.items()}, []
        for row in self.rows:
            if any(sizes.substitute(each, known) == 0 for each in row.conditions):
                involved = sorted(sizes.symbols_of(row.conditions) & known.keys(), key=sizes.order)
                actual = " and ".join(f"{symbol.name} is {known[symbol]}" for symbol in involved)
                reasons.append(f"the inputs must satisfy {row.text}" + f", but {actual}" * bool(actual))
        return reasons


class _Names(dict[str, Size]):
    def __missing__(self, name: str) -> Size:
        return self.setdefault(name, Symbol(name, -sizes.MAX_VALUE, sizes.MAX_VALUE))


requirements_of = functools.lru_cache(8)(Requirements)


def values_in(found: Analysis, feed: Mapping[str, Any]) -> dict[str, int]:
    """Those of the variables that are in the arrays and integers of a feed."""
    values = {}
    for each in found.variables:
        given = feed.get(each.input)
        if isinstance(given, list):  # a table, whose last row is the input's own
            values[each.name] = given[-1][1] if each.element is not None else len(given[-1]) - 2
        elif given is not None and each.axis is not None:
            values[each.name] = given.shape[each.axis]
        elif type(given) is np.ndarray and each.element is not None:  # An array on a GPU is of a subclass.
            values[each.name] = max(each.lo, min(int(given.flat[each.element]), each.hi))
    return values


def hint(program: Program, entry: str, pc: int, feed: Mapping[str, Any]) -> str:
    """Lines for the error of the check at `pc`, if that is one on the inputs."""
    found = analysis_of(program, entry)
    if all(each.pc != pc for each in found.conditions):
        return ""
    reasons = requirements_of(found).unmet(values_in(found, feed))
    return "".join(f"\n  hint: {reason}" for reason in reasons[:3] if len(reason) <= _LONGEST_HINT)


def _conjuncts(condition: Size) -> Iterator[Size]:
    """Conditions that together say the same."""
    if isinstance(condition, int):
        yield from () if condition else (0,)
    elif _applies(condition, "min"):
        for part in sizes.operands("min", condition):
            yield from _conjuncts(sizes.less_equal(1, part))
    elif _applies(1 - condition, "max"):
        for part in sizes.operands("max", 1 - condition):
            yield from _conjuncts(sizes.less_equal(part, 0))
    elif _applies(negated := 1 - condition, "eq") and len(factors := _factors(*sizes.operands("eq", negated))) > 1:
        for factor in factors:
            yield from _conjuncts(sizes.truth(factor))
    else:
        yield condition


def _factors(a: Size, b: Size) -> tuple[Size, ...]:
    """Those of `a - b`, if it is a single product."""
    terms = sizes.terms_of(a - b)
    return next(iter(terms)) if len(terms) == 1 else ()


def _applies(size: Size, function: str) -> bool:
    return isinstance(size, Apply) and size.function == function


def as_words(condition: Size, inside: bool = False) -> str:
    """A condition with `and`, `or`, `!=` and `<`, which the canonical form spells with arithmetic."""
    if isinstance(condition, int):
        return "true" if condition else "false"
    for size, negated in (condition, False), (1 - condition, True):
        if not isinstance(size, Apply):
            continue
        if size.function in ("min", "max") and all(0 <= lo <= hi <= 1 for lo, hi in map(sizes.bounds, size.args)):
            word = " and " if (size.function == "min") != negated else " or "
            text = word.join(as_words(1 - part if negated else part, True) for part in size.args)
            return f"({text})" if inside else text
        if size.function == "eq":
            return f" {'!=' if negated else '=='} ".join(map(as_text, size.args))
        if size.function == "le":
            a, b = (size.args[1] + 1, size.args[0]) if negated else size.args
            common = min(sizes.terms_of(side).get((), 0) for side in (a, b))
            a, b = a - common, b - common
            if isinstance(a, int):
                return f"{as_text(b)} >= {a}"
            strict = sizes.terms_of(a).get(()) == 1
            return f"{as_text(a - 1)} < {as_text(b)}" if strict else f"{as_text(a)} <= {as_text(b)}"
    return f"{as_text(condition)} != 0"


def as_text(size: Size) -> str:
    text = sizes.format_size(size)
    return text[1:-1] if _applies(size, "floordiv") else text
