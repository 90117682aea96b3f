"""Compiles a shape function that scans its operands' data into a kernel, which runs before the operator's own.

The kernel stores all the sizes in one row, output after output. For an `at_most` it stores the bound.
"""

import operator
from collections.abc import Callable, Mapping, Sequence

from dynvm.hybrid.intrinsics import AtMost
from dynvm.hybrid.lowering import Lowering
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.ir import sizes
from dynvm.ir.dtypes import int64, pointer_to
from dynvm.ir.exprs import Expr, Var
from dynvm.ir.sizes import MAX_DIM, Size, Symbol
from dynvm.shape_funcs.results import Extent, OutputShapes, unfit_size


class ShapeScanner(Lowering):
    """Lowers a shape function, built-in or a user's, so that each `return` fills the row."""

    def __init__(self) -> None:
        super().__init__()
        # What each `return` gives. All have one form, and a size that comes from data is a variable of the kernel.
        self.returns: list[OutputShapes] = []
        self.row_pointer = Var("sizes", pointer_to(int64))
        self._row = buffer(self.row_pointer, (MAX_DIM,))  # Its true length is not known before the first `return`.

    def scan(
        self, function: Callable[..., object], operands: Sequence[KernelTensor | None], row: KernelTensor | None = None
    ) -> None:
        """Lower `function`. The sizes go to `row`, or else to the memory at `row_pointer`."""
        self._row = row or self._row
        self.call(function, *operands)

    def is_valid_size(self, size: Size) -> Expr | bool:
        return self.operate(operator.ge, size, 0)

    def emit_return(self, value: object) -> None:
        given = OutputShapes.of(_with_vectors_listed(value))
        result = given.map(lambda size: self.keep("size", self.integer(size, "a size")))
        for earlier in self.returns[:1]:
            if result.several != earlier.several or result.count_numbers != earlier.count_numbers:
                raise self.refuse("every `return` must give shapes of the same rank, with `at_most` in the same places")
        self.returns.append(result)
        entries = [(axis, size) for shape in result.bounds for axis, size in enumerate(shape)]
        for position, (axis, size) in enumerate(entries):
            if (is_valid := self.is_valid_size(size)) is not True:
                self.require(is_valid, unfit_size(size, axis))
            self.body.append(self._row.store(position, size))
        super().emit_return(None)

    @property
    def row_length(self) -> int:
        return sum(map(len, self.returns[0].shapes))

    def shapes(self, row: Sequence[Symbol], known: Mapping[Symbol, Size]) -> OutputShapes:
        """The outputs' shapes, given a symbol for each entry of the row.

        `known` has the value of each symbol that needs no data. A size of only those stays what it is, and a size that
        is given twice gets one symbol, so that the compiler still knows which axes are equal.
        """
        rows = [[size for shape in result.bounds for size in shape] for result in self.returns]
        shared: dict[tuple[int, ...], Size] = {}
        found: list[Size] = []
        for column, symbol in zip(zip(*rows), row, strict=True):
            needs_no_data = all(map(sizes.is_size, column)) and sizes.symbols_of(column) <= known.keys()
            if needs_no_data and len(set(column)) == 1:
                found.append(sizes.substitute(column[0], known))
            else:
                # Expressions are told apart by identity, since their `==` builds a comparison.
                found.append(shared.setdefault(tuple(map(id, column)), symbol))
        values = iter(found)
        counts: dict[AtMost, AtMost] = {}

        def next_extent(returned: Extent) -> Extent:
            value = next(values)
            return counts.setdefault(returned, AtMost(value)) if isinstance(returned, AtMost) else value

        first = self.returns[0]
        return OutputShapes(tuple(tuple(map(next_extent, shape)) for shape in first.shapes), first.several)


def _with_vectors_listed(value: object) -> object:
    """A shape may be returned as a vector of int64."""
    if isinstance(value, tuple):
        return tuple(map(_with_vectors_listed, value))
    if isinstance(value, KernelTensor) and value.ndim == 1 and value.dtype is int64:
        return tuple(value)
    return value
