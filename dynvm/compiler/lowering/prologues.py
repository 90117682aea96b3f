"""Compiles a `LaunchSpec`: the kernel, after a prologue that finds its buffers and sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from dynvm.bytecode.program import Kernel
from dynvm.compiler.lowering.kernel_specs import kernel_title, procedure_of, work_of
from dynvm.compiler.lowering.launches import LaunchSpec
from dynvm.compiler.target import Target
from dynvm.gpu.writer import launch_of
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import int64, pointer_to
from dynvm.ir.exprs import Expr, ExternCall, Load, Var, as_expr, cast, var_of
from dynvm.ir.loop_verifier import verify_procedure
from dynvm.ir.sizes import Size, Symbol
from dynvm.ir.spans import Span, Spans


class Compiled(NamedTuple):
    kernel: Kernel
    blocks: Size  # that one member needs on a GPU, in terms of the kernel spec's sizes


def compile_launch(spec: LaunchSpec, target: Target) -> Compiled:
    return assemble_launch(draft_launch(spec, target), target, spec.is_cold)


def assemble_launch(draft: Compiled, target: Target, is_cold: bool) -> Compiled:
    return Compiled(target.assemble(draft.kernel, is_cold), draft.blocks)


def draft_launch(spec: LaunchSpec, target: Target) -> Compiled:
    """All of compiling but for `Target.assemble`."""
    procedure = procedure_of(spec.kernel, target)
    blocks = target.grid_size(procedure)
    if spec.loaded:
        procedure = _loading_counts(procedure, spec)
    if spec.members > 1:
        procedure = _choosing_member(procedure, spec)
    verify_procedure(procedure)
    kernel = target.build_kernel(procedure, kernel_title(spec.kernel.steps))
    work = work_of(spec.kernel, procedure if target.is_host else None, _shown_sizes(spec))
    return Compiled(kernel.replace(work=work, members=spec.members), blocks)


def _shown_sizes(spec: LaunchSpec) -> dict[Symbol, Size]:
    """Each size of the spec, over the kernel's own arguments. A count is shown as its bound, for the first member."""
    named: dict[Symbol, Size] = {}
    position = 0
    varying = spec.varying[len(spec.varying) - len(spec.passed) :] if spec.members > 1 else [False] * len(spec.passed)
    for symbol, varies in zip(spec.passed, varying):
        named[symbol] = Symbol(f"n{position}", symbol.lo, symbol.upper)
        position += spec.members if varies else 1
    bounds = Spans({each.symbol: Span(each.high, each.high) for each in spec.loaded})
    return named | {symbol: sizes.substitute(bounds.most(size), named) for symbol, size in spec.derived}


def _loading_counts(procedure: loops.Procedure, spec: LaunchSpec) -> loops.Procedure:
    """Clamping keeps every access within its storage, even if an earlier kernel has failed and left any count."""
    buffers = [param for param in procedure.params if param.dtype.kind == "pointer"]
    inputs, outputs = buffers[: len(spec.offsets)], buffers[len(spec.offsets) :]
    counts = [Var(f"count{position}", pointer_to(each.dtype)) for position, each in enumerate(spec.loaded)]
    prologue = []
    for pointer, each in zip(counts, spec.loaded):
        count = cast(Load(pointer, 0), int64)
        clamped = exprs.op("max", exprs.op("min", count, each.high), each.low)
        prologue.append(loops.Let(var_of(each.symbol), clamped))
    prologue += [loops.Let(var_of(symbol), as_expr(size)) for symbol, size in spec.derived]
    for position, offset in enumerate(spec.offsets):
        if offset != 0:
            start = Var(f"start{position}", inputs[position].dtype)
            prologue.append(loops.Let(inputs[position], start + offset))
            inputs[position] = start
    params = (*inputs, *counts, *outputs, *map(var_of, spec.passed))
    return loops.Procedure(procedure.name, params, (*prologue, *procedure.body))


def _choosing_member(procedure: loops.Procedure, spec: LaunchSpec) -> loops.Procedure:
    """Each member has a run of the grid's blocks. The last sizes are where each run ends."""
    ahead, grid, between, team, _ = launch_of(procedure)
    ends = [Symbol(f"end{member}") for member in range(spec.members)]
    block = Var("block", int64)
    is_past = [Var(f"past{member}", exprs.bool_) for member in range(spec.members - 1)]

    def chosen(options: Sequence[Expr]) -> Expr:
        """The option of the member to which this block belongs."""
        value = options[0]
        for past, option in zip(is_past, options[1:]):
            value = exprs.select(past, option, value)
        return value

    params: list[Var] = []
    prologue = [loops.Let(past, block >= end) for past, end in zip(is_past, ends)]
    for param, varies in zip(procedure.params, spec.varying, strict=True):
        if varies:
            of_each = [Var(f"{param.name}_{member}", param.dtype) for member in range(spec.members)]
            params += of_each
            prologue.append(loops.Let(param, chosen(of_each)))
        else:
            params.append(param)
    first_block = chosen([as_expr(0), *map(as_expr, ends[:-1])])
    prologue.append(loops.Let(grid.var, block - first_block))
    operands = (operand for stmt in loops.statements(team.body) for operand in stmt.operands)
    if any(isinstance(part, exprs.Guard) for part in exprs.walk(operands)):  # A failed check must name its member.
        member = chosen([as_expr(number) for number in range(spec.members)])
        prologue.append(loops.Let(Var("blamed", int64), ExternCall("blame", int64, (member,))))
    work = (*prologue, *ahead, loops.If(grid.var < grid.extent, (*between, *team.body)))
    whole = loops.For(block, as_expr(ends[-1]), (attrs.evolve(team, body=work),), "block")
    return loops.Procedure(procedure.name, (*params, *map(var_of, ends)), (whole,))
