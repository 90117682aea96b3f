"""Loop IR as the attribute of an operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.exprs import Expr, Var, walk
from dynvm.ir.graph import map_sizes
from dynvm.ir.sizes import MAX_DIM, Apply, Shape, Size, SizeExpr, Symbol
from dynvm.system import cache

_DETAILS = ("value", "name", "pieces", "callee", "combine", "position")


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

    def abstract(self, item: Any, simplify: Callable[[Size], Size]) -> Any:
        def symbol(atom: SizeExpr) -> Symbol:
            return self._symbols.setdefault(atom, Symbol(f"n{len(self._symbols)}", atom.lo, atom.hi))

        return map_sizes(item, lambda size: sizes.map_atoms(simplify(size), symbol))

    def concrete(self, item: Any) -> Any:
        return map_sizes(item, bound_to(self.symbols, self.values))

    def decide(self, value: Any) -> bool:
        """Whether `value` is a size that is known before the operator runs."""
        return sizes.is_size(value) and sizes.symbols_of([value]) <= set(self.symbols)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(self._symbols.values())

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


def bound_to(symbols: Iterable[Symbol], values: Shape) -> Callable[[Size], Size]:
    known = dict(zip(symbols, values, strict=True))
    return lambda size: sizes.substitute(size, known)


def fingerprint(params: Iterable[Var], body: loops.Body) -> str:
    """The same for two pieces of code only if they are the same but for the names of their variables."""
    numbers: dict[Expr, int] = {}
    parts: list[Any] = []

    def note(roots: Iterable[Expr]) -> list[int]:
        for node in walk(roots, lambda node: node not in numbers):
            numbers[node] = len(numbers)
            details = [node.mutable] if isinstance(node, Var) else [getattr(node, name, None) for name in _DETAILS]
            counter = numbers.get(getattr(node, "var", node))
            parts.append((type(node).__name__, node.dtype, details, counter, [numbers[arg] for arg in node.args]))
        return [numbers[root] for root in roots]

    note(list(params))
    for stmt in loops.statements(body):
        fields = attrs.astuple(stmt, recurse=False)
        shown = [note([f]) if isinstance(f, Expr) else len(f) if isinstance(f, tuple) else f for f in fields]
        parts.append((type(stmt).__name__, shown))
    return cache.digest(repr(parts))


def rewritten(body: loops.Body, rule: Callable[[Expr], Expr], statement: Callable[[Any], Any] | None = None) -> Any:
    """`body` with `rule` applied to each expression, operands first, and `statement` giving a list for each."""
    done: dict[Expr, Expr] = {}

    def expression(root: Expr) -> Expr:
        for node in walk([root], lambda node: node not in done):
            args = tuple(done[arg] for arg in node.args)
            done[node] = rule(node if all(new is old for new, old in zip(args, node.args)) else node.with_args(args))
        return done[root]

    def field(value: Any) -> Any:
        return expression(value) if isinstance(value, Expr) else block(value) if isinstance(value, tuple) else value

    def block(body: loops.Body) -> loops.Body:
        changed = (type(stmt)(*map(field, attrs.astuple(stmt, recurse=False))) for stmt in body)
        return tuple(new for stmt in changed for new in (statement(stmt) if statement else [stmt]))

    return block(body)
