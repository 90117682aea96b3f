"""Tensor expressions as users write them: placeholders, `compute`, and reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.kernels.scalars import Counter, Number, Scalar, expr_of, operate
from dynvm.frontend.python.arrays import Array, element_reader
from dynvm.frontend.python.dtypes import in_formulas
from dynvm.frontend.python.integers import Int, as_shape, as_size, described, dim
from dynvm.frontend.python.tracing import LIBRARY, placed, setting, traced, user_line
from dynvm.hybrid.script import signature_of
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import bool_, int64
from dynvm.ir.exprs import Expr, as_expr, size_of
from dynvm.ir.graph import TensorType, Value
from dynvm.ir.sizes import MAX_DIM, Shape, Size, Symbol
from dynvm.ops.builder import Tensor, active_builder, current, require
from dynvm.ops.formulas import Compute
from dynvm.te.compute import Reduce
from dynvm.te.formula import Element, Formula, Substitution, depth_of
from dynvm.te.safety import ReadSite, with_checks

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

ShapeLike: TypeAlias = int | Int | str | Sequence[int | Int | str]  # A string is the name of a dim.

# The longest chain of operations in a formula. Lowering recurses along it, and through the stages inlined in it.
_DEEPEST = 120


class ReduceAxis(Scalar):
    """An index that `sum`, `max` or `min` runs over."""

    def __init__(self, name: str, start: Number, stop: Number) -> None:
        self.extent = operate("sub", stop, start).expr
        if not self.extent.dtype.is_integer:
            raise ModelError(f"the limits of a reduction axis must be integers, not {self.extent.dtype}")
        self.extent = exprs.cast(self.extent, int64)
        self.symbol = _counter(Counter, name, self.extent)
        super().__init__(operate("add", Scalar(as_expr(self.symbol)), start).expr)


def _counter(kind: type[Symbol], name: str, extent: Expr) -> Symbol:
    return kind(name, upper=MAX_DIM if (size := size_of(extent)) is None else size - 1)


def _name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise ModelError(f"a name must be a string that is not empty, not {name!r}")
    return name


def _shape(shape: ShapeLike) -> Shape:
    given = [shape] if isinstance(shape, str) else shape
    found = as_shape(
        [dim(n) if isinstance(n, str) else n for n in given] if isinstance(given, (tuple, list)) else given
    )
    for size in found:
        if sizes.bounds(size)[1] < 0 or sizes.bounds(size)[0] > MAX_DIM:
            raise ShapeError(f"an axis cannot have the size {size}")
    return found


@placed
def placeholder(shape: ShapeLike, dtype: DTypeLike = "float32", name: str = "input") -> Array:
    """An input of a kernel. Its sizes are integers, dims or their names, and arithmetic on dims."""
    if active_builder():
        raise ModelError("a model cannot make a placeholder\n  hint: make it a parameter of the function")
    return Array(Tensor(Value(TensorType(in_formulas(dtype), _shape(shape)), _name(name))))


@placed
def reduce_axis(*limits: Number, name: str = "r") -> ReduceAxis:
    """An index over `range(stop)` or `range(start, stop)`. Inside a formula, those may depend on indices and data."""
    if len(limits) not in (1, 2):
        raise ModelError(f"reduce_axis takes a stop, or a start and a stop, but was given {len(limits)} limits")
    start = limits[0] if len(limits) == 2 else 0
    return ReduceAxis(_name(name), start, limits[-1])


def _reduction(name: str, combine: str, meaning: str) -> Callable[..., Scalar]:
    def function(term: Number, axis: ReduceAxis | Sequence[ReduceAxis] | None = None) -> Scalar:
        given = list(axis) if isinstance(axis, (tuple, list)) else [axis]
        axes = [each for each in given if isinstance(each, ReduceAxis)]
        if len({id(each) for each in axes}) < len(given):
            hint = f"for an axis of an array, use dv.{name}" if name == "sum" else f"for two numbers, use {name}imum"
            raise ModelError(f"{name} runs over distinct axes from reduce_axis, not {axis!r}\n  hint: {hint}")
        # Each reduction gets counters of its own, so that one axis can serve several.
        fresh: dict[Symbol, Symbol] = {}
        extents = []
        for each in axes:
            expr_of(each)  # This refuses an axis that belongs to another formula.
            extents.append(Substitution(fresh)(each.extent))
            fresh[each.symbol] = _counter(Symbol, each.symbol.name, extents[-1])
        value = Substitution(fresh)(expr_of(term))
        folds = combine if value.dtype is not bool_ else {"add": "add", "max": "or", "min": "and"}[combine]
        value = exprs.cast(value, int64) if value.dtype is bool_ and folds == "add" else value
        for symbol, extent in reversed(list(zip(fresh.values(), extents))):
            value = Reduce(folds, symbol, extent, value)
        return Scalar(value)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return placed(function)


sum = _reduction("sum", "add", "The sum of `term` over one or several axes, in the dtype of `term`.")
max = _reduction("max", "max", "The greatest `term` over one or several axes. Of none, it is the dtype's lowest.")
min = _reduction("min", "min", "The least `term` over one or several axes. Of none, it is the dtype's highest.")


class _Writer:
    """Notes the arrays that a formula reads."""

    def __init__(self) -> None:
        self.operands: dict[int, Array] = {}
        self.reads: list[ReadSite] = []

    @placed
    def __call__(self, array: Array, key: object) -> Scalar | Array:
        parts = key if isinstance(key, tuple) else (key,)
        shape = array.extents
        name = name_of(array)
        if len(parts) != len(shape) or not all(isinstance(at, (Scalar, Int, int, np.integer)) for at in parts):
            if not any(isinstance(at, Scalar) for at in parts):
                return LIBRARY["Array.index"](array, key)
            problem = f"{name}{list(shape)} takes {len(shape)} integer indices in a formula"
            raise ShapeError(f"{problem}, not {', '.join(map(_described, parts))}")
        index = [expr_of(at) for at in parts]
        if wrong := [at.dtype for at in index if not at.dtype.is_integer]:
            raise ModelError(f"an index of {name} must be an integer, not {wrong[0]}\n  hint: divide with //")
        for axis, at in enumerate(parts):
            if isinstance(at, (int, np.integer)) and at < 0:  # only a constant counts from the end
                index[axis] = as_expr(shape[axis] + int(at))
        self.operands.setdefault(id(array), array)
        self.reads.append(ReadSite(list(self.operands).index(id(array)), name, shape, user_line()))
        return Scalar(Element(len(self.reads) - 1, in_formulas(array.tensor.dtype), index))


def _described(part: object) -> str:
    return "an index" if isinstance(part, Scalar) else described(part)


def name_of(array: Array) -> str:
    """What the user called an array, or else the function that made it."""
    nodes = array.made_by.nodes if array.made_by else ()
    if array.made_by and not (nodes and isinstance(nodes[-1].op, Compute)):
        return array.made_by.title.removeprefix("Array.").strip("<>")
    return array.tensor.value.name or "an array"


@placed
def compute(shape: ShapeLike, element: Callable[..., Number], name: str = "compute") -> Array:
    """The array whose element at an index is `element(*index)`. That is called once, with symbolic indices."""
    extents = _shape(shape)
    name = _name(name)
    writer = _Writer()
    index = tuple(Counter(called, upper=n - 1) for called, n in zip(_index_names(element, len(extents)), extents))
    with setting(element_reader, writer):
        value = expr_of(element(*(Scalar(as_expr(at)) for at in index)))
    _check_depth(value)
    formula = Formula.of(index, extents, value)
    if loose := [symbol for symbol in formula.sizes if isinstance(symbol, Counter)]:
        raise ModelError(f"{name} uses the axis {loose[0]} outside a sum, max or min over it")
    return _applied(name, with_checks(formula, writer.reads), list(writer.operands.values()))


@traced
def _applied(name: str, formula: Formula, operands: list[Array]) -> Array:
    def bound(size: Size) -> Size:
        """A stage that a model uses has that model's values for its dims."""
        return as_size(Int(size))

    inputs = [x.use() for x in operands]
    shape = tuple(map(bound, formula.shape))
    for size in shape:
        require(sizes.less_equal(0, size), f"{name} cannot have the shape ", shape)
    op = Compute.of(name, formula, tuple(map(bound, formula.sizes)), [x.shape for x in inputs])
    return Array(current().add(op, inputs, [TensorType(formula.value.dtype, shape)])[0])


def _index_names(element: object, rank: int) -> list[str]:
    if not callable(element):
        raise ModelError(f"compute needs a function from an index to the element, not {described(element)}")
    try:
        signature = signature_of(element)
    except ValueError:
        return [f"i{axis}" for axis in range(rank)]
    try:
        given = signature.bind(*range(rank)).arguments
    except TypeError:
        raise ShapeError(f"the shape has {rank} axes, but the function takes {signature}") from None
    named = [name for name, value in given.items() if isinstance(value, int)]
    return named + [f"i{axis}" for axis in range(len(named), rank)]


def _check_depth(value: Expr) -> None:
    if (depth := depth_of(value)) > _DEEPEST:
        raise UnsupportedError(
            f"the formula is {depth} operations deep, and the most is {_DEEPEST}"
            "\n  hint: write a long sum with reduce_axis, or cut the formula into stages"
        )
