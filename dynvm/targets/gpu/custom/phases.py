"""Cuts a user's kernel into launches: one for each outermost parallel loop, and one for what lies between two.

Blocks cannot wait for each other, so only the end of a launch orders them. A variable that a later launch needs is
computed again there if that is harmless, and is otherwise kept in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir import loops
from dynvm.ir.dtypes import bool_, int64, pointer_to
from dynvm.ir.exprs import Choose, Const, Expr, ExternCall, Guard, Load, Var, as_expr, size_of, walk
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.custom.code import bound_to
from dynvm.ops.custom.kernels import CustomKernel, Program, is_check
from dynvm.ops.primitive import Primitive, operator
from dynvm.targets.gpu.custom.mapping import Mapper, is_independent


@operator
class Launch(CustomKernel):
    """One launch of a user's kernel. Each but the first gets the first one's outputs as inputs, and writes them."""

    def statements(self, pointers: list[Var]) -> loops.Body:
        grid: Any = self.program.body[0]
        blocks = size_of(grid.extent)
        assert blocks is not None
        extent = as_expr(bound_to(self.program.symbols, self.values)(blocks))
        return (*self.bindings(pointers), attrs.evolve(grid, extent=extent))


@operator
class After(Primitive):
    """The first input, once the launch that gives the second has written it."""

    def shape(self, x: Any, token: Any) -> Shape:
        return x.shape

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        return 0


def tune_custom(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    op, program, nodes = node.op, node.op.program, Replacement(node)
    mapper = Mapper(program)
    grids = list(_grids(_without_returns(program.body), mapper, set(program.buffers[: len(node.inputs)])))
    concrete = bound_to(program.symbols, op.values)
    extra = (TensorType(var.dtype.target, (concrete(count),)) for var, count in mapper.workspaces.items())
    buffers, kinds = (*program.buffers, *mapper.workspaces), (*op.results, *extra)

    def launch(grid: loops.For, pointers: tuple[Var, ...], results: tuple[TensorType, ...]) -> Launch:
        return Launch(op.name, Program.of(pointers, program.symbols, (grid,)), op.values, results)

    first = launch(grids[0], buffers, kinds)
    written = nodes.add_many(first, *node.inputs, given=node.outputs if len(grids) == 1 else ())
    # A token, which nothing reads, chains each launch to the one before.
    token: tuple[Value, ...] = ()
    for grid in grids[1:]:
        unused = tuple(Var("token", pointer_to(int64)) for _ in range(len(token) + 1))
        later = launch(grid, (*buffers, *unused), (TensorType(int64, ()),))
        token = nodes.add_many(later, *node.inputs, *written, *token)
    for output, value in zip(node.outputs, written) if token else ():
        nodes.define(output, After(), value, *token)
    return nodes.made


def _grids(body: loops.Body, mapper: Mapper, inputs: set[Var]) -> Iterator[loops.For]:
    steps = [step for step in _flattened(body, None) if not mapper.takes_over(step[1])]
    repeatable: set[Var] = set()
    defined: list[loops.Let] = []  # by the launches so far
    cells: dict[Var, Var] = {}
    serial: list[loops.Stmt] = []

    def is_repeatable(stmt: loops.Stmt) -> bool:
        if not isinstance(stmt, loops.Let) or stmt.var.mutable:
            return False
        varying = {let.var for let in (*defined, *serial) if isinstance(let, loops.Let)} - repeatable
        return not any(
            isinstance(node, (ExternCall, Guard))
            or node in varying
            or (isinstance(node, Load) and node.args[0] not in inputs)
            for node in walk([stmt.value])
        )

    def prelude() -> loops.Body:
        kept = (let for let in defined if let.var in repeatable or let.var in cells)
        return tuple(loops.Let(let.var, Load(cells[let.var], 0)) if let.var in cells else let for let in kept)

    def close(rest: list[tuple[Expr | None, loops.Stmt]]) -> loops.For:
        """The launch for the serial statements so far."""
        later = [part for when, stmt in rest for part in (stmt, loops.If(as_expr(True if when is None else when), ()))]
        needed = {*loops.variables_read(later), *(stmt.var for stmt in loops.outer_assignments(tuple(later)))}
        start, own = prelude(), [stmt.var for stmt in serial if isinstance(stmt, loops.Let)]
        cells.update({var: mapper.workspace(var.dtype, 1) for var in own if var in needed - repeatable})
        changed = {*own, *(stmt.var for stmt in loops.outer_assignments(tuple(serial)))}
        saves = (loops.Store(cell, as_expr(0), var) for var, cell in cells.items() if var in changed)
        return mapper.one_block((*start, *serial, *saves), is_last=not rest)

    launches = 0
    for position, (when, stmt) in enumerate(steps):
        if not is_independent(stmt):
            if is_repeatable(stmt):
                repeatable.add(stmt.var)  # type: ignore[attr-defined]
            serial.append(stmt)
            continue
        if not all(getattr(each, "var", None) in repeatable for each in serial):
            yield close(steps[position:])
        defined += [each for each in serial if isinstance(each, loops.Let)]
        serial.clear()
        launches += 1
        yield mapper.grid(prelude(), when, stmt)
    if not launches or not all(isinstance(each, loops.Let) and not _has_effect(each) for each in serial):
        yield close([])


def _has_effect(let: loops.Let) -> bool:
    return isinstance(let.value, (ExternCall, Guard))


def _holds_grid(stmt: loops.Stmt) -> bool:
    if isinstance(stmt, loops.If):
        return any(map(_holds_grid, (*stmt.then, *stmt.otherwise)))
    return is_independent(stmt)


def _flattened(body: loops.Body, when: Expr | None) -> Iterator[tuple[Expr | None, loops.Stmt]]:
    """The statements, with the branches round parallel loops dissolved. Such a loop comes with its condition."""
    for stmt in body:
        if isinstance(stmt, loops.If) and _holds_grid(stmt):
            taken, other = Var("taken", bool_), Var("other", bool_)
            yield None, loops.Let(taken, stmt.condition if when is None else _if(when, stmt.condition))
            yield None, loops.Let(other, ~taken if when is None else when & ~taken)
            yield from _flattened(stmt.then, taken)
            yield from _flattened(stmt.otherwise, other)
        elif when is None or isinstance(stmt, loops.Allocate) or is_independent(stmt):
            yield when, stmt
        elif isinstance(stmt, loops.Let) and isinstance(stmt.value, ExternCall):
            cell, got = Var("cell", stmt.var.dtype, mutable=True), Var("got", stmt.var.dtype)
            yield None, loops.Let(cell, Const(0, cell.dtype))
            yield None, loops.If(when, (loops.Let(got, stmt.value), loops.Assign(cell, got)))
            yield None, loops.Let(stmt.var, cell)
        elif isinstance(stmt, loops.Let) and not is_check(stmt):
            yield None, loops.Let(stmt.var, _if(when, stmt.value))
        else:
            yield None, loops.If(when, (stmt,))


def _if(when: Expr, value: Expr) -> Expr:
    return Choose(when, value, Const(0, value.dtype))


def _without_returns(body: loops.Body) -> loops.Body:
    """A thread cannot leave, since the others may wait for it. So a flag makes it skip the rest."""
    done = Var("done", bool_, mutable=True)

    def returns(stmts: loops.Body) -> bool:
        return any(isinstance(stmt, loops.Return) for stmt in loops.statements(stmts))

    def rewrite(stmts: loops.Body, in_loop: bool, is_last: bool) -> loops.Body:
        position = next((at for at, stmt in enumerate(stmts) if returns((stmt,))), None)
        if position is None:
            return stmts
        before, stmt, rest = stmts[:position], stmts[position], stmts[position + 1 :]
        if isinstance(stmt, loops.Return):
            return before if is_last else (*before, loops.Assign(done, as_expr(True)), *[loops.Break()] * in_loop)
        if isinstance(stmt, loops.If):
            paths = (rewrite(path, in_loop, is_last and not rest) for path in stmt.bodies)
            stmt = loops.If(stmt.condition, *paths)
        else:
            inner = rewrite(stmt.bodies[0], True, False)
            stmt = loops.For(stmt.var, stmt.extent, inner) if isinstance(stmt, loops.For) else loops.Forever(inner)
        rest = rewrite(rest, in_loop, is_last)
        if in_loop:
            return (*before, stmt, loops.If(done, (loops.Break(),)), *rest)
        return (*before, stmt, *[loops.If(~done, rest)] * bool(rest))

    result = rewrite(body, False, True)
    used = loops.outer_assignments(result) or done in set(loops.variables_read(result))
    return (loops.Let(done, as_expr(False)), *result) if used else result
