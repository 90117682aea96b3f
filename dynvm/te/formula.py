"""A formula as data: one expression for the element at a symbolic index, which reads its operands by position.

A user's function is run once, to give one of these. Its reads are then found, checked and moved by rewriting.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, bool_, int64
from dynvm.ir.exprs import Choose, Const, Expr, Load, Op, Var, as_expr, cast, size_of, var_of, walk
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.te.compute import Reduce, Sweep
from dynvm.te.regions import Bounds


class Element(Load):
    """The element of the operand at `position` whose index is `args`."""

    __slots__ = ("position",)

    def __init__(self, position: int, dtype: DType, index: Sequence[Any]) -> None:
        Expr.__init__(self, dtype, tuple(cast(at, int64) for at in index))
        self.position = position

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Element(self.position, self.dtype, args)


def operand(position: int, shape: Shape, dtype: DType) -> KernelTensor:
    return KernelTensor(shape, dtype, lambda *index: Element(position, dtype, index))


def symbol_of(sweep: Sweep) -> Symbol:
    assert isinstance(sweep.var.size, Symbol)
    return sweep.var.size


class Rewriter:
    """Copies expressions, with `values` for symbols, `operands` for elements and `replaced` for whole nodes.

    Every loop in a copy has a symbol of its own, so copies can be nested and combined.
    """

    def __init__(
        self,
        values: Mapping[Symbol, Size],
        operands: Sequence[KernelTensor] | None = None,
        replaced: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self.values, self.operands, self.done = dict(values), operands, dict(replaced or {})
        self.swept: set[Symbol] = set()

    def __call__(self, root: Expr) -> Expr:
        self.swept |= {symbol_of(n) for n in walk([root], lambda n: n not in self.done) if isinstance(n, Sweep)}
        for node in walk([root], self._enters):
            if node not in self.done:
                self.done[node] = self._copy(node, tuple(self.done[arg] for arg in node.args))
        return self.done[root]

    def _enters(self, node: Expr) -> bool:
        if node not in self.done and node.size is not None:
            self.done[node] = as_expr(self.size(node.size))
        return node not in self.done

    def size(self, size: Size) -> Size:
        for symbol in sorted(sizes.symbols_of([size]), key=sizes.order):
            is_data = symbol.lowered is not None and symbol.lowered.size is None  # see `indexing.as_index`
            if symbol not in self.values and (is_data or symbol in self.swept):
                self.values[symbol] = fresh = Symbol(symbol.name, symbol.lo, self.size(symbol.upper))
                fresh.lowered = self(symbol.lowered) if is_data else None
        return sizes.substitute(size, self.values)

    def _copy(self, node: Expr, args: tuple[Expr, ...]) -> Expr:
        if isinstance(node, Element) and self.operands is not None:
            return self.operands[node.position][args]
        if isinstance(node, Reduce):
            symbol: Any = self.size(symbol_of(node))
            return Reduce(node.combine, symbol, *args)
        if isinstance(node, Choose) and isinstance(args[0], Const):
            return args[1 if args[0].value else 2]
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
    """`value` is the element at `index`. Its other free symbols are `sizes`."""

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

    def pruned(self) -> Formula:
        """Without the comparisons of indices that always hold, such as a convolution's for padding that it lacks."""
        bounds, replaced = Bounds(frozenset(self.sizes)), dict[Expr, Expr]()
        for node in walk([self.value]):
            if isinstance(node, Op) and node.name in ("lt", "le"):
                a, b = map(size_of, node.args)
                if a is None or b is None or any(isinstance(part, Load) for part in walk([node])):
                    continue
                if bounds.never_negative(b - a - (node.name == "lt")):
                    replaced[node] = as_expr(True)
        return Formula.of(self.index, self.shape, Rewriter({}, None, replaced)(self.value)) if replaced else self

    def element(self, operands: Sequence[KernelTensor], values: Shape | None = None) -> Callable[..., Expr]:
        """The function from an index to that element, with `values` for the sizes."""
        given = dict(zip(self.sizes, values or ()))
        return lambda *index: Rewriter(given | dict(zip(self.index, index)), operands)(self.value)

    def term(self, operands: Sequence[KernelTensor], index: Shape) -> Expr:
        """One term of the reduction. `index` has the element's axes, and then the reduction's."""
        assert self.reduction
        return Rewriter(dict(zip(self.index + self.reduction.index, index)), operands)(self.reduction.term)

    def finish(self, operands: Sequence[KernelTensor], index: Shape, total: Expr) -> Expr:
        """The element, given the result of its reduction."""
        assert self.reduction
        return Rewriter(dict(zip(self.index, index)), operands, {self.reduction.node: total})(self.value)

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
        (node,), outside = outermost, list(walk([self.value], lambda part: not isinstance(part, Sweep)))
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
        bounds, neutral = Bounds(frozenset(self.sizes)), exprs.identity(node.combine, node.dtype)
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
            if not bounds.is_constant(extent):
                most = sizes.minimum(most, sizes.bounds(extent)[1])
            conditions += [term.args[0]] * skips + ([] if bounds.is_constant(extent) else [inner.var < given])
            index.append(symbol_of(inner))
            extents.append(most)
            term = inner.args[1]
        for condition in reversed(conditions):
            term = Choose(condition, term, neutral)
        return Reduction(node, tuple(index), tuple(extents), term) if index else None
