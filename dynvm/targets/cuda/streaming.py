"""CUDA's kernel for a formula with no reduction: each thread takes a few elements, and loads for them all at once.

Memory reaches its speed only with about 16 bytes under way for each thread. They are one vector where the formula reads
along memory. Otherwise they are spread over one line of the tensor, so that they share the divisions that find it.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from dynvm.gpu.machines import SECTOR_BYTES
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import loops, sizes
from dynvm.ir.exprs import as_expr, var_of, walk
from dynvm.ir.indexing import is_divided, unravel
from dynvm.ir.sizes import Shape, Size, Symbol, ceildiv, product
from dynvm.shape_funcs.common import with_axis
from dynvm.targets.cuda.registers import Elements, Stages, kernel_of, longest_run
from dynvm.targets.gpu.schedules import is_small
from dynvm.te.compute import Sweep
from dynvm.te.nest import Nest

# These are estimates.
_THREADS = 256  # a usual size for a block
_LEAST_TURNS = 4  # over which to spread the cost of finding a line
_LEAST_PART = SECTOR_BYTES // 4  # elements, so that a turn reads whole sectors of float32
_LONGEST_RUN = 8  # elements, since each is one more copy of the formula


@attrs.frozen
class _Plan:
    """The thread with this `number`, of `count`, binds `names` and then has `elements`, which are at `index`."""

    count: Size
    number: Symbol
    names: dict[Symbol, Size]
    elements: Elements
    index: Shape


def lower_streaming(tensor: KernelTensor, output: KernelTensor) -> loops.Body | None:
    """The kernel, unless the formula reduces or is too large, or the tensor is too small to gain."""
    if is_small(tensor):
        return None
    index = Nest.row_major(tensor.shape).index
    if any(isinstance(node, Sweep) for node in walk([tensor[index]])):
        return None
    run = min(longest_run(tensor[index], index, output), _LONGEST_RUN)
    plan = _in_vectors(tensor, run) or _along_lines(tensor, max(run, _LEAST_TURNS))
    value = tensor[plan.index]
    stages = Stages(plan.elements, [value])
    if not stages.fits:
        return None
    stages.body.extend(loops.Let(var_of(name), as_expr(size)) for name, size in plan.names.items())
    stages.load()
    stages.store(value, output, plan.index)

    def work(block: Symbol, thread: Symbol) -> Sequence[loops.Stmt]:
        number = var_of(plan.number)
        return [
            loops.Let(number, as_expr(block * _THREADS + thread)),
            loops.If(number < plan.count, tuple(stages.body)),
        ]

    return kernel_of(ceildiv(plan.count, _THREADS), _THREADS, work)


def _in_vectors(tensor: KernelTensor, run: int) -> _Plan | None:
    """A run for each thread, if no run needs more than one set of divisions and there are vectors to load."""
    count = ceildiv(tensor.size, run)
    elements = Elements.of(1, run)
    number = Symbol("number", upper=count - 1)
    last = max(axis for axis, extent in enumerate(tensor.shape) if extent != 1)
    if tensor.shape[last] % run == 0:  # No run crosses the end of a line, so its elements differ on one axis alone.
        shape_in_runs = with_axis(tensor.shape, last, tensor.shape[last] // run)
        run_index = unravel(number, shape_in_runs)
        index = with_axis(run_index, last, run_index[last] * run + elements.within)
    else:
        position = number * run + elements.within
        index = unravel(position, tensor.shape)
        elements = attrs.evolve(elements, has_element=sizes.less(position, tensor.size))
        if is_divided([tensor[index]], number):
            return None
    loads = [load for level in Stages(elements, [tensor[index]]).loads for load in level]
    if loads and all(elements.step(load) is None for load in loads):
        return None
    return _Plan(count, number, {}, elements, index)


def _along_lines(tensor: KernelTensor, turns: int) -> _Plan:
    """Each line is cut into `turns` parts, and a thread takes the same place in each."""
    first = _start_of_line(tensor, turns)
    outer = tensor.shape[:first]
    inner = tensor.shape[first:]
    elements = Elements.of(turns, 1)
    lines = product(outer)
    length = product(inner)
    part = ceildiv(length, turns)
    number = Symbol("number", upper=lines * part - 1)
    line = Symbol("line", upper=lines - 1)
    place = Symbol("place", upper=part - 1)
    position = place + elements.turn * part
    if length % turns != 0:
        elements = attrs.evolve(elements, has_run=sizes.less(position, length))
    names = dict(zip((line, place), unravel(number, (lines, part))))
    return _Plan(lines * part, number, names, elements, (*unravel(line, outer), *unravel(position, inner)))


def _start_of_line(tensor: KernelTensor, turns: int) -> int:
    """The first of the last axes that can be gone through without dividing, if they fill a sector in each turn."""
    for first in range(tensor.ndim):
        length = product(tensor.shape[first:])
        if sizes.provably_le(length, _LEAST_PART * turns - 1):
            return max(first - 1, 0)
        outer = Nest.row_major(tensor.shape[:first]).index
        position = Symbol("position", upper=length - 1)
        if not is_divided([tensor[*outer, *unravel(position, tensor.shape[first:])]], position):
            return first
    return tensor.ndim - 1
