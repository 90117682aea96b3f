"""What is known about sizes at one point of a program, from the checks passed and the branches taken to reach it."""

from __future__ import annotations

from dynvm.ir import sizes
from dynvm.ir.sizes import Apply, Shape, Size, SizeExpr


class Facts:
    """Replacements for atoms. No replacement holds an atom that is itself replaced, so one round simplifies."""

    def __init__(self, inherited: Facts | None = None) -> None:
        self._values: dict[SizeExpr, Size] = dict(inherited._values) if inherited else {}
        self._inside: set[SizeExpr] = set(inherited._inside) if inherited else set()  # the atoms that those are made of
        self._memo: dict[SizeExpr, Size] = {}

    def simplify(self, size: Size) -> Size:
        return sizes.substitute(size, self._values, self._memo) if self._values else size

    def simplify_shape(self, shape: Shape) -> Shape:
        return tuple(map(self.simplify, shape))

    def assume(self, condition: Size) -> None:
        """Take `condition` as true from here on."""
        condition = self.simplify(condition)
        if isinstance(condition, int):
            return
        negated = 1 - condition
        if isinstance(condition, Apply) and condition.function == "min":
            for part in condition.args:
                self.assume(sizes.less_equal(1, part))
        elif isinstance(negated, Apply) and negated.function == "max":
            for part in negated.args:
                self.assume(sizes.less_equal(part, 0))
        elif isinstance(condition, Apply) and condition.function == "eq":
            if not self._solve(condition.args[0] - condition.args[1]):
                self._replace(condition, 1)
        else:
            self._solve(negated)

    def _solve(self, zero: Size) -> bool:
        """Learn that `zero` is 0 by expressing one atom in the others: the most complex, or else the newest."""
        lone = [(m[0], c) for m, c in sizes.terms_of(zero).items() if len(m) == 1 and abs(c) == 1]
        for atom, factor in sorted(lone, key=lambda term: (len(term[0].symbols), term[0].key), reverse=True):
            rest = atom - factor * zero
            if not _mentions(rest, atom):
                self._replace(atom, rest)
                return True
        return False

    def _replace(self, atom: SizeExpr, value: Size) -> None:
        change = {atom: value}
        # Most facts bear on no earlier one, and a long model has thousands.
        earlier = list(self._values.items()) if atom in self._inside else []
        self._values[atom] = value
        self._memo = {}
        stale = []
        for old, known in earlier:
            if atom.symbols <= sizes.symbols_of([known]):
                known = sizes.substitute(known, change)
                self._values[old] = known
                self._note(known)
            if isinstance(known, int) and atom.symbols <= old.symbols and _mentions(old, atom):
                stale.append((sizes.substitute(old, change), known))
        # A condition that was settled in the old terms stays settled in the new ones.
        settled: dict[SizeExpr, Size] = {new: known for new, known in stale if isinstance(new, Apply)}
        self._values.update(settled)
        self._note(value, *(arg for new in (atom, *settled) if isinstance(new, Apply) for arg in new.args))

    def _note(self, *pending: Size) -> None:
        for size in pending:
            for atom in {atom for monomial in sizes.terms_of(size) for atom in monomial} - self._inside:
                self._inside.add(atom)
                if isinstance(atom, Apply):
                    self._note(*atom.args)


def _mentions(size: Size, atom: SizeExpr) -> bool:
    if isinstance(size, int) or size.weight < atom.weight or not atom.symbols <= size.symbols:
        return False
    if isinstance(size, Apply):
        return size is atom or any(_mentions(arg, atom) for arg in size.args)
    return size is atom or any(p is not size and _mentions(p, atom) for m in sizes.terms_of(size) for p in m)
