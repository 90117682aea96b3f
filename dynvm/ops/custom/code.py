"""Loop IR as the attribute of an operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from dynvm import cache
from dynvm.ir import loops, sizes
from dynvm.ir.exprs import Expr, Var, walk
from dynvm.ir.graph import map_sizes
from dynvm.ir.sizes import Shape, Size, SizeExpr, Symbol

_DETAILS = ("value", "name", "pieces", "callee", "combine", "position")


class Parameters:
    """A symbol for each atom of a call's sizes, so that calls that differ only in those share their code."""

    def __init__(self) -> None:
        self._symbols: dict[SizeExpr, Symbol] = {}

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
