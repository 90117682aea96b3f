"""The sizes of one call of an operator, as its loop IR sees them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.graph import map_sizes
from dynvm.ir.sizes import MAX_DIM, Apply, Shape, Size, SizeExpr, Symbol

Holder = TypeVar("Holder")  # of sizes: a size, a type, an operator, or a tuple of those


class Parameters:
    """A symbol for each atom of a call's sizes, so that calls that differ only in those share their code.

    `margins` are sizes over those symbols that are never negative when the code runs.
    """

    def __init__(self) -> None:
        self._symbols: dict[SizeExpr, Symbol] = {}
        self.margins: list[Size] = []

    def note_tensor(self, shape: Shape) -> None:
        """Learn from there being a tensor of this shape. The VM has refused any size that overflows."""
        for size in shape:
            self.margins += [size, int64.highest - size]
        self.margins.append(MAX_DIM - sizes.product(shape))
        for atom, symbol in self._symbols.items():
            # A size such as `n // 2` has a symbol of its own, but the code may compute it from `n`.
            if isinstance(atom, Apply) and symbol in sizes.symbols_of(shape) and atom.symbols <= self._symbols.keys():
                meaning = sizes.substitute(atom, {part: self._symbols[part] for part in atom.symbols})
                self.margins += [symbol - meaning, meaning - symbol]

    def note_condition(self, condition: Size, simplify: Callable[[Size], Size]) -> None:
        """Learn from a check that is made before the operator runs, as far as it speaks of the call's sizes."""
        for margin in map(simplify, _margins(condition)):
            if all(atom in self._symbols for monomial in sizes.terms_of(margin) for atom in monomial):
                self.margins.append(sizes.map_atoms(margin, self._symbols.__getitem__))

    def abstract(self, item: Holder, simplify: Callable[[Size], Size] = lambda size: size) -> Holder:
        """`item`, with its sizes in terms of the symbols."""

        def symbol(atom: SizeExpr) -> Symbol:
            return self._symbols.setdefault(atom, Symbol(f"n{len(self._symbols)}", atom.lo, atom.hi))

        return map_sizes(item, lambda size: sizes.map_atoms(simplify(size), symbol))

    def concrete(self, item: Holder) -> Holder:
        """The inverse of `abstract`."""
        meanings = self.meanings
        return map_sizes(item, lambda size: sizes.substitute(size, meanings))

    def determine(self, value: object) -> bool:
        """Whether `value` is a size that is known before the operator runs."""
        return sizes.is_size(value) and sizes.symbols_of([value]) <= set(self.symbols)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(self._symbols.values())

    @property
    def meanings(self) -> dict[Symbol, Size]:
        return {symbol: atom for atom, symbol in self._symbols.items()}

    @property
    def values(self) -> Shape:
        return tuple(self._symbols)


def _margins(condition: Size) -> Iterator[Size]:
    """Sizes that are not negative if `condition` holds."""
    match condition, 1 - condition:
        case Apply(function="min", args=parts), _:
            for part in parts:
                yield from _margins(part)
        case Apply(function="le", args=(a, b)), _:
            yield b - a
        case _, Apply(function="le", args=(a, b)):
            yield a - b - 1
