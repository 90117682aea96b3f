"""Makes every read of a user's formula safe: proved in range, refused, or checked at run time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

import attrs

from dynvm.errors import ShapeError, located
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import bool_
from dynvm.ir.exprs import Choose, Const, Expr, Op, as_expr, size_of
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.te.compute import Reduce
from dynvm.te.formula import Element, Formula, symbol_of
from dynvm.te.regions import Bounds


@attrs.frozen
class ReadSite:
    """One place in the user's source that reads the operand at `position`."""

    position: int
    name: str
    shape: Shape
    place: str


def only_if(condition: Expr, value: Expr, message: Message, extents: Sequence[Expr]) -> Expr:
    """`value`, which is not evaluated unless `condition` holds. Otherwise the kernel fails with `message`.

    `extents` are those of the loops round it. The check may be hoisted out of one that is empty, and must then pass.
    """
    never_runs = as_expr(False)
    for extent in extents:
        size = size_of(extent)
        if size is None or not sizes.provably_le(1, size):
            never_runs |= extent <= 0
    return Choose(condition, value, exprs.guard(never_runs, Const(0, value.dtype), message))


def with_checks(formula: Formula, reads: Sequence[ReadSite]) -> Formula:
    """`formula`, whose elements are numbered by `reads`, with the operands' own numbers and the checks it needs."""
    bounds = Bounds(frozenset(formula.sizes) | sizes.symbols_of(size for read in reads for size in read.shape))
    value = _Scope(reads, bounds, tuple(map(as_expr, formula.shape))).checked(formula.value)
    return Formula.of(formula.index, formula.shape, value)


@attrs.frozen
class _Scope:
    """A place inside loops of these `extents`, and inside choices that leave none of `facts` negative."""

    reads: Sequence[ReadSite]
    bounds: Bounds
    extents: tuple[Expr, ...]
    facts: Shape = ()
    is_chosen: bool = False
    done: dict[Expr, Expr] = attrs.field(factory=dict, init=False)

    def checked(self, node: Expr) -> Expr:
        if node.size is not None or not (node.args or isinstance(node, Element)):
            return node
        if node not in self.done:
            if isinstance(node, Choose):
                arms = (
                    self.given(node.args[0], holds).checked(arm) for holds, arm in zip((True, False), node.args[1:])
                )
                self.done[node] = Choose(self.checked(node.args[0]), *arms)
            elif isinstance(node, Reduce):
                extent = self.checked(node.args[0])
                term = attrs.evolve(self, extents=(*self.extents, extent)).checked(node.args[1])
                self.done[node] = Reduce(node.combine, symbol_of(node), extent, term)
            else:
                args = tuple(map(self.checked, node.args))
                self.done[node] = self.element(node, args) if isinstance(node, Element) else node.with_args(args)
        return self.done[node]

    def given(self, condition: Expr, holds: bool) -> _Scope:
        return attrs.evolve(self, facts=(*self.facts, *_facts(condition, holds)), is_chosen=True)

    def element(self, node: Element, index: tuple[Expr, ...]) -> Expr:
        read = self.reads[node.position]
        tests: list[Expr] = []
        for axis, (at, length) in enumerate(zip(index, read.shape)):
            size = size_of(at)
            if size is None or sizes.has_wrapping_operand(size):
                tests += [at >= 0, at < length]
                continue
            ends = [(at >= 0, size), (at < length, length - 1 - size)]
            unproved = [(test, margin) for test, margin in ends if not self.proves(margin)]
            if any(self.disproves(margin) for _, margin in unproved):
                problem = f"the index {size} goes out of range on axis {axis} of {read.name}{list(read.shape)}"
                hint = "make the result smaller, or guard the read with if_then_else"
                raise ShapeError(located(f"{problem}\n  hint: {hint}", read.place))
            # An index that may be too large may also wrap, and come out at the other end.
            tests += [test for test, _ in (ends if unproved and sizes.may_wrap(size) else unproved)]
        element = Element(read.position, node.dtype, index)
        if not tests:
            return element
        place = f"\n  at {read.place}" if read.place else ""
        message = Message.of("the index ", index, f" is out of range for {read.name}", read.shape, place)
        return only_if(functools.reduce(operator.and_, tests), element, message, self.extents)

    def proves(self, margin: Size) -> bool:
        return any(self.bounds.never_negative(margin - fact) for fact in (0, *self.facts))

    def disproves(self, margin: Size) -> bool:
        """Whether some iteration makes `margin` negative. The bound on a sum of independent counters is exact."""
        extents = list(map(size_of, self.extents))
        if self.is_chosen or not all(
            each is not None and each != 0 and self.bounds.is_constant(each) for each in extents
        ):
            return False
        moving = [
            monomial for monomial in sizes.terms_of(margin) if not self.bounds.is_constant(sizes.product(monomial))
        ]
        is_sum = all(len(monomial) == 1 and isinstance(monomial[0], Symbol) for monomial in moving)
        return is_sum and sizes.provably_le(1, self.bounds.highest(-margin))


def _facts(condition: Expr, holds: bool) -> Iterator[Size]:
    """Sizes that are not negative if the value of `condition` is `holds`."""
    if not isinstance(condition, Op) or condition.dtype is not bool_:
        return
    if condition.name == "not":
        yield from _facts(condition.args[0], not holds)
    elif condition.name == ("and" if holds else "or"):
        for part in condition.args:
            yield from _facts(part, holds)
    elif condition.name in ("lt", "le"):
        a, b = map(size_of, condition.args)
        if a is not None and b is not None and not (sizes.may_wrap(a) or sizes.may_wrap(b)):
            gap = b - a - 1 if condition.name == "lt" else b - a
            yield gap if holds else -1 - gap
