"""CUDA's kernel for a formula that reduces rows of a fixed length, such as a softmax, a layer norm or an argmax.

A *team* of threads takes each row, and reads it once into registers. A short row has a few lanes of a warp, so that
neighbouring threads still read neighbouring memory, and a long one has a block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs

from dynvm.hybrid.gpu import WARP
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import loops, sizes
from dynvm.ir.exprs import Const, Expr, Guard, Load, Op, Var, as_expr, is_plain, size_of, var_of, walk
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Size, Symbol, ceildiv, product
from dynvm.targets.cuda.registers import Elements, Stages, always_evaluated, kernel_of, longest_run
from dynvm.targets.gpu.sharing import joined
from dynvm.te.compute import Reduce, Sweep
from dynvm.te.nest import Nest
from dynvm.te.placer import Placer

_THREADS = 128  # in a block of several teams
_LARGEST_TEAM = 512  # which leaves each thread 128 registers
_MOST_EACH = 16  # elements for one thread: more would be slow for a lone row
_VECTORS_PER_SECTOR = 2  # which is the least that memory moves
_SHORTEST_FOLDED = 8  # a shorter row that gives one result is read well enough by one thread


def lower_rows(tensor: KernelTensor, output: KernelTensor) -> loops.Body | None:
    """The kernel, if every reduction goes once for each row along the same number of neighbours in memory."""
    last = max((axis for axis, extent in enumerate(tensor.shape) if extent != 1), default=None)
    index = Nest.row_major(tensor.shape).index
    sweeps = [node for node in walk([tensor[index]]) if isinstance(node, Sweep)]
    if not sweeps or not isinstance(length := size_of(sweeps[0].args[0]), int) or not _are_rows(tensor[index], sweeps):
        return None
    placer = Placer()
    gives_rows = last is not None and all(as_expr(index[last]) not in placer.free(sweep) for sweep in sweeps)
    axis = last if gives_rows else None
    if (axis is None and length < _SHORTEST_FOLDED) or (axis is not None and tensor.shape[axis] != length):
        return None
    whole_run = longest_run(tensor[index], index, output if gives_rows else None)
    run = math.gcd(length, whole_run, _MOST_EACH)
    team = _team(length // run, run, _VECTORS_PER_SECTOR * whole_run)
    while team <= min(length // run, _LARGEST_TEAM):  # every thread has a first run, for which work may be hoisted
        if body := _lower(tensor, output, axis, length, run, team):
            return body
        team *= 2
    return None


def _are_rows(value: Expr, sweeps: list[Sweep]) -> bool:
    placer, counters, unconditional = Placer(), {sweep.var for sweep in sweeps}, set(always_evaluated([value]))
    return all(
        isinstance(sweep, Reduce)
        and sweep in unconditional
        and size_of(sweep.args[0]) == size_of(sweeps[0].args[0])
        and counters.isdisjoint(placer.free(sweep))
        and _reads_along_memory(sweep)
        for sweep in sweeps
    )


def _reads_along_memory(sweep: Any) -> bool:
    """Whether each load stays where it is or moves on by one element."""
    positions = (size_of(node.args[1]) for node in walk(sweep.args[1:]) if isinstance(node, Load))
    counter = sweep.var.size
    steps = (sizes.substitute(at, {counter: counter + 1}) - at for at in positions if at is not None)
    return all(0 <= sizes.bounds(step)[0] and sizes.bounds(step)[1] <= 1 for step in steps)


def _team(runs: int, run: int, per_sector: int) -> int:
    """Threads for a row: enough to read a sector at once, and then one for each sector's worth, up to a warp."""
    wanted = min(max(per_sector // run, runs * run // per_sector), runs, WARP)
    team = 1 << wanted.bit_length() - 1
    while ceildiv(runs, team) * run > _MOST_EACH:
        team *= 2
    return team


def _lower(
    tensor: KernelTensor, output: KernelTensor, axis: int | None, length: int, run: int, team: int
) -> loops.Body | None:
    """`axis` is the one along which the output has the rows, unless it has one element for each."""
    outer = [1 if at == axis else extent for at, extent in enumerate(tensor.shape)]
    rows, elements = product(outer), Elements.of(ceildiv(length, run * team), run)
    row, member = Symbol("row", upper=rows - 1), Symbol("member", upper=team - 1)
    start = (elements.turn * team + member) * run
    column, elements = start + elements.within, attrs.evolve(elements, has_run=sizes.less(start, length))
    index = tuple(column if at == axis else digit for at, digit in enumerate(unravel(row, outer)))
    value, folds = _in_one_column(tensor[index], column)
    stages = Stages(elements, [*(term for _, term in folds.values()), value], folds)
    if not stages.fits or not stages.counters:
        return None
    threads = team if team > WARP else _THREADS
    teams = threads // team

    def work(block: Symbol, thread: Symbol) -> Sequence[loops.Stmt]:
        # A team that is left over repeats the last row, so that its lanes reach the warp's shuffles.
        number = block * teams + thread // team
        stages.body.append(loops.Let(var_of(row), as_expr(sizes.minimum(number, rows - 1))))
        stages.body.append(loops.Let(var_of(member), as_expr(thread % team)))
        stages.load()
        for total, (combine, term) in folds.items():
            part = stages.fold(combine, term)
            stages.body.extend([*joined({part: combine}, thread, team), loops.Let(total, part)])
        done = len(stages.body)
        if axis is None:
            stages.body.append(output.store(index, stages.placer.place(value)))
        else:
            stages.store(value, output, index)
        stores = sizes.minimum(sizes.less(number, rows), sizes.equal(member, 0) if axis is None else 1)
        return *stages.body[:done], loops.If(as_expr(stores) != 0, tuple(stages.body[done:]))

    return kernel_of(ceildiv(rows, teams), threads, work)


def _in_one_column(value: Expr, column: Size) -> tuple[Expr, dict[Var, tuple[str, Expr]]]:
    """`value` with a variable for each reduction, and for each of those, in order, its operation and term at `column`.

    What the terms and `value` have in common then becomes one node.
    """
    counters = {node.var.size: column for node in walk([value]) if isinstance(node, Sweep)}
    folds: dict[Var, tuple[str, Expr]] = {}
    renewed: dict[Expr, Expr] = {}
    distinct: dict[tuple[Any, ...], Expr] = {}
    for node in walk([value]):
        args = tuple(renewed[arg] for arg in node.args)
        if node.size is not None and is_plain(node.size):
            node_at_column = as_expr(sizes.substitute(node.size, counters))
            renewed[node] = distinct.setdefault(_identity(node_at_column, ()), node_at_column)
        elif (key := _identity(node, args)) in distinct:
            renewed[node] = distinct[key]
        elif isinstance(node, Reduce):
            renewed[node] = distinct[key] = total = Var("total", node.dtype)
            folds[total] = node.combine, args[1]
        else:
            renewed[node] = distinct[key] = node.with_args(args) if args else node
    return renewed[value], folds


def _identity(node: Expr, args: tuple[Expr, ...]) -> tuple[Any, ...]:
    """What is equal for nodes that give the same from `args`. Expressions are compared by their ids."""
    match node:
        case Const():
            own: Any = repr(node.value)
        case Op() if args:
            own = node.name
        case Reduce():
            own = node.combine
        case Guard():
            own = node.message
        case _:
            own = None if args else id(node)
    return type(node), node.dtype, own, *map(id, args)
