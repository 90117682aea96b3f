"""A formula as data: one expression for the element at a symbolic index, which reads its operands by position.

Whatever defines an element is run once, on symbols, to give one of these: an operator's `compute`, the function given
to `dynvm.kernels.compute`, or the built-in operators behind a stage of a schedule. Its reads are then found, checked
and moved by rewriting.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import DType, bool_, int64
from dynvm.ir.exprs import (
    Choose,
    Const,
    DataIndex,
    Expr,
    Guard,
    Load,
    Op,
    Scalar,
    Var,
    as_expr,
    cast,
    size_of,
    var_of,
    walk,
)
from dynvm.ir.fingerprints import fingerprint
from dynvm.ir.indexing import as_index
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.te.compute import Reduce, Sweep, checked
from dynvm.te.regions import Bounds


class Element(Load):
    """The element of the operand at `position` whose index is `args`."""

    __slots__ = ("position",)

    def __init__(self, position: int, dtype: DType, index: Sequence[Scalar]) -> None:
        Expr.__init__(self, dtype, tuple(cast(at, int64) for at in index))
        self.position = position

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Element(self.position, self.dtype, args)


def operand(position: int, shape: Shape, dtype: DType) -> KernelTensor:
    """The tensor to trace a formula on, in place of its operand at `position`."""
    return KernelTensor(shape, dtype, lambda *index: Element(position, dtype, index))


def symbolic_index(shape: Shape, prefix: str = "i") -> tuple[Symbol, ...]:
    """The index at which to trace a formula of this shape."""
    return tuple(Symbol(f"{prefix}{axis}", upper=extent - 1) for axis, extent in enumerate(shape))


def symbol_of(sweep: Sweep) -> Symbol:
    assert isinstance(sweep.var.size, Symbol)
    return sweep.var.size


def depth_of(value: Expr) -> int:
    """The length of the longest chain of operations in `value`. Lowering recurses that deep."""
    depths: dict[Expr, int] = {}
    for node in walk([value]):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    return depths[value]


class Substitution:
    """Copies expressions, with `values` for symbols, `operands` for elements and `replaced` for whole nodes.

    Indices are substituted as sizes, so that they simplify. Every reduction in a copy has a counter of its own, so
    copies can be nested and combined.
    """

    def __init__(
        self,
        values: Mapping[Symbol, Size],
        operands: Sequence[KernelTensor] | None = None,
        replaced: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self._values = dict(values)
        self._operands = operands
        self._copies = dict(replaced or {})

    def __call__(self, root: Expr) -> Expr:
        pending = [root]
        while pending:
            node = pending[-1]
            if node in self._copies:
                pending.pop()
            elif missing := [arg for arg in self._needed_by(node) if arg not in self._copies]:
                pending += reversed(missing)
            else:
                self._copies[node] = self._copy(node)
        return self._copies[root]

    def _size(self, size: Size) -> Size:
        for symbol in sorted(sizes.symbols_of([size]), key=sizes.order):
            if isinstance(symbol, DataIndex) and symbol not in self._values:
                self._values[symbol] = as_index(self(symbol.value), self._size(symbol.upper) + 1)
        return sizes.substitute(size, self._values)

    def _counter(self, sweep: Sweep) -> Symbol:
        old = symbol_of(sweep)
        if old not in self._values:
            self._values[old] = Symbol(old.name, old.lo, self._size(old.upper))
        new = self._values[old]
        assert isinstance(new, Symbol)
        return new

    def _needed_by(self, node: Expr) -> tuple[Expr, ...]:
        """The operands that must be copied before `node` can be, as far as is known yet."""
        if node.size is not None:
            return ()
        if isinstance(node, Reduce):
            self._counter(node)  # The term must find the new counter.
        if isinstance(node, Choose):
            # A path that is never taken is not built, since its reads may make no sense for these operands.
            test, then, otherwise = node.args
            decided = self._copies.get(test)
            if decided is None:
                return (test,)
            if isinstance(decided, Const):
                return (then,) if decided.value else (otherwise,)
        return node.args

    def _copy(self, node: Expr) -> Expr:
        if node.size is not None:
            return cast(self._size(node.size), int64)
        args = tuple(self._copies[arg] for arg in self._needed_by(node))
        if isinstance(node, Choose) and len(args) == 1:
            return args[0]
        if isinstance(node, Element) and self._operands is not None:
            return self._operands[node.position][args]
        if isinstance(node, Reduce):
            return Reduce(node.combine, self._counter(node), *args)
        if isinstance(node, Guard):
            # Making the check anew blames it on the operator that is being computed now.
            condition, value, *shown = args
            return checked(condition, value, Message(node.pieces, tuple(shown)))
        if isinstance(node, Op) and node.name == "and" and node.dtype is bool_:
            for known, other in args, args[::-1]:
                if isinstance(known, Const) and known.value:
                    return other
        return node.with_args(args) if args else node


@attrs.frozen(eq=False)
class Reduction:
    """The reduction of a formula, as loops that can be scheduled: `node` folds `term` over `index`."""

    node: Reduce
    index: tuple[Symbol, ...]
    extents: Shape
    term: Expr


@attrs.frozen(eq=False, slots=False)
class Formula:
    """`value` is the element at `index`. Its other free symbols are `sizes`.

    Formulas are equal if they differ only in the names of their symbols.
    """

    index: tuple[Symbol, ...]
    shape: Shape
    value: Expr
    sizes: tuple[Symbol, ...]

    @staticmethod
    def of(index: tuple[Symbol, ...], shape: Shape, value: Expr) -> Formula:
        nodes = list(walk([value]))
        used = {node.size for node in nodes if isinstance(node, Var) and isinstance(node.size, Symbol)}
        swept = {symbol_of(node) for node in nodes if isinstance(node, Sweep)}
        free = (used | sizes.symbols_of(shape)) - swept - set(index)
        return Formula(index, shape, value, tuple(sorted(free, key=sizes.order)))

    @functools.cached_property
    def _fingerprint(self) -> str:
        params = [var_of(symbol) for symbol in self.sizes + self.index]
        return fingerprint(params, (loops.Return(self.value),))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    # How it reads its operands

    @functools.cached_property
    def has_loops(self) -> bool:
        return any(isinstance(node, Sweep) for node in walk([self.value]))

    def _indices_read(self, position: int) -> list[tuple[Size | None, ...]]:
        """The distinct indices at which an operand is read, with None for an entry that comes from data."""
        distinct: dict[tuple[object, ...], tuple[Size | None, ...]] = {}
        for node in walk([self.value]):
            if isinstance(node, Element) and node.position == position:
                index = tuple(map(size_of, node.args))
                from_data = tuple(id(arg) for arg, at in zip(node.args, index) if at is None)
                distinct[index, from_data] = index
        return list(distinct.values())

    def reads_own_index(self, position: int) -> bool:
        """Whether an operand is read only at the index of the element that is being computed."""
        return all(index == self.index for index in self._indices_read(position))

    def reads_distinct_elements(self, position: int) -> bool:
        """Whether an operand is read at one index, which has every loop's counter as an entry, and so never repeats."""
        indices = self._indices_read(position)
        if len(indices) != 1:
            return False
        (index,) = indices
        counters = {at for at, extent in zip(self.index, self.shape) if extent != 1}
        counters |= {symbol_of(node) for node in walk([self.value]) if isinstance(node, Sweep)}
        return counters <= set(index)

    def reads_per_element(self, position: int) -> Size | None:
        """The most reads of an operand that one element takes, or None if that depends on data."""

        @functools.cache
        def reads_in(root: Expr) -> Size | None:
            sweeps: list[Sweep] = []

            def is_outside_sweeps(node: Expr) -> bool:
                if isinstance(node, Sweep):
                    sweeps.append(node)
                return not isinstance(node, Sweep)

            nodes = walk([root], is_outside_sweeps)
            total: Size = sum(isinstance(node, Element) and node.position == position for node in nodes)
            for sweep in sweeps:
                extent, term = sweep.args
                in_extent, in_term = reads_in(extent), reads_in(term)
                trips = 0 if in_term == 0 else size_of(extent)
                if in_extent is None or in_term is None or trips is None:
                    return None
                total += in_extent + trips * in_term
            return total

        return reads_in(self.value)

    # Rewriting

    def pruned(self) -> Formula:
        """Without the comparisons of indices that always hold, such as a convolution's for padding that it lacks."""
        bounds = Bounds(frozenset(self.sizes))
        replaced: dict[Expr, Expr] = {}
        for node in walk([self.value]):
            if isinstance(node, Op) and node.name in ("lt", "le"):
                a, b = map(size_of, node.args)
                if a is None or b is None or any(isinstance(part, Load) for part in walk([node])):
                    continue
                margin = b - a - 1 if node.name == "lt" else b - a
                if bounds.never_negative(margin):
                    replaced[node] = as_expr(True)
        return Formula.of(self.index, self.shape, Substitution({}, None, replaced)(self.value)) if replaced else self

    def element(self, operands: Sequence[KernelTensor], values: Shape | None = None) -> Callable[..., Expr]:
        """The function from an index to that element, with `values` for the sizes."""
        given = dict(zip(self.sizes, values or ()))
        return lambda *index: Substitution(given | dict(zip(self.index, index)), operands)(self.value)

    def term(self, operands: Sequence[KernelTensor], index: Shape) -> Expr:
        """One term of the reduction. `index` has the element's axes, and then the reduction's."""
        assert self.reduction
        return Substitution(dict(zip(self.index + self.reduction.index, index)), operands)(self.reduction.term)

    def finish(self, operands: Sequence[KernelTensor], index: Shape, total: Expr) -> Expr:
        """The element, given the result of its reduction."""
        assert self.reduction
        return Substitution(dict(zip(self.index, index)), operands, {self.reduction.node: total})(self.value)

    @functools.cached_property
    def reduction(self) -> Reduction | None:
        """The formula's one outermost reduction, if every element always has its own.

        Any other stays in the expression, where lowering runs it no more often than it has to.
        """
        sweeps = [node for node in walk([self.value]) if isinstance(node, Reduce)]
        inner = set(walk(arg for sweep in sweeps for arg in sweep.args))
        outermost = [sweep for sweep in sweeps if sweep not in inner]
        if len(outermost) != 1:
            return None
        (node,) = outermost
        outside = list(walk([self.value], lambda part: not isinstance(part, Sweep)))
        beside = (arg for part in outside for arg in part.args if isinstance(arg, Sweep))
        if any(arg is not node for arg in beside):
            return None
        if node in set(walk(arm for part in outside if isinstance(part, Choose) for arm in part.args[1:])):
            return None
        own = set(walk([node]))
        if any(extent != 1 and var_of(at) not in own for at, extent in zip(self.index, self.shape)):
            return None
        return self._peeled(node)

    def _peeled(self, node: Reduce) -> Reduction | None:
        """`node` with as many of the reductions directly inside it as have a fixed bound on their length."""
        bounds = Bounds(frozenset(self.sizes))
        neutral = exprs.identity(node.combine, node.dtype)
        index: list[Symbol] = []
        extents: list[Size] = []
        conditions: list[Expr] = []
        term: Expr = node
        while True:
            # A sum over the channels that is skipped in the padding is a sum of terms that are skipped there.
            skips = (
                isinstance(term, Choose) and isinstance(other := term.args[2], Const) and other.value == neutral.value
            )
            inner = term.args[1] if skips else term
            if not isinstance(inner, Reduce) or inner.combine != node.combine or inner.dtype is not node.dtype:
                break
            given = inner.args[0]
            if (extent := size_of(given)) is None or any(isinstance(part, Load) for part in walk([given])):
                break
            if sizes.provably_le(sizes.MAX_DIM // 2, most := sizes.maximum(bounds.highest(extent), 0)):
                break
            if skips:
                conditions.append(term.args[0])
            if not bounds.is_constant(extent):
                most = sizes.minimum(most, sizes.bounds(extent)[1])
                conditions.append(inner.var < given)
            index.append(symbol_of(inner))
            extents.append(most)
            term = inner.args[1]
        for condition in reversed(conditions):
            term = Choose(condition, term, neutral)
        return Reduction(node, tuple(index), tuple(extents), term) if index else None
