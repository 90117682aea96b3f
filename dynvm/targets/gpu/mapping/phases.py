"""Cuts a kernel into launches: one for each outermost parallel loop, and one for what lies between two.

Blocks cannot wait for each other, so only the end of a launch orders them. A variable that a later launch needs is
computed again there if that is harmless, and is otherwise kept in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.ir import loops
from dynvm.ir.dtypes import bool_, int64, pointer_to
from dynvm.ir.exprs import Choose, Const, Expr, ExternCall, Guard, Load, Var, as_expr, walk
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.lowered.kernels import KernelCode, LoopKernel, Scheduled, is_check
from dynvm.ops.primitive import Primitive, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.mapping.grids import Mapper, is_independent


@operator
class After(Primitive):
    """The first input, once the launch that gives the second has written it."""

    def shape(self, x: Operand, token: Operand) -> Shape:
        return x.shape

    def view(self, out: TensorType, *inputs: TensorType) -> Size | None:
        return 0


def map_to_launches(node: Node[LoopKernel], constant: list[bool], machine: Gpu) -> list[Node]:
    """The first launch gives the outputs and the workspaces. Each later one gets those as inputs, and writes them."""
    op = node.op
    mapper = Mapper(op.code)
    inputs = set(op.code.buffers[: len(node.inputs)])
    first, *later = _Cutter(mapper, inputs).cut(_without_returns(op.code.body))
    buffers = (*op.code.buffers, *mapper.workspaces)
    kinds = [output.tensor_type for output in node.outputs]
    kinds += [TensorType(var.dtype.target, (op.concrete(count),)) for var, count in mapper.workspaces.items()]

    def launch(grid: loops.For, pointers: tuple[Var, ...], results: list[TensorType]) -> Scheduled:
        code = KernelCode(pointers, op.code.symbols, (grid,))
        return Scheduled(op.name, code, op.values, tuple(results), sums_in_blocks=op.sums_in_blocks)

    nodes = Replacement(node)
    written = nodes.add_many(launch(first, buffers, kinds), *node.inputs, given=() if later else node.outputs)
    # A token, which nothing reads, chains each launch to the one before.
    token: tuple[Value, ...] = ()
    for grid in later:
        token_pointers = tuple(Var("token", pointer_to(int64)) for _ in range(len(token) + 1))
        following = launch(grid, (*buffers, *token_pointers), [TensorType(int64, ())])
        token = nodes.add_many(following, *node.inputs, *written, *token)
    if later:
        for output, value in zip(node.outputs, written):
            nodes.define(output, After(), value, *token)
    return nodes.made


class _Step(NamedTuple):
    """A statement at the top level of a kernel. Only a parallel loop has a condition, `when`, beside it."""

    when: Expr | None
    stmt: loops.Stmt


class _Cutter:
    """Goes through a kernel's steps, and makes a launch of each parallel loop and of the serial code before it."""

    def __init__(self, mapper: Mapper, inputs: set[Var]) -> None:
        self.mapper = mapper
        self.inputs = inputs  # the buffers that nothing writes
        self.serial: list[loops.Stmt] = []  # the statements since the last parallel loop
        self.defined: list[loops.Let] = []  # the variables from before that loop
        self.repeatable: set[Var] = set()  # the variables that any launch can compute again
        self.cells: dict[Var, Var] = {}  # the memory of each other variable that a later launch needs

    def cut(self, body: loops.Body) -> list[loops.For]:
        steps = [step for step in _flattened(body, None) if not self.mapper.takes_over(step.stmt)]
        launches: list[loops.For] = []
        for position, (when, stmt) in enumerate(steps):
            if not is_independent(stmt):
                if isinstance(stmt, loops.Let) and self.is_repeatable(stmt):
                    self.repeatable.add(stmt.var)
                self.serial.append(stmt)
                continue
            if not all(isinstance(each, loops.Let) and each.var in self.repeatable for each in self.serial):
                launches.append(self.serial_launch(steps[position:]))
            self.defined += [each for each in self.serial if isinstance(each, loops.Let)]
            self.serial = []
            launches.append(self.mapper.grid(self.prelude(), when, stmt))
        if not launches or any(map(_has_effect, self.serial)):
            launches.append(self.serial_launch([]))
        return launches

    def is_repeatable(self, let: loops.Let) -> bool:
        """Whether computing it again, in any later launch, gives the same value and does nothing else."""
        if let.var.mutable or _has_effect(let):
            return False
        earlier = {stmt.var for stmt in (*self.defined, *self.serial) if isinstance(stmt, loops.Let)}
        varying = earlier - self.repeatable
        for node in walk([let.value]):
            if node in varying or (isinstance(node, Load) and node.args[0] not in self.inputs):
                return False
        return True

    def prelude(self) -> loops.Body:
        """The statements that give a launch the variables of earlier ones."""
        lets = []
        for let in self.defined:
            if let.var in self.cells:
                lets.append(loops.Let(let.var, Load(self.cells[let.var], 0)))
            elif let.var in self.repeatable:
                lets.append(let)
        return tuple(lets)

    def serial_launch(self, rest: list[_Step]) -> loops.For:
        """The launch for the serial statements so far. It ends by saving the variables that the `rest` need."""
        later = tuple(stmt if when is None else loops.If(when, (stmt,)) for when, stmt in rest)
        needed = {*loops.variables_read(later), *(stmt.var for stmt in loops.outer_assignments(later))}
        prelude = self.prelude()
        own = [stmt.var for stmt in self.serial if isinstance(stmt, loops.Let)]
        for var in own:
            if var in needed and var not in self.repeatable:
                self.cells[var] = self.mapper.workspace(var.dtype, 1)
        changed = {*own, *(stmt.var for stmt in loops.outer_assignments(tuple(self.serial)))}
        saves = [loops.Store(cell, as_expr(0), var) for var, cell in self.cells.items() if var in changed]
        return self.mapper.one_block((*prelude, *self.serial, *saves), is_last=not rest)


def _has_effect(stmt: loops.Stmt) -> bool:
    if not isinstance(stmt, loops.Let):
        return True
    return any(isinstance(node, ExternCall | Guard) for node in walk([stmt.value]))


def _holds_grid(stmt: loops.Stmt) -> bool:
    if isinstance(stmt, loops.If):
        return any(map(_holds_grid, (*stmt.then, *stmt.otherwise)))
    return is_independent(stmt)


def _flattened(body: loops.Body, when: Expr | None) -> Iterator[_Step]:
    """The statements, with the branches round parallel loops dissolved. Such a loop comes with its condition."""
    read = set(loops.variables_read(body))  # A check that passes a value on must stay in scope for its readers.
    for stmt in body:
        if isinstance(stmt, loops.If) and _holds_grid(stmt):
            taken, other = Var("taken", bool_), Var("other", bool_)
            yield _Step(None, loops.Let(taken, stmt.condition if when is None else _if(when, stmt.condition)))
            yield _Step(None, loops.Let(other, ~taken if when is None else when & ~taken))
            yield from _flattened(stmt.then, taken)
            yield from _flattened(stmt.otherwise, other)
        elif when is None or isinstance(stmt, loops.Allocate) or is_independent(stmt):
            yield _Step(when, stmt)
        elif isinstance(stmt, loops.Let) and isinstance(stmt.value, ExternCall):
            cell, got = Var("cell", stmt.var.dtype, mutable=True), Var("got", stmt.var.dtype)
            yield _Step(None, loops.Let(cell, Const(0, cell.dtype)))
            yield _Step(None, loops.If(when, (loops.Let(got, stmt.value), loops.Assign(cell, got))))
            yield _Step(None, loops.Let(stmt.var, cell))
        elif isinstance(stmt, loops.Let) and (not is_check(stmt) or stmt.var in read):
            yield _Step(None, loops.Let(stmt.var, _if(when, stmt.value)))
        else:
            yield _Step(None, loops.If(when, (stmt,)))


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
        before = stmts[:position]
        stmt = stmts[position]
        rest = stmts[position + 1 :]
        if isinstance(stmt, loops.Return):
            if is_last:
                return before
            flagged = (*before, loops.Assign(done, as_expr(True)))
            return (*flagged, loops.Break()) if in_loop else flagged
        if isinstance(stmt, loops.If):
            paths = (rewrite(path, in_loop, is_last and not rest) for path in stmt.bodies)
            stmt = loops.If(stmt.condition, *paths)
        else:
            inner = rewrite(stmt.bodies[0], in_loop=True, is_last=False)
            stmt = loops.For(stmt.var, stmt.extent, inner) if isinstance(stmt, loops.For) else loops.Forever(inner)
        rest = rewrite(rest, in_loop, is_last)
        if in_loop:
            return (*before, stmt, loops.If(done, (loops.Break(),)), *rest)
        return (*before, stmt, loops.If(~done, rest)) if rest else (*before, stmt)

    result = rewrite(body, in_loop=False, is_last=True)
    used = loops.outer_assignments(result) or done in set(loops.variables_read(result))
    return (loops.Let(done, as_expr(False)), *result) if used else result
