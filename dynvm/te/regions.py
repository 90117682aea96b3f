"""Bound inference: which values an index can take while some loops run and the others stand still."""

from __future__ import annotations

from collections.abc import Iterable, Set

import attrs

from dynvm.ir import sizes
from dynvm.ir.sizes import Apply, Size, SizeExpr, Symbol


@attrs.frozen
class Span:
    """The integers from `first` to `first + width`. No loop changes the width."""

    first: Size
    width: Size = 0


@attrs.frozen
class Bounds:
    """`sizes` never change, and the `still` loops do not for now. Any other symbol takes all of its values."""

    sizes: Set[Symbol]
    still: Set[Symbol] = frozenset()

    def span(self, size: Size) -> Span | None:
        """None if nothing is known."""
        total = Span(0)
        for monomial, factor in sizes.terms_of(self._with_remainders(size)).items():
            moving = [atom for atom in monomial if self._moves(atom)]
            scale = factor * sizes.product(atom for atom in monomial if atom not in moving)
            if not moving:
                total = Span(total.first + scale, total.width)
            elif len(moving) > 1 or not self.is_constant(scale) or (part := self._atom(moving[0])) is None:
                return None
            elif sizes.provably_le(0, scale):
                total = Span(total.first + scale * part.first, total.width + scale * part.width)
            elif sizes.provably_le(scale, 0):
                total = Span(total.first + scale * (part.first + part.width), total.width - scale * part.width)
            else:
                return None
        return total

    def highest(self, size: Size) -> Size:
        """A bound on `size` that no loop changes."""
        span = Bounds(self.sizes).span(size)
        return sizes.bounds(size)[1] if span is None else span.first + span.width

    def never_negative(self, size: Size) -> bool:
        if sizes.provably_le(0, size):
            return True
        lowest = -self.highest(-size)
        return sizes.provably_le(0, lowest) or sizes.provably_le(0, Bounds(frozenset())._with_remainders(lowest))

    def is_constant(self, size: Size) -> bool:
        return sizes.symbols_of([size]) <= self.sizes

    def _moves(self, atom: SizeExpr) -> bool:
        return any(symbol not in self.sizes and symbol not in self.still for symbol in atom.symbols)

    def _with_remainders(self, size: Size) -> Size:
        """`size` with a symbol for each `a - d * (a // d)`, whose two terms would each be given their whole range."""
        for atom in sorted({atom for monomial in sizes.terms_of(size) for atom in monomial}, key=sizes.order):
            if isinstance(atom, Apply) and atom.function == "floordiv" and self._moves(atom):
                (a, d), factor = atom.args, sizes.terms_of(size).get((atom,), 0)
                if isinstance(d, int) and factor and factor % d == 0:
                    without = size - factor * atom
                    cancelled = without + factor // d * a
                    if sizes.weight(cancelled) < sizes.weight(without):
                        size = cancelled - factor // d * Symbol("remainder", upper=d - 1)
        return size

    def _atom(self, atom: SizeExpr) -> Span | None:
        if isinstance(atom, Symbol):
            return Span(atom.lo, self.highest(atom.upper) - atom.lo)
        assert isinstance(atom, Apply)
        parts = [span for span in map(self.span, atom.args) if span]
        if len(parts) == len(atom.args):
            if atom.function in ("min", "max"):
                first = sizes.FUNCTIONS[atom.function](*(part.first for part in parts))
                width = sizes.maximum(*(part.width for part in parts))
                if not _is_less(atom.hi - atom.lo, width):
                    return Span(first, width)
            d = atom.args[-1]
            if atom.function == "floordiv" and self.is_constant(d) and sizes.provably_le(0, d):
                first, width = parts[0].first, parts[0].width
                if not isinstance(d, int):
                    return Span(first // d, width)
                spread = (first + width) // d - first // d
                return Span(first // d, spread if self.is_constant(spread) else sizes.ceildiv(width, d))
        return Span(atom.lo, atom.hi - atom.lo) if atom.hi - atom.lo < sizes.MAX_DIM // 2 else None


def _is_less(a: Size, b: Size) -> bool:
    return sizes.provably_le(a + 1, b)


@attrs.frozen
class Window:
    """The part of one axis that is computed: at most `extent` elements from `origin` on, and none from `end` on."""

    origin: Size
    extent: Size
    end: Size


def window(indices: Iterable[Size], length: Size, bounds: Bounds) -> Window:
    """A window on an axis of this length that holds all of `indices` that are in range."""
    found = [bounds.span(index) for index in dict.fromkeys(indices)]
    spans, whole = [span for span in found if span], Window(0, length, length)
    if len(spans) < len(found):
        return whole
    offsets = [span.first - spans[0].first for span in spans]
    if not all(map(bounds.is_constant, offsets)):  # only the loops can be short: the storage must allow for anything
        origin = sizes.maximum(sizes.minimum(*(span.first for span in spans)), 0)
        return Window(origin, length, sizes.minimum(length, sizes.maximum(*(s.first + s.width + 1 for s in spans))))
    start = sizes.minimum(*offsets)
    extent = sizes.maximum(0, *(offset + span.width + 1 - start for offset, span in zip(offsets, spans)))
    if sizes.provably_le(length, extent) and not (isinstance(extent, int) and not isinstance(length, int)):
        return whole
    origin = sizes.maximum(spans[0].first + start, 0)
    return Window(origin, extent if isinstance(extent, int) else sizes.minimum(extent, length), length)
