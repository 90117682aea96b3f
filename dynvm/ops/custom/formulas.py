"""The operator for a user's `compute`: a formula for one element, which fuses as a tensor expression."""

from __future__ import annotations

from typing import Any

import attrs

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, int64
from dynvm.ir.exprs import Choose, Expr, Guard, cast, walk
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import as_index
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.ops.primitive import Access, FormulaOp, operator
from dynvm.te.compute import Reduce, checked


class Element(Expr):
    """The input at `position`, at an index, inside reductions of `repeats` terms in all (None if that varies)."""

    __slots__ = ("position", "repeats")

    def __init__(self, kind: TensorType, position: int, index: Shape, repeats: Size | None) -> None:
        super().__init__(kind.dtype, tuple(cast(at, int64) for at in index))
        self.position, self.repeats = position, repeats


@attrs.frozen
class Formula:
    """`value` is the element at `index`, where `symbols` are the sizes of the call."""

    key: str
    accesses: tuple[Access, ...]
    value: Expr = attrs.field(eq=False, repr=False)
    index: tuple[Symbol, ...] = attrs.field(eq=False, repr=False)
    symbols: tuple[Symbol, ...] = attrs.field(eq=False, repr=False)


@operator
class CustomFormula(FormulaOp):
    """One output of a user's regular operator."""

    name: str
    formula: Formula
    values: Shape  # of the formula's symbols
    result: TensorType

    @property
    def title(self) -> str:
        return self.name

    @property
    def has_loops(self) -> bool:  # type: ignore[override]
        return any(isinstance(node, Reduce) for node in walk([self.formula.value]))

    def dtype(self, *inputs: Any) -> DType:
        return self.result.dtype

    def shape(self, *inputs: Any) -> Shape:
        return self.result.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return self.formula.accesses[position]

    def compute(self, out: TensorType, *inputs: KernelTensor) -> Any:
        formula = self.formula
        given = dict(zip(formula.symbols, self.values))
        return lambda *index: _Instance(given | dict(zip(formula.index, index)), inputs).of(formula.value)


class _Instance:
    """A formula for given sizes, inputs and index. Indices are substituted as sizes, so that they simplify."""

    def __init__(self, known: dict[Symbol, Size], inputs: tuple[KernelTensor, ...]) -> None:
        self.known, self.inputs = known, inputs
        self.done: dict[Expr, Expr] = {}

    def size(self, size: Size) -> Size:
        for symbol in sizes.symbols_of([size]) - self.known.keys():  # it stands for an index that comes from data
            self.known[symbol] = as_index(self.of(symbol.lowered), self.size(symbol.upper) + 1)
        return sizes.substitute(size, self.known)

    def of(self, root: Expr) -> Expr:
        pending = [root]
        while pending:
            if needed := [arg for arg in eager_operands(pending[-1]) if arg not in self.done]:
                pending += needed
            elif (node := pending.pop()) not in self.done:
                self.done[node] = self.build(node)
        return self.done[root]

    def build(self, node: Expr) -> Expr:
        if node.size is not None:
            return cast(self.size(node.size), int64)
        if isinstance(node, Choose):
            return exprs.choose(self.of(node.args[0]), lambda: self.of(node.args[1]), lambda: self.of(node.args[2]))
        if isinstance(node, Reduce):
            extent, counter = self.of(node.args[0]), node.var.size
            assert isinstance(counter, Symbol)
            index: Any = self.known.setdefault(counter, Symbol(counter.name, upper=self.size(counter.upper)))
            return Reduce(node.combine, index, extent, self.of(node.args[1]))
        args = tuple(map(self.of, node.args))
        if isinstance(node, Element):
            return self.inputs[node.position][args]
        if isinstance(node, Guard):
            return checked(args[0], args[1], Message(node.pieces, args[2:]))
        return node.with_args(args) if args else node


def eager_operands(node: Expr) -> tuple[Expr, ...]:
    return () if node.size is not None else node.args[:1] if isinstance(node, (Choose, Reduce)) else node.args
