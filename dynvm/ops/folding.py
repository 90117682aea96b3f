"""Computes an operator on small integer tensors as arithmetic on sizes, by the operator's own formula.

Integers wrap and sizes do not. So an element that may leave its dtype's range on the way is only `Unwrapped`: a shape
may use it, and anything else takes the element from a kernel.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, int32, int64
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Check, TensorType
from dynvm.ir.indexing import NotSymbolicError, as_size
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.primitive import FormulaOp
from dynvm.ops.sources import Sizes

# The dtypes that exporters compute shapes in. A larger factor than this is meant to wrap, as in a hash.
_LARGEST_FACTOR = {int32: 1 << 24, int64: 1 << 32}


class Unwrapped(NamedTuple):
    """An integer that equals `size` if `checks` hold. int64 needs none, since arithmetic in registers checks itself."""

    size: Size
    checks: tuple[Check, ...] = ()


Folded: TypeAlias = Size | Unwrapped


def unwrapped(element: Folded) -> Unwrapped:
    return element if isinstance(element, Unwrapped) else Unwrapped(element)


def range_check(size: Size, dtype: DType) -> Check:
    fits = sizes.minimum(sizes.less_equal(dtype.lowest, size), sizes.less_equal(size, dtype.highest))
    return Check(fits, Message.of("the model computes the size ", size, f" in {dtype}, which cannot hold it"))


def wrapped(size: Size, dtype: DType) -> Size:
    """What `size` becomes in a dtype of fewer than 64 bits."""
    return (size - dtype.lowest) % (1 << dtype.bits) + dtype.lowest


def fixed_shape(kind: TensorType) -> tuple[int, ...]:
    """The shape of a tensor that is known to have no symbolic size."""
    shape = tuple(size for size in kind.shape if isinstance(size, int))
    assert len(shape) == kind.ndim
    return shape


def fold(
    op: FormulaOp,
    out: TensorType,
    inputs: Sequence[tuple[TensorType, Sequence[Folded]]],
    holds: Callable[[Size], bool | None],
) -> tuple[list[Folded], list[Check]]:
    """The output's elements, and the checks that the exact ones need. `holds` says what is known of a condition."""
    folder = _Folder(holds)
    operands = [folder.operand(*each) for each in inputs]
    result = KernelTensor(out.shape, out.dtype, op.compute(out, *operands))
    elements = [folder.element(result[index]) for index in itertools.product(*map(range, out.shape))]
    return elements, folder.checks


class _Folder:
    """The formula sees a symbol in place of each unwrapped element, which shows the results that depend on it."""

    def __init__(self, holds: Callable[[Size], bool | None]) -> None:
        self.holds = holds
        self.stand_ins: dict[tuple[Unwrapped, DType], Symbol] = {}
        self.checks: list[Check] = []

    def operand(self, kind: TensorType, elements: Sequence[Folded]) -> KernelTensor:
        dtype = kind.dtype

        def seen(element: Folded) -> Size:
            if not isinstance(element, Unwrapped):
                return element
            return self.stand_ins.setdefault((element, dtype), Symbol("wrapped", dtype.lowest, dtype.highest))

        source = Sizes(tuple(map(seen, elements)), fixed_shape(kind), dtype)
        return KernelTensor(kind.shape, dtype, source.compute(kind) if elements else lambda *at: 0)

    def element(self, expr: Expr) -> Folded:
        guards: list[Check] = []
        steps: list[tuple[Size, DType]] = []
        size = as_size(expr, lambda *check: guards.append(Check(*check)), lambda *step: steps.append(step))
        used = sizes.symbols_of([size, *(guard.condition for guard in guards)])
        sources = [element for (element, _), symbol in self.stand_ins.items() if symbol in used]
        risks = [*sources, *filter(None, (self.risk(self.restored(step), dtype) for step, dtype in steps))]
        guards = [Check(self.restored(guard.condition), guard.message.map(self.restored)) for guard in guards]
        if not risks:
            self.checks += guards
            return size
        checks = dict.fromkeys([*(check for risk in risks for check in risk.checks), *guards])
        return Unwrapped(self.restored(size), tuple(checks))

    def restored(self, size: Size) -> Size:
        values = {symbol: element.size for (element, _), symbol in self.stand_ins.items()}
        return sizes.substitute(size, values) if values else size

    def risk(self, size: Size, dtype: DType) -> Unwrapped | None:
        """The result of one step of the formula, if that may wrap."""
        lowest, highest = sizes.bounds(size)
        if dtype.lowest <= lowest and highest <= dtype.highest:
            return None
        if max(map(abs, sizes.terms_of(size).values())) > _LARGEST_FACTOR.get(dtype, 0):
            raise NotSymbolicError
        if dtype is int64:
            return Unwrapped(size)
        check = range_check(size, dtype)
        return None if self.holds(check.condition) else Unwrapped(size, (check,))
