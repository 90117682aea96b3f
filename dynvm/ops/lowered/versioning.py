"""Moves the checks of a kernel out of its innermost loops, for a CPU.

An index that moves in equal steps is in range throughout if it is at both ends. The loop gets a version without such
checks, which runs if that is so. Otherwise the loop runs as written, and fails where it would have, or not at all.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import attrs

from dynvm.ir import loops
from dynvm.ir.dtypes import int64, uint64
from dynvm.ir.exprs import Const, Expr, Guard, Op, Var, as_expr, cast, in_range, walk
from dynvm.ir.sizes import MAX_VALUE

_LARGE = 1 << 30  # a step and a number of iterations that are below this cannot carry an index round the integers
_STILL = as_expr(0)


class _Line(NamedTuple):
    """`first + counter * step`, where both can be computed before the loop."""

    first: Expr
    step: Expr = _STILL


def with_checks_hoisted(body: loops.Body) -> loops.Body:
    return tuple(map(_statement, body))


def _statement(stmt: loops.Stmt) -> loops.Stmt:
    match stmt:
        case loops.If(condition, then, otherwise):
            return loops.If(condition, with_checks_hoisted(then), with_checks_hoisted(otherwise))
        case loops.Forever(body):
            return loops.Forever(with_checks_hoisted(body))
        case loops.For(kind=kind, body=body):
            # A vectorized loop is taken whole, since a new `if` at its end would have to run in order.
            is_innermost = not any(isinstance(inner, loops.For | loops.Forever) for inner in loops.statements(body))
            if kind == "vectorize" or is_innermost:
                return _versioned(stmt)
            return attrs.evolve(stmt, body=with_checks_hoisted(body))
    return stmt


def _versioned(loop: loops.For) -> loops.Stmt:
    if any(isinstance(stmt, loops.Allocate) for stmt in loops.statements(loop.body)):
        return loop  # Each version would hold scratch of its own.
    changing = loops.variables_bound(loop.body) | {stmt.var for stmt in loops.outer_assignments(loop.body)}
    lines: dict[Expr, _Line | None] = dict.fromkeys(changing)
    lines[loop.var] = _Line(as_expr(0), as_expr(1))
    last = loop.extent - 1
    tests: list[Expr] = []
    read = set(loops.variables_read(loop.body))

    def line_of(root: Expr) -> _Line | None:
        for node in walk([root], lambda node: node not in lines):
            lines[node] = _line(node, [lines[arg] for arg in node.args])
        return lines[root]

    def hoisted(condition: Expr) -> bool:
        if not (isinstance(condition, Op) and condition.name == "lt" and condition.args[0].dtype is uint64):
            return False
        index, limit = map(line_of, condition.args)
        if index is None or limit is None or limit.step is not _STILL:
            return False
        first, step, stop = (cast(each, int64) for each in (*index, limit.first))
        tests.append(in_range(first, stop))
        if index.step is not _STILL:
            tests.extend([in_range(first + last * step, stop), in_range(stop, MAX_VALUE)])
            tests.extend([in_range(last, _LARGE), in_range(step + _LARGE, 2 * _LARGE)])
        return True

    def unchecked(body: loops.Body) -> loops.Body:
        kept: list[loops.Stmt] = []
        for stmt in body:
            match stmt:
                # A check that passes a value on, as `checked_index` does, must stay for its readers.
                case loops.Let(var, Guard(args=(condition, *_))) if var not in read and hoisted(condition):
                    continue
                case loops.Let(var, value) if not var.mutable:
                    lines[var] = line_of(value)
                case loops.If(condition, then, otherwise):
                    stmt = loops.If(condition, unchecked(then), unchecked(otherwise))
                case loops.For(body=inner):
                    stmt = attrs.evolve(stmt, body=unchecked(inner))
            kept.append(stmt)
        return tuple(kept)

    quick = attrs.evolve(loop, body=unchecked(loop.body))
    return loops.If(functools.reduce(operator.and_, tests), (quick,), (loop,)) if tests else loop


def _line(node: Expr, operands: list[_Line | None]) -> _Line | None:
    if isinstance(node, (Const, Var)):
        return _Line(node)
    args = [line for line in operands if line is not None]
    if not isinstance(node, Op) or len(args) < len(operands):
        return None
    first = node.with_args(tuple(line.first for line in args))
    if all(line.step is _STILL for line in args):
        return _Line(first)
    a, b = args[0], args[-1]
    if node.name == "cast" and node.dtype in (int64, uint64):
        return _Line(first, a.step)
    if node.dtype is not int64:
        return None
    match node.name:
        case "add":
            return _Line(first, a.step + b.step)
        case "sub":
            return _Line(first, a.step - b.step)
        case "neg":
            return _Line(first, -a.step)
        case "mul" if a.step is _STILL:
            return _Line(first, a.first * b.step)
        case "mul" if b.step is _STILL:
            return _Line(first, a.step * b.first)
    return None
