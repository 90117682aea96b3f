"""CUDA's kernel for a formula that reduces rows of a fixed length, such as a softmax, a layer norm or an argmax.

A *group* of threads takes each row, and reads it once into registers. A short row has a few lanes of a warp, so that
neighbouring threads still read neighbouring memory, and a long one has a block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from dynvm.gpu.cuda.intrinsics import VECTOR_BYTES
from dynvm.gpu.machines import REGISTERS_PER_MULTIPROCESSOR, SECTOR_BYTES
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

_VECTORS_PER_SECTOR = SECTOR_BYTES // VECTOR_BYTES
_LARGEST_GROUP = REGISTERS_PER_MULTIPROCESSOR // 128  # which leaves each thread 128 registers
# These are estimates.
_THREADS = 128  # in a block of several groups, since blocks of one warp start too slowly to keep the device busy
_MOST_EACH = 16  # elements for one thread: more would be slow for a lone row
_SHORTEST_FOLDED = 8  # a shorter row that gives one result is read well enough by one thread


class _Fold(NamedTuple):
    """A reduction: its operation, and its term for one column."""

    combine: str
    term: Expr


def lower_rows(tensor: KernelTensor, output: KernelTensor) -> loops.Body | None:
    """The kernel, if every reduction goes once for each row along the same number of neighbours in memory."""
    index = Nest.row_major(tensor.shape).index
    value = tensor[index]
    sweeps = [node for node in walk([value]) if isinstance(node, Sweep)]
    length = size_of(sweeps[0].args[0]) if sweeps else None
    if not isinstance(length, int) or not _are_rows(value, sweeps):
        return None

    # The output has whole rows, as a softmax's does, if no reduction depends on the place along its last axis.
    last = max((axis for axis, extent in enumerate(tensor.shape) if extent != 1), default=None)
    placer = Placer()
    gives_rows = last is not None and all(as_expr(index[last]) not in placer.free(sweep) for sweep in sweeps)
    axis = last if gives_rows else None
    if axis is None and length < _SHORTEST_FOLDED:
        return None
    if axis is not None and tensor.shape[axis] != length:
        return None

    whole_run = longest_run(value, index, output if gives_rows else None)
    run = math.gcd(length, whole_run, _MOST_EACH)
    group_size = _group_size(length // run, run, _VECTORS_PER_SECTOR * whole_run)
    # A larger group needs fewer registers in each thread. Every thread must have a first run, for which work may be
    # hoisted.
    while group_size <= min(length // run, _LARGEST_GROUP):
        if body := _lower(tensor, output, axis, length, run, group_size):
            return body
        group_size *= 2
    return None


def _are_rows(value: Expr, sweeps: list[Sweep]) -> bool:
    """Whether all are reductions of one length along memory, which always run and are not nested in each other."""
    placer = Placer()
    counters = {sweep.var for sweep in sweeps}
    unconditional = set(always_evaluated([value]))
    return all(
        isinstance(sweep, Reduce)
        and sweep in unconditional
        and size_of(sweep.args[0]) == size_of(sweeps[0].args[0])
        and counters.isdisjoint(placer.free(sweep))
        and _reads_along_memory(sweep)
        for sweep in sweeps
    )


def _reads_along_memory(sweep: Sweep) -> bool:
    """Whether each load stays where it is or moves on by one element."""
    positions = (size_of(node.args[1]) for node in walk(sweep.args[1:]) if isinstance(node, Load))
    counter = sweep.var.size
    assert counter is not None
    steps = (sizes.substitute(at, {counter: counter + 1}) - at for at in positions if at is not None)
    return all(0 <= sizes.bounds(step)[0] and sizes.bounds(step)[1] <= 1 for step in steps)


def _group_size(runs: int, run: int, per_sector: int) -> int:
    """Threads for a row: enough to read a sector at once, and then one for each sector's worth, up to a warp."""
    wanted = min(max(per_sector // run, runs * run // per_sector), runs, WARP)
    group_size = 1 << (wanted.bit_length() - 1)  # Shuffles need a power of two.
    while ceildiv(runs, group_size) * run > _MOST_EACH:
        group_size *= 2
    return group_size


def _lower(
    tensor: KernelTensor, output: KernelTensor, axis: int | None, length: int, run: int, group_size: int
) -> loops.Body | None:
    """`axis` is the one along which the output has the rows, unless it has one element for each."""
    outer = [1 if at == axis else extent for at, extent in enumerate(tensor.shape)]
    rows = product(outer)
    elements = Elements.of(ceildiv(length, run * group_size), run)
    row = Symbol("row", upper=rows - 1)
    member = Symbol("member", upper=group_size - 1)
    start = (elements.turn * group_size + member) * run
    column = start + elements.within
    elements = attrs.evolve(elements, has_run=sizes.less(start, length))
    index = tuple(column if at == axis else digit for at, digit in enumerate(unravel(row, outer)))
    value, folds = _in_one_column(tensor[index], column)
    stages = Stages(elements, [*(fold.term for fold in folds.values()), value], folds)
    if not stages.fits or not stages.counters:
        return None
    threads = group_size if group_size > WARP else _THREADS
    groups = threads // group_size

    def work(block: Symbol, thread: Symbol) -> Sequence[loops.Stmt]:
        # A group that is left over repeats the last row, so that its lanes reach the warp's shuffles.
        number = block * groups + thread // group_size
        stages.body.append(loops.Let(var_of(row), as_expr(sizes.minimum(number, rows - 1))))
        stages.body.append(loops.Let(var_of(member), as_expr(thread % group_size)))
        stages.load()
        for total, (combine, term) in folds.items():
            part = stages.fold(combine, term)
            stages.body.extend([*joined({part: combine}, thread, group_size), loops.Let(total, part)])
        stores_start = len(stages.body)
        if axis is None:
            stages.body.append(output.store(index, stages.placer.place(value)))
        else:
            stages.store(value, output, index)
        stores = sizes.less(number, rows)
        if axis is None:  # All of the group has the one result.
            stores = sizes.minimum(stores, sizes.equal(member, 0))
        return *stages.body[:stores_start], loops.If(as_expr(stores) != 0, tuple(stages.body[stores_start:]))

    return kernel_of(ceildiv(rows, groups), threads, work)


def _in_one_column(value: Expr, column: Size) -> tuple[Expr, dict[Var, _Fold]]:
    """`value` with a variable for each reduction, and the folds for those in order, with their terms at `column`.

    What the terms and `value` have in common then becomes one node.
    """
    counters = {node.var.size: column for node in walk([value]) if isinstance(node, Sweep)}
    folds: dict[Var, _Fold] = {}
    rewritten: dict[Expr, Expr] = {}
    distinct: dict[tuple[object, ...], Expr] = {}
    for node in walk([value]):
        args = tuple(rewritten[arg] for arg in node.args)
        if node.size is not None and is_plain(node.size):
            node_at_column = as_expr(sizes.substitute(node.size, counters))
            rewritten[node] = distinct.setdefault(_value_key(node_at_column, ()), node_at_column)
        elif (key := _value_key(node, args)) in distinct:
            rewritten[node] = distinct[key]
        elif isinstance(node, Reduce):
            rewritten[node] = distinct[key] = total = Var("total", node.dtype)
            folds[total] = _Fold(node.combine, args[1])
        else:
            rewritten[node] = distinct[key] = node.with_args(args) if args else node
    return rewritten[value], folds


def _value_key(node: Expr, args: tuple[Expr, ...]) -> tuple[object, ...]:
    """What is equal for nodes that give the same from `args`. Expressions are compared by their ids."""
    match node:
        case Const():
            own: object = repr(node.value)
        case Op() if args:
            own = node.name
        case Reduce():
            own = node.combine
        case Guard():
            own = node.message
        case _:
            own = None if args else id(node)
    return type(node), node.dtype, own, *map(id, args)
