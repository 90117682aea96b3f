"""Symbolic sizes: integer expressions over symbols, in a canonical form, with bounds.

A `Size` is an `int` or a `SizeExpr`. Every expression is a polynomial over *atoms* (symbols, and the few functions
that a polynomial cannot express), and equal forms are one object, so `a == b` means "provably equal". A condition
is a size that is 0 or 1. A remainder is written `a - b * (a // b)`, so that splitting an index and joining it again
cancels out. Division by zero gives an unspecified value and never a fault: whoever divides adds the check.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias, TypeGuard, TypeVar, cast, overload

F = TypeVar("F", bound=Callable[..., object])
MAX_DIM = 1 << 48  # no axis is longer; inputs are checked against it
MAX_VALUE = 1 << 61  # integers read from tensors saturate here, so that adding a few cannot overflow


class SizeExpr:
    """A size that is not a constant. It lies in `lo..hi`; `key` orders expressions the same way in every process."""

    __slots__ = ("__weakref__", "cached_expr", "hi", "key", "lo", "symbols", "weight")
    lo: int
    hi: int
    weight: int  # how many atoms it has when written out; the nested ones count for more, so it bounds the depth too
    key: tuple[Any, ...]
    symbols: frozenset[Symbol]
    cached_expr: object  # Only `exprs.as_expr` uses this, so that it gives the same node each time.

    def __add__(self, other: Size) -> Size:
        return _combine(self, other, 1) if is_size(other) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Size) -> Size:
        return _combine(self, other, -1) if is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return _combine(other, self, -1) if is_size(other) else NotImplemented

    def __neg__(self) -> Size:
        return _combine(0, self, -1)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if is_size(other) else NotImplemented

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other) if is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self) if is_size(other) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - other * floordiv(self, other) if is_size(other) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - self * floordiv(other, self) if is_size(other) else NotImplemented

    def __bool__(self) -> bool:
        raise TypeError(f"the value of {self} is not known until run time")

    def __repr__(self) -> str:
        return format_size(self)

    if TYPE_CHECKING:  # hybrid script compares and counts with sizes as with integers

        def __index__(self) -> int: ...
        def __lt__(self, other: Size) -> bool: ...
        def __le__(self, other: Size) -> bool: ...
        def __gt__(self, other: Size) -> bool: ...
        def __ge__(self, other: Size) -> bool: ...
        def __and__(self, other: Size) -> Size: ...
        def __rand__(self, other: Size) -> Size: ...
        def __or__(self, other: Size) -> Size: ...
        def __ror__(self, other: Size) -> Size: ...
        def __xor__(self, other: Size) -> Size: ...
        def __rxor__(self, other: Size) -> Size: ...
        def __lshift__(self, other: Size) -> Size: ...
        def __rlshift__(self, other: Size) -> Size: ...
        def __rshift__(self, other: Size) -> Size: ...
        def __rrshift__(self, other: Size) -> Size: ...


Size: TypeAlias = int | SizeExpr
Shape: TypeAlias = tuple[Size, ...]
Terms: TypeAlias = dict[tuple[SizeExpr, ...], int]


class Symbol(SizeExpr):
    """An integer known only at run time. `upper` is a symbolic bound, as `at_most` gives."""

    __slots__ = ("name", "upper")
    _serial = itertools.count()

    def __init__(self, name: str, lo: int = 0, upper: Size = MAX_DIM) -> None:
        self.name, self.upper = name, upper
        self.lo, self.hi, self.weight = lo, max(lo, bounds(upper)[1]), 1
        self.key = (0, next(self._serial))
        self.symbols = frozenset([self])
        self.cached_expr = None


class Apply(SizeExpr):
    """One of `FUNCTIONS` applied to sizes that do not decide it."""

    __slots__ = ("args", "function")
    function: str
    args: tuple[Size, ...]


class Polynomial(SizeExpr):
    """A sum of products of atoms that is neither a constant nor one bare atom."""

    __slots__ = ("terms",)
    terms: tuple[tuple[tuple[SizeExpr, ...], int], ...]


_interned: weakref.WeakValueDictionary[Hashable, SizeExpr] = weakref.WeakValueDictionary()


def _remembered(function: F) -> F:
    """The compiler asks the same few questions again and again, and sizes never change."""
    return cast(F, functools.lru_cache(1 << 13, typed=True)(function))


def is_size(value: object) -> TypeGuard[Size]:
    return isinstance(value, (int, SizeExpr))


def bounds(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size.lo, size.hi)


def weight(size: Size) -> int:
    return 0 if isinstance(size, int) else size.weight


def symbols_of(sizes: Iterable[Size]) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, SizeExpr)))


def order(size: Size) -> tuple[Any, ...]:
    return (-1, size) if isinstance(size, int) else size.key


def terms_of(size: Size) -> Terms:
    if isinstance(size, Polynomial):
        return dict(size.terms)
    if isinstance(size, int):
        return {(): int(size)} if size else {}
    return {(size,): 1}


class _Monomial(NamedTuple):
    """What a polynomial needs to know of one product of atoms."""

    order: tuple[Any, ...]
    lo: int
    hi: int
    weight: int
    symbols: frozenset[Symbol]


@functools.lru_cache(1 << 13)
def _describe(monomial: tuple[SizeExpr, ...]) -> _Monomial:
    lo = hi = 1
    for atom in monomial:
        corners = lo * atom.lo, lo * atom.hi, hi * atom.lo, hi * atom.hi
        lo, hi = min(corners), max(corners)
    key = len(monomial), *(atom.key for atom in monomial)
    return _Monomial(key, lo, hi, sum(atom.weight for atom in monomial), symbols_of(monomial))


def _polynomial(terms: Terms) -> Size:
    # No two monomials have the same order, so the sort looks at nothing else.
    rows = sorted([(_describe(monomial), monomial, factor) for monomial, factor in terms.items() if factor])
    if not rows:
        return 0
    if len(rows) == 1:
        _, monomial, factor = rows[0]
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    kept = tuple([row[1:] for row in rows])
    if (known := _interned.get(kept)) is not None:
        return known
    lo = hi = total_weight = 0
    key: list[object] = [2]
    symbols: frozenset[Symbol] = frozenset()
    for (its_order, least, most, its_weight, its_symbols), _, factor in rows:
        lo += factor * (least if factor > 0 else most)
        hi += factor * (most if factor > 0 else least)
        total_weight += its_weight
        key.append((its_order, factor))
        if not its_symbols <= symbols:
            symbols |= its_symbols
    made = Polynomial()
    made.terms, made.lo, made.hi, made.weight = kept, lo, hi, total_weight
    made.key, made.symbols, made.cached_expr = tuple(key), symbols, None
    return _interned.setdefault(kept, made)


def _apply(function: str, args: tuple[Size, ...], lo: int, hi: int) -> Size:
    if lo == hi:
        return lo
    if (known := _interned.get((function, args))) is not None:
        return known
    made = Apply()
    # No register holds more. Left alone, the bounds of nested products would grow to millions of digits.
    made.function, made.args, made.lo, made.hi = function, args, min(max(lo, -1 << 63), hi), max(min(hi, 1 << 63), lo)
    made.key = (1, function, *map(order, args))
    made.symbols = symbols_of(args)
    made.cached_expr = None
    made.weight = 1 + sum(map(weight, args)) * 9 // 8
    return _interned.setdefault((function, args), made)


@_remembered
def _combine(a: Size, b: Size, sign: int) -> Size:
    if b == 0:
        return a
    terms = terms_of(a)
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + sign * factor
    return _polynomial(terms)


@_remembered
def _multiply(a: Size, b: Size) -> Size:
    if b == 1:
        return a
    if isinstance(b, int):
        return _polynomial({monomial: factor * b for monomial, factor in terms_of(a).items()})
    terms: Terms = {}
    for (left, x), (right, y) in itertools.product(terms_of(a).items(), terms_of(b).items()):
        monomial = tuple(sorted(left + right, key=order))
        terms[monomial] = terms.get(monomial, 0) + x * y
    return _polynomial(terms)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


# Proving


@_remembered
def provably_le(a: Size, b: Size, effort: int = 6) -> bool:
    """Whether `a <= b` always. False means only that no proof was found."""
    gap = b - a
    if bounds(gap)[0] >= 0:
        return True
    if effort == 0 or bounds(gap)[1] < 0:
        return False
    # Replace the newest atom that has a symbolic bound on the side that matters.
    for monomial, factor in reversed(terms_of(gap).items()):
        for position, atom in enumerate(monomial):
            rest = monomial[:position] + monomial[position + 1 :]
            limits = _upper_bounds(atom) if factor < 0 else _lower_bounds(atom)
            if limits and all(other.lo >= 0 for other in rest):
                weight = factor * product(rest)
                return any(provably_le(0, gap + weight * (limit - atom), effort - 1) for limit in limits)
    return False


@_remembered
def may_wrap(size: Size) -> bool:
    """Whether code that computes `size` in int64 may overflow, so that what is proved of it need not hold."""
    lo, hi = bounds(size)
    return max(-lo, hi) >= 1 << 63 or has_wrapping_operand(size)


def has_wrapping_operand(size: Size) -> bool:
    """The same for a size that is proved to be small: in its sums and products, any overflows cancel out."""
    atoms = {atom for monomial in terms_of(size) for atom in monomial}
    return any(may_wrap(arg) for atom in atoms if isinstance(atom, Apply) for arg in atom.args)


def _upper_bounds(atom: SizeExpr) -> tuple[Size, ...]:
    if isinstance(atom, Symbol):
        return () if isinstance(atom.upper, int) else (atom.upper,)
    assert isinstance(atom, Apply)
    if atom.function == "floordiv" and all(bounds(arg)[0] >= 0 for arg in atom.args):
        return atom.args[:1]
    return atom.args if atom.function == "min" else ()


def _lower_bounds(atom: SizeExpr) -> tuple[Size, ...]:
    return atom.args if isinstance(atom, Apply) and atom.function == "max" else ()


# Division


def _divide_term(monomial: tuple[SizeExpr, ...], by: tuple[SizeExpr, ...]) -> tuple[SizeExpr, ...] | None:
    rest = list(monomial)
    for atom in by:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _long_division(a: Size, b: Size) -> tuple[Size, Size]:
    """Polynomials `q` and `r` with `a == q * b + r`, taking out of `a` every term that `b`'s leading one divides."""
    lead, lead_factor = next(reversed(terms_of(b).items()))
    quotient: Size = 0
    while True:
        for monomial, factor in reversed(terms_of(a).items()):
            if factor % lead_factor == 0 and (rest := _divide_term(monomial, lead)) is not None:
                step = _polynomial({rest: factor // lead_factor})
                quotient, a = quotient + step, a - step * b
                break
        else:
            return quotient, a


@_remembered
def floordiv(a: Size, b: Size) -> Size:
    if b == 0:
        return 0
    if isinstance(b, int):
        if isinstance(a, int):
            return a // b
        return floordiv(-a, -b) if b < 0 else _divide_by_constant(a, b)
    quotient, rest = _long_division(a, b)
    if rest == 0 or (provably_le(0, rest) and provably_le(rest, b - 1)):
        return quotient
    if len(terms_of(b)) > 1:
        quotient, rest = 0, a
    lo, hi = bounds(rest)
    reach = max(-lo, hi)
    return quotient + _apply("floordiv", (rest, b), 0 if lo >= 0 and b.lo >= 0 else -reach, reach)


def _divide_by_constant(a: SizeExpr, b: int) -> Size:
    terms = terms_of(a)
    whole, offset = divmod(terms.pop((), 0), b)
    quotient = _polynomial({m: c // b for m, c in terms.items() if c % b == 0}) + whole
    terms = {m: c for m, c in terms.items() if c % b}
    common = math.gcd(b, *terms.values())
    rest, b, offset = _polynomial({m: c // common for m, c in terms.items()}), b // common, offset // common
    if isinstance(rest, Apply) and rest.function == "floordiv" and isinstance(inner := rest.args[1], int):
        if inner * b <= MAX_DIM:  # or a long chain of divisions would overflow
            return quotient + floordiv(rest.args[0] + offset * inner, inner * b)
    lo, hi = bounds(rest + offset)
    return quotient + _apply("floordiv", (rest + offset, b), lo // b, hi // b)


@overload
def ceildiv(a: int, b: int) -> int: ...
@overload
def ceildiv(a: Size, b: Size) -> Size: ...
@overload
def ceildiv(a: SupportsIndex, b: SupportsIndex) -> Any: ...
def ceildiv(a: Any, b: Any) -> Any:
    """The quotient rounded up, of integers, sizes or a kernel's expressions."""
    return (a + b - 1) // b


# The other functions


def operands(function: str, size: Size) -> tuple[Size, ...]:
    """The arguments of `size` if it applies `function`, or else `size` alone."""
    return size.args if isinstance(size, Apply) and size.function == function else (size,)


def _extreme(
    function: str, sizes: tuple[Size, ...], beats: Callable[[Size, Size], bool], pick: Callable[[Iterable[int]], int]
) -> Size:
    kept: list[Size] = []
    for size in sorted({arg for given in sizes for arg in operands(function, given)}, key=order):
        if not any(beats(other, size) for other in kept):
            kept = [other for other in kept if not beats(size, other)] + [size]
    if len(kept) == 1:
        return kept[0]
    return _apply(function, tuple(kept), pick(bounds(s)[0] for s in kept), pick(bounds(s)[1] for s in kept))


@_remembered
def minimum(*sizes: Size) -> Size:
    """The least; of conditions, whether all hold."""
    return _extreme("min", sizes, provably_le, min)


@_remembered
def maximum(*sizes: Size) -> Size:
    """The greatest; of conditions, whether any holds."""
    return _extreme("max", sizes, lambda a, b: provably_le(b, a), max)


def _sides(difference: Size) -> tuple[Size, Size]:
    """Two sizes without negative terms, the first less the second being `difference`."""
    left = _polynomial({m: c for m, c in terms_of(difference).items() if c > 0})
    return left, left - difference


@_remembered
def less_equal(a: Size, b: Size) -> Size:
    if provably_le(a, b):
        return 1
    if provably_le(b + 1, a):
        return 0
    if bounds(b - a) == (-1, 0):  # as in `1 <= condition`, which must stay that condition for facts to be learnt
        return b - a + 1
    if next(reversed(terms_of(b - a).values())) < 0:  # so that a condition and its negation share one atom
        return 1 - _apply("le", _sides(b + 1 - a), 0, 1)
    return _apply("le", _sides(a - b), 0, 1)


def less(a: Size, b: Size) -> Size:
    return less_equal(a + 1, b)


@_remembered
def equal(a: Size, b: Size) -> Size:
    gap = a - b
    if isinstance(gap, int):
        return int(gap == 0)
    terms = terms_of(gap)
    common = math.gcd(*(c for m, c in terms.items() if m)) * (1 if next(reversed(terms.values())) > 0 else -1)
    if terms.get((), 0) % common or provably_le(1, gap) or provably_le(gap, -1):
        return 0
    gap = _polynomial({m: c // common for m, c in terms.items()})
    if bounds(gap) == (0, 1):
        return 1 - gap
    if bounds(gap) == (-1, 0):
        return gap + 1
    return _apply("eq", _sides(gap), 0, 1)


def truth(size: Size) -> Size:
    """The condition that `size` is not zero."""
    return 1 - equal(size, 0)


def select(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int):
        return a if condition else b
    if a == b:
        return a
    if isinstance(condition, Polynomial) and not isinstance(1 - condition, Polynomial):
        return select(1 - condition, b, a)
    if isinstance(a, int) and isinstance(b, int) and abs(a - b) == 1:
        return b + condition * (a - b)
    if isinstance(condition, Apply) and condition.function == "eq" and equal(a, b) == condition:
        return b
    (a_lo, a_hi), (b_lo, b_hi) = bounds(a), bounds(b)
    return _apply("select", (condition, a, b), min(a_lo, b_lo), max(a_hi, b_hi))


def broadcast(*sizes: Size) -> Size:
    """The one among `sizes` that is not 1, or else 1. It is meaningful only where they are `broadcastable`."""
    args = sorted({arg for size in sizes for arg in operands("broadcast", size)} - {1}, key=order)
    for arg in args:
        if len(args) == 1 or equal(arg, 1) == 0:
            return arg
    if not args:
        return 1
    return _apply("broadcast", tuple(args), max(min(bounds(a)[0] for a in args), 0), max(bounds(a)[1] for a in args))


def broadcastable(a: Size, b: Size) -> Size:
    left, right = set(operands("broadcast", a)), set(operands("broadcast", b))
    return 1 if left <= right or right <= left else maximum(equal(a, b), equal(a, 1), equal(b, 1))


FUNCTIONS: dict[str, Callable[..., Size]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "le": less_equal,
    "eq": equal,
    "select": select,
    "broadcast": broadcast,
}


def map_atoms(size: Size, replace: Callable[[SizeExpr], Size]) -> Size:
    """`size` with each atom of its polynomial replaced."""
    if isinstance(size, int):
        return size
    if not isinstance(size, Polynomial):
        return replace(size)
    replaced = {atom: replace(atom) for monomial, _ in size.terms for atom in monomial}
    if all(new is old for old, new in replaced.items()):
        return size
    total: Size = 0
    for monomial, factor in size.terms:
        total = total + factor * product(replaced[atom] for atom in monomial)
    return total


def substitute(
    size: Size,
    values: Mapping[Any, Size],
    memo: dict[SizeExpr, Size] | None = None,
    refine: Callable[[Apply], Size] | None = None,
) -> Size:
    """`size` with atoms replaced by their `values`, at any depth, and simplified.

    Each function that has no value goes through `refine`, once its operands are simplified.
    """
    seen = {} if memo is None else memo

    def finish(atom: SizeExpr) -> Size:
        if atom in values:
            return values[atom]
        return refine(atom) if refine and isinstance(atom, Apply) else atom

    def replace(atom: SizeExpr) -> Size:
        if atom in values:
            return values[atom]
        if isinstance(atom, Apply) and atom not in seen:
            args = tuple(map_atoms(arg, replace) for arg in atom.args)
            rebuilt = atom if args == atom.args else FUNCTIONS[atom.function](*args)
            seen[atom] = map_atoms(rebuilt, finish)
        return seen.get(atom, atom)

    return map_atoms(size, replace)


def format_size(size: Size, name: Callable[[Symbol], str] = lambda symbol: symbol.name) -> str:
    """Text that reads as Python."""
    if isinstance(size, int):
        return str(size)
    if isinstance(size, Symbol):
        return name(size)
    if isinstance(size, Apply):
        args = [format_size(arg, name) for arg in size.args]
        if sign := {"floordiv": "//", "le": "<=", "eq": "=="}.get(size.function):
            if sign == "//":
                args = [f"({text})" if isinstance(arg, Polynomial) else text for arg, text in zip(size.args, args)]
            return f"({args[0]} {sign} {args[1]})"
        return f"{size.function}({', '.join(args)})"
    text = ""
    for monomial, factor in sorted(terms_of(size).items(), key=lambda term: (term[1] < 0, not term[0])):
        factors = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [format_size(a, name) for a in monomial]
        text += (" - " if factor < 0 else " + ") + " * ".join(factors)
    return text[3:] if text.startswith(" + ") else "-" + text[3:]
