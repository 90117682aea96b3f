"""The loops of a formula that folds a segment of rows for each row of its result.

Vectors run along the row, and the segment is walked once for several of them, which stay in registers meanwhile.
"""

from __future__ import annotations

from dynvm.cpu.processor import Processor
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import loops, sizes
from dynvm.ir.exprs import DataIndex, Load, var_of, walk
from dynvm.ir.jamming import unroll_and_jam
from dynvm.te.compute import Sweep
from dynvm.te.lower import lower, own_sweeps, whole_job
from dynvm.te.nest import Nest

# This many totals hide the latency of an addition, and fit in 16 registers beside their terms.
_MOST_TOTALS = 8


def lower_segments(tensor: KernelTensor, output: KernelTensor, machine: Processor) -> loops.Body | None:
    """The statements that store `tensor`, or None if it is not such a formula."""
    nest = Nest.row_major(tensor.shape)
    if len(nest.axes) < 2 or 0 in tensor.shape:
        return None
    sweeps = [sweep for sweep in own_sweeps(tensor[nest.index], nest) if _picks_rows(sweep, nest)]
    in_lengths = set(walk(sweep.args[0] for sweep in sweeps))
    choosing = [at for at, axis in enumerate(nest.axes) if var_of(axis.var) in in_lengths]
    if not choosing or choosing[-1] == len(nest.axes) - 1:
        return None
    nest = nest.fuse(0, choosing[-1]).parallel(0)

    width = nest.axes[-1].extent
    if isinstance(width, int) and width > machine.lanes and width % machine.lanes == 0:
        nest = nest.split(len(nest.axes) - 1, machine.lanes)
    nest = nest.vectorize(len(nest.axes) - 1)

    jammed = []
    room = _MOST_TOTALS
    for position in reversed(range(1, len(nest.axes) - 1)):
        extent = nest.axes[position].extent
        factor = max(each for each in range(1, room + 1) if extent % each == 0)
        if factor > 1:
            nest = nest.split(position, factor)
            jammed.append(var_of(nest.axes[position + 1].var))
            room //= factor
    return unroll_and_jam(lower(whole_job(tensor, output, nest)), jammed)


def _picks_rows(sweep: Sweep, nest: Nest) -> bool:
    """Whether data gives the length of a reduction, and the row that each step reads along the innermost loop."""
    if not any(isinstance(node, Load) for node in walk(sweep.args[:1])):
        return False
    for node in walk(sweep.args[1:]):
        if isinstance(node, Load) and (place := node.args[1].size) is not None:
            picks = [symbol.value for symbol in place.symbols if isinstance(symbol, DataIndex)]
            if nest.axes[-1].var in sizes.symbols_of([place]) and sweep.var in set(walk(picks)):
                return True
    return False
