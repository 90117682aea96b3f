"""What is known of the integers and conditions at one point of a user's code.

Machine integers wrap, and a proof that forgot so would let a wrong index through. Sums and products are right modulo
a power of two, so an expression has a polynomial as its *residue*. That is its *value* only where it provably fits the
dtype. Anything else is a symbol of its own.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeAlias

from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, int64, uint64
from dynvm.ir.exprs import Choose, Const, Expr, Load, Op, Var, as_expr, var_of, walk
from dynvm.ir.inequalities import Inequalities
from dynvm.ir.sizes import Shape, Size, Symbol

_HEAVIEST = 40  # atoms in a polynomial; a longer one is data, not an index
_ARITHMETIC: dict[str, Callable[..., Size]] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}


class Truth(NamedTuple):
    """The margins that are not negative if a condition holds, and if it fails. None means that it never does."""

    holding: Shape | None = ()
    failing: Shape | None = ()

    def negated(self) -> Truth:
        return Truth(self.failing, self.holding)

    def choose(self, a: Truth, b: Truth) -> Truth:
        """The condition `a if self else b`."""
        return Truth(*(_either(_both(self.holding, x), _both(self.failing, y)) for x, y in zip(a, b)))


_TRUE = Truth((), None)
_FALSE = Truth(None, ())

Meaning: TypeAlias = Size | Truth | None  # The residue of an integer, the truth of a condition, or None for a float.


def _residue(meaning: Meaning) -> Size:
    assert meaning is not None and not isinstance(meaning, Truth)
    return meaning


def _truth(meaning: Meaning) -> Truth:
    assert isinstance(meaning, Truth)
    return meaning


def _both(a: Shape | None, b: Shape | None) -> Shape | None:
    return None if a is None or b is None else tuple(dict.fromkeys(a + b))


def _either(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None:
        return b
    if b is None:
        return a
    return tuple(margin for margin in a if margin in b)


class Knowledge:
    """`given` holds of the `symbols`, which are the sizes of the call. Nothing writes the memory at `inputs`.

    If the code is `pure`, as a formula is, an expression has one value wherever it stands.
    """

    def __init__(
        self, symbols: Iterable[Symbol], given: Iterable[Size], inputs: Iterable[Var] = (), pure: bool = False
    ) -> None:
        self._inequalities = Inequalities()
        self._inputs = frozenset(inputs)
        self._pure = pure
        self._variables: dict[Expr, Meaning] = {var_of(symbol): symbol for symbol in symbols}
        self._unknowns: dict[Hashable, Symbol] = {}
        # A margin may hold a function of sizes, such as a quotient, of which the expressions give the meaning.
        for margin in given:
            self._inequalities.assume(sizes.map_atoms(margin, lambda atom: self._value(as_expr(atom))))

    # Following the code

    def branch(self, margins: Shape | None = ()) -> Knowledge:
        """What is known inside a body that runs only if `margins` hold. What is learnt there stays there."""
        inner = copy.copy(self)
        inner._inequalities = Inequalities(self._inequalities)
        inner._variables = dict(self._variables)
        inner.assume(margins)
        return inner

    def iteration(self, counter: Var, extent: Expr, changed: Iterable[Var] = ()) -> Knowledge:
        """What is known in any iteration of a loop, which assigns the variables `changed`."""
        stop = self._value(extent)
        inner = self.branch()
        inner.forget(changed)
        inner._variables[counter] = index = Symbol(counter.name, upper=sizes.bounds(stop)[1] - 1)
        inner._inequalities.assume(stop - 1 - index)
        return inner

    def assume(self, margins: Shape | None) -> None:
        self._inequalities.assume(*margins or ())

    def assign(self, var: Var, value: Expr) -> None:
        self._variables[var] = self._meaning(value)

    def forget(self, variables: Iterable[Var]) -> None:
        for var in variables:
            self._variables[var] = self._unknown(var.dtype)

    def join(self, test: Truth, a: Knowledge, b: Knowledge, changed: Iterable[Var]) -> None:
        """Go on after an `if` whose paths end with `a` and `b`, and assign the variables `changed`."""
        for var in changed:
            self._variables[var] = self._choice(var.dtype, test, a._variables[var], b._variables[var])

    def truth(self, condition: Expr) -> Truth:
        return _truth(self._meaning(condition))

    # Expressions

    def _meaning(self, root: Expr) -> Meaning:
        found = self._variables if self._pure else {}
        for node in walk([root], lambda node: node not in found):
            meaning = self._of_node(node, [found[arg] for arg in node.args])
            if meaning is None or (node.dtype.is_integer and sizes.weight(_residue(meaning)) > _HEAVIEST):
                meaning = self._unknown(node.dtype)
            found[node] = meaning
        return found[root]

    def _value(self, expr: Expr) -> Size:
        return self._exact(_residue(self._meaning(expr)), expr.dtype)

    def _exact(self, residue: Size, dtype: DType) -> Size:
        if isinstance(residue, int):
            return dtype.convert(residue)
        proves = self._inequalities.proves
        if proves(residue - dtype.lowest) and proves(dtype.highest - residue):
            return residue
        return self._named(("wrapped", residue, dtype), dtype.lowest, dtype.highest)

    def _unknown(self, dtype: DType) -> Meaning:
        if dtype.is_integer:
            return Symbol("unknown", dtype.lowest, dtype.highest)
        return Truth() if dtype is bool_ else None

    def _named(self, key: tuple[str, *tuple[Hashable, ...]], lowest: int, highest: int) -> Symbol:
        """One symbol for all that are computed alike, so that what is learnt of one holds of the others."""
        if key not in self._unknowns:
            self._unknowns[key] = Symbol(key[0], lowest, highest)
        return self._unknowns[key]

    def _of_node(self, node: Expr, args: list[Meaning]) -> Meaning:
        dtype = node.dtype
        if not dtype.is_integer and dtype is not bool_:
            return None
        if isinstance(node, Const):
            if dtype.is_integer:
                return int(node.value)
            return _TRUE if node.value else _FALSE
        if isinstance(node, Var):
            return self._variables.get(node)
        if type(node) is Load and node.args[0] in self._inputs and dtype.is_integer:
            return self._named(("element", id(node.args[0]), args[1]), dtype.lowest, dtype.highest)
        if isinstance(node, Choose) or (isinstance(node, Op) and node.name == "select"):
            return self._choice(dtype, _truth(args[0]), args[1], args[2])
        if not isinstance(node, Op):
            return None
        source = node.args[0].dtype
        if source is bool_:
            return _on_conditions(node.name, dtype, list(map(_truth, args)))
        return self._on_integers(node, list(map(_residue, args))) if source.is_integer else None

    def _on_integers(self, node: Op, args: list[Size]) -> Meaning:
        dtype = node.dtype
        source = node.args[0].dtype
        if node.name in _ARITHMETIC:
            return _ARITHMETIC[node.name](*args)
        if node.name == "cast" and dtype.is_integer:
            return args[0] if dtype.bits <= source.bits else self._exact(args[0], source)
        if node.name == "lt" and source is uint64 and self._inequalities.proves(stop := self._exact(args[1], int64)):
            at = self._exact(args[0], int64)  # This is how `in_range` tests both ends at once.
            return self._at_least_zero(at).choose(self._at_least_zero(stop - 1 - at), _FALSE)
        values = [self._exact(arg, source) for arg in args]
        if node.name == "cast":
            return self._compared("ne", values[0], 0)
        return self._compared(node.name, *values) if dtype is bool_ else self._operated(node.name, dtype, values)

    def _choice(self, dtype: DType, test: Truth, a: Meaning, b: Meaning) -> Meaning:
        if dtype is bool_:
            return test.choose(_truth(a), _truth(b))
        if not dtype.is_integer:
            return None
        if test.holding is None or test.failing is None:
            return b if test.holding is None else a
        cases = self._exact(_residue(a), dtype), self._exact(_residue(b), dtype)
        chosen = Symbol("unknown", dtype.lowest, dtype.highest)
        self._inequalities.assume_one_of(chosen, *cases)
        return chosen

    def _at_least_zero(self, margin: Size) -> Truth:
        proves = self._inequalities.proves
        if proves(margin):
            return _TRUE
        if proves(-1 - margin):
            return _FALSE
        return Truth((margin,), (-1 - margin,))

    def _compared(self, name: str, a: Size, b: Size) -> Truth:
        if name in ("lt", "le"):
            return self._at_least_zero(b - a - int(name == "lt"))
        equal = self._at_least_zero(a - b).choose(self._at_least_zero(b - a), _FALSE)
        return equal if name == "eq" else equal.negated()

    def _operated(self, name: str, dtype: DType, values: list[Size]) -> Size | None:
        a, b = values[0], values[-1]
        proves = self._inequalities.proves
        if name in ("shl", "shr") and isinstance(b, int) and 0 <= b < dtype.bits:
            return a * (1 << b) if name == "shl" else self._quotient(a, 1 << b)
        if name in ("floordiv", "mod") or (name in ("div", "rem") and proves(a)):
            if not proves(b - 1):
                return None
            quotient = self._quotient(a, b)
            return quotient if name in ("floordiv", "div") else a - b * quotient
        if name == "and" and (masks := [mask for mask in values if proves(mask)]):
            masked = self._named((name, a, b, dtype), 0, dtype.highest)
            self._inequalities.assume(*(mask - masked for mask in masks))
            return masked
        if name in ("min", "max", "abs"):
            if name == "abs":  # It is `max(a, -a)`.
                b = -a
            pick = min if name == "min" else max
            best = self._named((name, a, b), *map(pick, sizes.bounds(a), sizes.bounds(b)))
            self._inequalities.assume(*((each - best if name == "min" else best - each) for each in (a, b)))
            self._inequalities.assume_one_of(best, a, b)
            return best
        return None

    def _quotient(self, a: Size, b: Size) -> Size:
        """`a // b`, where `b` is positive."""
        lowest, highest = sizes.bounds(a)
        least = max(sizes.bounds(b)[0], 1)
        quotient = self._named(("quotient", a, b), min(lowest // least, 0), max(highest // least, 0))
        remainder = a - b * quotient
        self._inequalities.assume(remainder, b - 1 - remainder)
        if not isinstance(b, int) and self._inequalities.proves(a):
            self._inequalities.assume(quotient, a - quotient)
        return quotient


def _on_conditions(name: str, dtype: DType, args: list[Truth]) -> Meaning:
    a, b = args[0], args[-1]
    if dtype is not bool_:
        return Symbol("flag", 0, 1) if name == "cast" else None
    results = {
        "not": a.negated(),
        "and": a.choose(b, _FALSE),
        "or": a.choose(_TRUE, b),
        "eq": a.choose(b, b.negated()),
        "ne": a.choose(b.negated(), b),
    }
    return results.get(name)
