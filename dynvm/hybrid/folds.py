"""Lowers `sum`, `min`, `max`, `any` and `all` of a generator, whose ranges may be known only at run time."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from dynvm.hybrid.evaluator import assigned_names
from dynvm.hybrid.intrinsics import Range
from dynvm.hybrid.lowering import Lowering
from dynvm.ir import exprs
from dynvm.ir.dtypes import bool_, int64
from dynvm.ir.exprs import Expr, Scalar, as_expr, cast
from dynvm.ir.sizes import Size

_UNROLLED = 8  # a reduction this short is written out, so that its variable can index a shape
_FOLDS: dict[Callable[..., object], str] = {sum: "add", min: "min", max: "max", any: "or", all: "and"}
_ON_NUMBERS: dict[str, Callable[..., Scalar]] = {
    "add": operator.add,
    "min": min,
    "max": max,
    "or": operator.or_,
    "and": operator.and_,
}


class Folding(Lowering):
    """A subclass says what a reduction over a run-time range is."""

    def sweep(self, combine: str, extent: Any, term: Callable[[Size], Any]) -> Any:
        """Fold `term(i)` over `range(extent)`."""
        raise NotImplementedError

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name() as callee, [ast.GeneratorExp(item, clauses)], []):
                function = self.value(callee)
                if combine := next((name for builtin, name in _FOLDS.items() if builtin is function), None):
                    outer = self.frame.names
                    total = self.fold(combine, item, clauses)
                    self.frame.names = outer
                    return function(()) if total is None else total
        return super().value(node)

    def fold(self, combine: str, item: ast.expr, clauses: list[ast.comprehension]) -> Any:
        """The reduction of a generator, or None if it is known to be empty."""
        if not clauses:
            value = self.condition(item) if combine in ("and", "or") else self.value(item)
            return (
                cast(value, int64) if combine == "add" and isinstance(value, Expr) and value.dtype is bool_ else value
            )
        clause = clauses[0]
        outer = self.frame.names
        hidden = assigned_names([clause.target])

        def kept(tests: list[ast.expr]) -> Any:
            if not tests:
                return self.fold(combine, item, clauses[1:])
            if isinstance(test := self.condition(tests[0]), bool):
                return kept(tests[1:]) if test else None
            found: list[Expr] = []

            def then() -> Expr:
                value = kept(tests[1:])
                found.append(exprs.identity(combine, int64) if value is None else as_expr(value))
                return found[0]

            return self.fork(test, then, lambda: exprs.identity(combine, found[0].dtype))

        def term(element: object) -> Any:
            self.frame.names = {name: value for name, value in outer.items() if name not in hidden}
            self.store(clause.target, element)
            return self.keep("term", kept(clause.ifs))

        over = self.value(clause.iter)
        if isinstance(over, Range):
            start, step, extent = self.trips(over)

            def at(index: Size) -> Any:
                value = term(self.operate(operator.add, start, self.operate(operator.mul, index, step)))
                return exprs.identity(combine, bool_ if combine in ("and", "or") else int64) if value is None else value

            if isinstance(extent, int) and extent <= _UNROLLED and isinstance(start, int) and isinstance(step, int):
                over = range(start, start + extent * step, step) if extent > 0 else over
            if isinstance(over, Range):
                return self.sweep(combine, extent, at)
        terms = [value for value in map(term, over) if value is not None]
        return functools.reduce(functools.partial(self.operate, _ON_NUMBERS[combine]), terms) if terms else None
