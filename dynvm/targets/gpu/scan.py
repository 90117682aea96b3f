"""Running sums and products on a GPU, which are scans.

A *line* is the elements along the summed axis. One *worker* sums a chunk of one line: a warp where the line's elements
lie close together, and a single thread where those of neighbouring lines do. Lines are cut into several chunks only if
they are too few to fill the device; the chunks' totals are then summed in the same way, and added in place.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import THREADS_TO_FILL, Gpu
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
from dynvm.ops.running import CumProd, CumSum
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import warp_scan

# These are estimates.
_THREADS = 256  # in a block that sums
_PRODUCT_THREADS = 128  # fewer, since lines are never cut and small blocks spread them over more multiprocessors
_LEAST_STEPS = 64  # that a worker takes, before cutting its line is worth two more launches
_AHEAD = 4  # loads that a thread has in flight, to hide their latency
_NARROW = WARP // 2  # lines side by side, or elements in a line, below which most of a warp's lanes would be wasted


def _around(shape: Shape, axis: int) -> tuple[Size, Size, Size]:
    """The shape with the axes before `axis` made one, and likewise those after it."""
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])


def _lanes(by_warp: Size) -> Size:
    """The threads of a worker: a warp if `by_warp` is 1, and one if it is 0."""
    return 1 + (WARP - 1) * by_warp


@script
def _work_of(position: Size, by_warp: Size, outer: Size, inner: Size) -> tuple[Size, Size, Size, Size]:
    """For the thread at a `position` in the grid: its line, as two indices, its chunk, and its lane in its worker."""
    worker, lane = (position // WARP, position % WARP) if by_warp else (position, 0)
    column = worker % inner
    rest = worker // inner
    return rest % outer, column, rest // outer, lane


@operator
class SumChunks(ScriptOp):
    """Running sums that start again every `chunk` elements, and the total of each chunk but the last."""

    axis: int
    exclusive: bool
    reverse: bool
    chunk: Size
    by_warp: Size  # whether a worker is a warp

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return inputs[0].dtype, inputs[0].dtype

    @script
    def shape(self, x: Operand) -> tuple[Shape, Shape]:
        outer, length, inner = _around(x.shape, self.axis)
        full_chunks = 0 if sizes.provably_le(length, self.chunk) else max(length - 1, 0) // self.chunk
        return x.shape, (outer, full_chunks, inner)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    @script
    def kernel(self, x: KernelTensor, out: KernelTensor, totals: KernelTensor) -> None:
        outer, length, inner = _around(x.shape, self.axis)
        terms = x.reshape(outer, length, inner)
        sums = out.reshape(outer, length, inner)
        lanes = _lanes(self.by_warp)
        chunks = totals.shape[1] + 1
        wide = int32 if x.dtype.bits < 32 else x.dtype
        for block in blocks(ceildiv(outer * inner * chunks * lanes, _THREADS) * min(length, 1)):
            for thread in threads(_THREADS):
                row, column, chunk, lane = _work_of(block * _THREADS + thread, self.by_warp, outer, inner)
                loaded = allocate((_AHEAD,), wide)
                stop = min((chunk + 1) * self.chunk, length)
                total = cast(0, wide)
                kept = cast(0, wide)
                steps = cast(0, int32)
                for first in range(chunk * self.chunk, stop, _AHEAD * lanes):
                    if wide.is_float:  # A long sum is taken in blocks, as `ir.summing` describes.
                        if steps == BLOCK:
                            kept, total = carry(kept, total)
                            steps = 0
                        steps += _AHEAD
                    for ahead in range(_AHEAD):
                        step = first + ahead * lanes + lane
                        at = length - 1 - step if self.reverse else step
                        loaded[ahead] = cast(terms[row, at, column], wide) if step < stop else 0
                    for ahead in range(_AHEAD):
                        inclusive = loaded[ahead]
                        step_total = inclusive
                        exclusive_sum = cast(0, wide)
                        if self.by_warp:
                            inclusive = warp_scan(inclusive, thread)
                            step_total = shuffle(inclusive, WARP - 1)
                            if self.exclusive:  # A subtraction would round, and turn infinity into NaN.
                                below = shuffle(inclusive, (thread + WARP - 1) & (WARP - 1))
                                exclusive_sum = below if lane else exclusive_sum
                        step = first + ahead * lanes + lane
                        at = length - 1 - step if self.reverse else step
                        if step < stop:
                            sums[row, at, column] = cast(
                                kept + (total + (exclusive_sum if self.exclusive else inclusive)), x.dtype
                            )
                        total += step_total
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
        sums = out.reshape(outer, length, inner)
        lanes = _lanes(self.by_warp)
        for block in blocks(ceildiv(carries.size * lanes, _THREADS)):
            for thread in threads(_THREADS):
                row, column, chunk, lane = _work_of(block * _THREADS + thread, self.by_warp, outer, inner)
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
        terms = x.reshape(outer, length, inner)
        products = out.reshape(outer, length, inner)
        for block in blocks(ceildiv(outer * inner, _PRODUCT_THREADS)):
            for thread in threads(_PRODUCT_THREADS):
                line = block * _PRODUCT_THREADS + thread
                if line < outer * inner:
                    self.scan_line(terms, products, line // inner, line % inner)


def tune_cumprod(node: Node[CumProd], constant: list[bool], machine: Gpu) -> list[Node]:
    return Replacement(node).finish(MultiplyLines(node.op.axis, node.op.exclusive, node.op.reverse), *node.inputs)


def tune_cumsum(node: Node[CumSum], constant: list[bool], machine: Gpu) -> list[Node]:
    (x,) = node.inputs
    op = node.op
    nodes = Replacement(node)
    outer, length, inner = _around(x.shape, op.axis)
    by_warp = sizes.minimum(sizes.less(inner, _NARROW), sizes.less_equal(_NARROW, length))
    threads_if_uncut = sizes.maximum(outer * inner * _lanes(by_warp), 1)
    wanted_chunks = sizes.maximum(THREADS_TO_FILL // threads_if_uncut, 1)
    chunk = sizes.maximum(WARP * ceildiv(length, WARP * wanted_chunks), _LEAST_STEPS * _lanes(by_warp), _LEAST_STEPS)
    first = SumChunks(op.axis, op.exclusive, op.reverse, chunk, by_warp)
    if sizes.provably_le(length, chunk):
        nodes.add_many(first, x, given=node.outputs)
        return nodes.made
    sums, totals = nodes.add_many(first, x)
    count = totals.shape[1]
    in_one_chunk = SumChunks(
        axis=1, exclusive=False, reverse=False, chunk=sizes.maximum(count, 1), by_warp=sizes.less(_NARROW, count)
    )
    carries, _ = nodes.add_many(in_one_chunk, totals)
    return nodes.finish(AddCarries(op.axis, op.reverse, chunk, by_warp), sums, carries)
