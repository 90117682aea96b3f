"""What is known about sizes at one point of a program, from the checks passed and the branches taken to reach it."""

from __future__ import annotations

import itertools

from dynvm.ir import sizes
from dynvm.ir.sizes import Apply, Shape, Size, SizeExpr


class Facts:
    """Replacements for atoms. No replacement holds an atom that is itself replaced, so one round simplifies."""

    def __init__(self, inherited: Facts | None = None) -> None:
        self._values: dict[SizeExpr, Size] = dict(inherited._values) if inherited else {}
        self._inside: set[SizeExpr] = set(inherited._inside) if inherited else set()  # the atoms that those are made of
        self._positive: set[SizeExpr] = set(inherited._positive) if inherited else set()  # atoms that are at least 1
        self._memo: dict[SizeExpr, Size] = {}

    def simplify(self, size: Size) -> Size:
        if isinstance(size, int) or not (self._values or self._positive):
            return size
        # Every node asks about the same few sizes, so whole answers are kept with those for the atoms.
        if size not in self._memo:
            refine = self._without_empty_case if self._positive else None
            self._memo[size] = sizes.substitute(size, self._values, self._memo, refine)
        return self._memo[size]

    def simplify_shape(self, shape: Shape) -> Shape:
        return tuple([size if isinstance(size, int) else self.simplify(size) for size in shape])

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
                self._match_factors(condition)
        else:
            self._solve(negated)
            if isinstance(negated, Apply) and negated.function == "eq" and 0 in negated.args:
                self._note_positive(*_factors(sum(negated.args)))
            elif isinstance(condition, Apply) and condition.function == "le" and condition.args[0] == 1:
                self._note_positive(*_factors(condition.args[1]))

    # Sizes that are not zero. Exporters' reshapes treat 0 apart, and their broadcasts could go either way. Unless those
    # cases are ruled out, each layer of a model wraps the sizes of the layer before in more of them.

    def _note_positive(self, *atoms: SizeExpr) -> None:
        fresh = {atom for atom in atoms if atom.lo == 0} - self._positive
        if not fresh:
            return
        self._positive |= fresh
        self._memo = {}
        simpler = {old: self.simplify(known) for old, known in self._values.items() if sizes.weight(known) > 1}
        self._values.update(simpler)
        self._note(*simpler.values())
        self._memo = {}

    def _is_positive(self, size: Size) -> bool:
        if isinstance(size, int) or size.lo != 0:
            return sizes.bounds(size)[0] > 0
        if size in self._positive:
            return True
        if isinstance(size, Apply):
            return size.function in ("min", "broadcast") and all(map(self._is_positive, size.args))
        if not isinstance(size, sizes.Polynomial):
            return False
        if any(factor < 0 or any(atom.lo < 0 for atom in monomial) for monomial, factor in size.terms):
            return False
        return any(all(map(self._is_positive, monomial)) for monomial, _ in size.terms)

    def _without_empty_case(self, atom: Apply) -> Size:
        """`atom`, or what it comes to since some sizes are positive."""
        if atom.function == "eq" and 0 in atom.args and self._is_positive(sum(atom.args)):
            return 0
        if atom.function == "broadcast":
            # The smaller of two positive sizes is either 1 or the larger, and so adds nothing.
            for smaller, larger in itertools.permutations(atom.args, 2):
                if self._is_positive(smaller) and sizes.provably_le(smaller, larger):
                    return self.simplify(sizes.broadcast(*(arg for arg in atom.args if arg != smaller)))
        return atom

    def _match_factors(self, equation: Apply) -> None:
        """From `broadcast(a, x) * broadcast(b, y) == a * b`, where `a` and `b` are positive, learn each broadcast.

        A broadcast that is not 0 is at least each of its operands, so none can make up for another.
        """
        for plain, stretched in itertools.permutations(map(_factors, equation.args)):
            if not plain or len(plain) != len(stretched) or not all(map(self._is_positive, plain)):
                continue
            owners = [[x for x in stretched if x is atom or atom in sizes.operands("broadcast", x)] for atom in plain]
            if all(len(found) == 1 for found in owners) and len({found[0] for found in owners}) == len(plain):
                for atom, (owner,) in zip(plain, owners):
                    self.assume(sizes.equal(owner, atom))
                self._restate()
                return

    def _restate(self) -> None:
        """Learn again what was known of functions whose operands have since become simpler."""
        for old, known in list(self._values.items()):
            if isinstance(old, Apply) and (args := self.simplify_shape(old.args)) != old.args:
                self.assume(sizes.equal(sizes.FUNCTIONS[old.function](*args), known))

    # Equations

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
        if atom in self._positive:
            self._note_positive(*_factors(value))
        for new, known in settled.items():
            if known == 1 and isinstance(new, Apply) and new.function == "eq":
                self._match_factors(new)

    def _note(self, *pending: Size) -> None:
        for size in pending:
            for atom in {atom for monomial in sizes.terms_of(size) for atom in monomial} - self._inside:
                self._inside.add(atom)
                if isinstance(atom, Apply):
                    self._note(*atom.args)


def _factors(size: Size) -> tuple[SizeExpr, ...]:
    """The atoms of `size` if it is just their product, and otherwise none."""
    terms = sizes.terms_of(size)
    return next(iter(terms)) if list(terms.values()) == [1] else ()


def _mentions(size: Size, atom: SizeExpr) -> bool:
    if isinstance(size, int) or size.weight < atom.weight or not atom.symbols <= size.symbols:
        return False
    if isinstance(size, Apply):
        return size is atom or any(_mentions(arg, atom) for arg in size.args)
    return size is atom or any(p is not size and _mentions(p, atom) for m in sizes.terms_of(size) for p in m)
