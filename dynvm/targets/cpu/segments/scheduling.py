"""The loops of a formula that folds a segment of rows for each row of its result.

Vectors run along the row, and the segment is walked once for several of them, which stay in registers meanwhile. If the
rows are single elements, vectors run along the segment instead, unless its values are kept in scratch.
"""

from __future__ import annotations

import attrs

from dynvm.cpu.processor import Processor
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.exprs import Const, Var, var_of, walk
from dynvm.ir.jamming import unroll_and_jam
from dynvm.ir.loop_rewriting import rewritten
from dynvm.ir.sizes import Size
from dynvm.te.compute import Sweep, Table
from dynvm.te.lower import lower, whole_job
from dynvm.te.nest import Nest

# This many totals hide the latency of an addition, and fit in 16 registers beside their terms.
_MOST_TOTALS = 8
# An estimate of the cycles that each total takes beside its terms. The end of a segment is seldom predicted.
_CYCLES_PER_TOTAL = 16


def lower_segments(tensor: KernelTensor, output: KernelTensor, flops: Size, machine: Processor) -> loops.Body:
    """The statements that store `tensor`."""
    nest = Nest.row_major(tensor.shape)
    if not nest.axes or 0 in tensor.shape:
        return lower(whole_job(tensor, output, nest))
    # The axes on which the length depends choose the segment, and the others run along its rows.
    in_lengths = set(walk(node.args[0] for node in walk([tensor[nest.index]]) if isinstance(node, Sweep)))
    last_choosing = max((at for at, axis in enumerate(nest.axes) if var_of(axis.var) in in_lengths), default=0)
    nest = nest.fuse(0, last_choosing).parallel(0)
    jammed: list[Var] = []
    lanes: Size = 1
    if len(nest.axes) > 1:
        lanes = sizes.maximum(sizes.minimum(nest.axes[-1].extent, machine.lanes), 1)
        nest, jammed = _along_rows(nest, machine.lanes)
    body = unroll_and_jam(lower(whole_job(tensor, output, nest)), jammed)
    if any(isinstance(node, Table) for node in walk([tensor[nest.index]])):
        body = rewritten(body, statement=_serial_along_segment)
    return _with_cost(body, (flops + _CYCLES_PER_TOTAL * tensor.size) // lanes)


def _serial_along_segment(stmt: loops.Stmt) -> list[loops.Stmt]:
    """Most segments fill only part of a vector, and a load from scratch would have to wait for such a masked store."""
    if isinstance(stmt, loops.For) and stmt.kind == "vectorize" and not isinstance(stmt.extent, Const):
        return [attrs.evolve(stmt, kind="serial")]
    return [stmt]


def _along_rows(nest: Nest, lanes: int) -> tuple[Nest, list[Var]]:
    """The nest with its innermost loop in vectors, and the counters of the loops round that which are to be jammed."""
    width = nest.axes[-1].extent
    if isinstance(width, int) and width > lanes and width % lanes == 0:
        nest = nest.split(len(nest.axes) - 1, lanes)
    nest = nest.vectorize(len(nest.axes) - 1)
    jammed = []
    room = _MOST_TOTALS
    for position in reversed(range(1, len(nest.axes) - 1)):
        extent = nest.axes[position].extent
        factor = max(each for each in range(1, room + 1) if extent % each == 0)
        if factor == extent:
            jammed.append(var_of(nest.axes[position].var))
        elif factor > 1:
            nest = nest.split(position, factor)
            jammed.append(var_of(nest.axes[position + 1].var))
        room //= factor
    return nest, jammed


def _with_cost(body: loops.Body, cycles: Size) -> loops.Body:
    """`body`, whose parallel loop takes so many `cycles` in all. Lowering can only guess at the segments' lengths."""

    def rewrite(stmt: loops.Stmt) -> list[loops.Stmt]:
        if isinstance(stmt, loops.For) and stmt.kind == "parallel":
            return [attrs.evolve(stmt, cost=exprs.op("div", cycles, stmt.extent) + 1)]
        return [stmt]

    return rewritten(body, statement=rewrite)
