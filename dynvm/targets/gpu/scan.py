"""Running sums and products on a GPU.

A *line* is the elements along the summed axis. A *team* sums a chunk of one line: a warp where the line's elements lie
close together, and a single thread where those of neighbouring lines do. Lines are cut into several chunks only if they
are too few to fill the device; the chunks' totals are then summed in the same way, and added in place.
"""

from typing import Any

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.gpu import WARP, blocks, shuffle, threads
from dynvm.hybrid.intrinsics import allocate, cast
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int32
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ir.summing import BLOCK, carry
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.running import CumProd
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import warp_scan

_THREADS, _MULTIPLIERS = 256, 128  # in a block, for sums and for products
_ENOUGH = 1 << 16  # threads, to fill a device
_LEAST_STEPS = 64  # that a team takes, before cutting its line is worth two more launches
_AHEAD = 4  # loads that a thread has in flight
_NARROW = 16  # lines side by side, or elements in a line, that are too few for a warp to read together


def _around(shape: Shape, axis: int) -> Shape:
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])


def _lanes(by_warp: Size) -> Size:
    return 1 + (WARP - 1) * by_warp


@script
def _team(position: Any, by_warp: Any, outer: Any, inner: Any) -> Any:
    """For the thread at a `position` in the grid: its line, as two indices, its chunk, and its place in its team."""
    team, lane = (position // WARP, position % WARP) if by_warp else (position, 0)
    column, rest = team % inner, team // inner
    return rest % outer, column, rest // outer, lane


@operator
class SumChunks(ScriptOp):
    """Running sums that start again every `chunk` elements, and the total of each chunk but the last."""

    axis: int
    exclusive: bool
    reverse: bool
    chunk: Size
    by_warp: Size

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return inputs[0].dtype, inputs[0].dtype

    @script
    def shape(self, x: Operand) -> Shape:
        outer, length, inner = _around(x.shape, self.axis)
        return x.shape, (outer, 0 if sizes.provably_le(length, self.chunk) else max(length - 1, 0) // self.chunk, inner)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    @script
    def kernel(self, x: KernelTensor, out: KernelTensor, totals: KernelTensor) -> None:
        outer, length, inner = _around(x.shape, self.axis)
        terms, sums = x.reshape(outer, length, inner), out.reshape(outer, length, inner)
        lanes, chunks, wide = _lanes(self.by_warp), totals.shape[1] + 1, int32 if x.dtype.bits < 32 else x.dtype
        for block in blocks(ceildiv(outer * inner * chunks * lanes, _THREADS) * min(length, 1)):
            for thread in threads(_THREADS):
                row, column, chunk, lane = _team(block * _THREADS + thread, self.by_warp, outer, inner)
                stop, total, loaded = min((chunk + 1) * self.chunk, length), cast(0, wide), allocate((_AHEAD,), wide)
                kept, steps = cast(0, wide), cast(0, int32)
                for first in range(chunk * self.chunk, stop, _AHEAD * lanes):
                    if wide.is_float:
                        if steps == BLOCK:
                            kept, total = carry(kept, total)
                            steps = 0
                        steps += _AHEAD
                    for ahead in range(_AHEAD):
                        step = first + ahead * lanes + lane
                        at = length - 1 - step if self.reverse else step
                        loaded[ahead] = cast(terms[row, at, column], wide) if step < stop else 0
                    for ahead in range(_AHEAD):
                        own = loaded[ahead]
                        whole, before = own, cast(0, wide)
                        if self.by_warp:
                            own = warp_scan(own, thread)
                            whole = shuffle(own, WARP - 1)
                            if self.exclusive:  # a subtraction would round, and turn infinity into NaN
                                below = shuffle(own, thread + WARP - 1 & WARP - 1)
                                before = below if lane else before
                        step = first + ahead * lanes + lane
                        at = length - 1 - step if self.reverse else step
                        if step < stop:
                            sums[row, at, column] = cast(kept + (total + (before if self.exclusive else own)), x.dtype)
                        total += whole
                if lane == 0 and chunk < chunks - 1:
                    totals[row, chunk, column] = cast(kept + total, x.dtype)


@operator
class AddCarries(ScriptOp):
    """Add to each chunk that `SumChunks` made, but the first, the sum of all those before it."""

    axis: int
    reverse: bool
    chunk: Size
    by_warp: Size
    updates_first = True

    @script
    def shape(self, x: Operand, carries: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED

    @script
    def kernel(self, x: KernelTensor, carries: KernelTensor, out: KernelTensor) -> None:
        outer, length, inner = _around(x.shape, self.axis)
        sums, lanes = out.reshape(outer, length, inner), _lanes(self.by_warp)
        for block in blocks(ceildiv(carries.size * lanes, _THREADS)):
            for thread in threads(_THREADS):
                row, column, chunk, lane = _team(block * _THREADS + thread, self.by_warp, outer, inner)
                if chunk < carries.shape[1]:
                    earlier = carries[row, chunk, column]
                    for step in range((chunk + 1) * self.chunk + lane, min((chunk + 2) * self.chunk, length), lanes):
                        sums[row, length - 1 - step if self.reverse else step, column] += earlier


@operator
class MultiplyLines(CumProd):
    """A thread takes a whole line, since in another order a product may overflow."""

    @script
    def kernel(self, x: KernelTensor, out: KernelTensor) -> None:
        outer, length, inner = _around(x.shape, self.axis)
        terms, products = x.reshape(outer, length, inner), out.reshape(outer, length, inner)
        for block in blocks(ceildiv(outer * inner, _MULTIPLIERS)):
            for thread in threads(_MULTIPLIERS):
                line = block * _MULTIPLIERS + thread
                if line < outer * inner:
                    self.scan_line(terms, products, line // inner, line % inner)


def tune_cumprod(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    return Replacement(node).finish(MultiplyLines(node.op.axis, node.op.exclusive, node.op.reverse), *node.inputs)


def tune_cumsum(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    (x,), op, nodes = node.inputs, node.op, Replacement(node)
    outer, length, inner = _around(x.shape, op.axis)
    by_warp = sizes.minimum(sizes.less(inner, _NARROW), sizes.less_equal(_NARROW, length))
    wanted = sizes.maximum(_ENOUGH // sizes.maximum(outer * inner * _lanes(by_warp), 1), 1)
    chunk = sizes.maximum(WARP * ceildiv(length, WARP * wanted), _LEAST_STEPS * _lanes(by_warp), _LEAST_STEPS)
    first = SumChunks(op.axis, op.exclusive, op.reverse, chunk, by_warp)
    if sizes.provably_le(length, chunk):
        nodes.add_many(first, x, given=node.outputs)
        return nodes.made
    sums, totals = nodes.add_many(first, x)
    count = totals.shape[1]
    carries, _ = nodes.add_many(SumChunks(1, False, False, sizes.maximum(count, 1), sizes.less(_NARROW, count)), totals)
    return nodes.finish(AddCarries(op.axis, op.reverse, chunk, by_warp), sums, carries)
