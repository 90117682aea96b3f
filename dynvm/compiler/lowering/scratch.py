"""Bounds the scratch that a CPU kernel allocates, from its loop IR and in terms of its own sizes."""

import functools
from collections.abc import Iterator

from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import bool_, int64, uint64
from dynvm.ir.exprs import Choose, Const, Expr, Guard, Op, var_of
from dynvm.ir.sizes import Size, Symbol

Span = tuple[Size, Size]  # the least and the most
_LONGEST = 400  # terms of a bound. Each product may double them, so a longer one gives way to the dtype's range.


def scratch_of(procedure: loops.Procedure, params: tuple[Symbol, ...]) -> tuple[tuple[str, str], ...]:
    """For each allocation, the most bytes that it takes, and the most tasks that may each make it."""
    bound: dict[Expr, Expr | loops.For] = {}  # for each variable, its value or its loop
    given: dict[Expr, Symbol] = {var_of(symbol): symbol for symbol in params}

    @functools.cache
    def span(expr: Expr) -> Span:
        if isinstance(expr, Const) and not expr.dtype.is_float:
            return int(expr.value), int(expr.value)
        if expr in given:
            return given[expr], given[expr]
        if expr.size is not None and expr.size.symbols <= set(params):
            return expr.size, expr.size
        if isinstance(source := bound.get(expr), loops.For):
            return 0, sizes.maximum(span(source.extent)[1] - 1, 0)
        if source is not None:
            return span(source)
        if isinstance(expr, Guard):
            return span(expr.args[1])
        if isinstance(expr, Op | Choose) and expr.dtype in (int64, uint64):
            name = expr.name if isinstance(expr, Op) else "select"
            found = _operate(name, expr, list(map(span, expr.args)))
            if found and max(map(sizes.weight, found)) <= _LONGEST:
                return found
        if expr.dtype is bool_ or (expr.dtype.is_integer and expr.dtype.bits < 32):
            return int(expr.dtype.lowest), int(expr.dtype.highest)
        return -sizes.MAX_VALUE, sizes.MAX_VALUE

    def allocations(body: loops.Body, parallel: loops.For | None) -> Iterator[tuple[Size, Size]]:
        for stmt in body:
            if isinstance(stmt, loops.Allocate):
                most_bytes = span(stmt.count)[1] * stmt.var.dtype.target.itemsize
                most_tasks = span(parallel.extent)[1] if parallel else 1
                yield most_bytes, most_tasks
            elif isinstance(stmt, loops.Let | loops.For) and not stmt.var.mutable:
                bound[stmt.var] = stmt.value if isinstance(stmt, loops.Let) else stmt
            outermost = parallel  # Only that is shared among threads.
            if parallel is None and isinstance(stmt, loops.For) and stmt.kind == "parallel":
                outermost = stmt
            for inner in stmt.bodies:
                yield from allocations(inner, outermost)

    return tuple((sizes.format_size(most), sizes.format_size(n)) for most, n in allocations(procedure.body, None))


def _operate(name: str, expr: Expr, args: list[Span]) -> Span | None:
    """The range of an operation whose first operand is from `a` to `b`, and whose last is from `c` to `d`."""
    a, b = args[0]
    c, d = args[-1]
    natural = sizes.bounds(a)[0] >= 0
    match name:
        case "cast" if not expr.args[0].dtype.is_float and (natural or expr.dtype is int64):
            return a, b
        case "add":
            return a + c, b + d
        case "sub" if expr.dtype is int64:
            return a - d, b - c
        case "neg" if expr.dtype is int64:
            return -b, -a
        case "mul" if natural and sizes.bounds(c)[0] >= 0:
            return a * c, b * d
        case "mul":
            corners = a * c, a * d, b * c, b * d
            return sizes.minimum(*corners), sizes.maximum(*corners)
        case "min" | "max":
            return sizes.FUNCTIONS[name](a, c), sizes.FUNCTIONS[name](b, d)
        case "select":
            return sizes.minimum(args[1][0], c), sizes.maximum(args[1][1], d)
        case "floordiv" | "div" if c == d and sizes.bounds(c)[0] > 0 and (natural or name == "floordiv"):
            return a // c, b // c
        case "floordiv" | "div" if sizes.bounds(c)[0] >= 0:
            return sizes.minimum(a, 0), sizes.maximum(b, 0) // sizes.maximum(c, 1)
        case "mod" | "rem" if sizes.bounds(c)[0] >= 0 and (natural or name == "mod"):
            return 0, sizes.maximum(d - 1, b if sizes.bounds(c)[0] == 0 else 0)
    return None
