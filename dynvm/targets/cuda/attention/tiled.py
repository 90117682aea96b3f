"""Attention for many queries. A block takes a tile of them, and goes through the keys a tile at a time.

Each tile of values arrives in shared memory while the scores are computed, and the next tile of keys while the values
are mixed. No tile is skipped, however it is masked, because a NaN among hidden values still reaches the result.
"""

from collections.abc import Sequence

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.gpu import WARP, barrier, blocks, shuffle, threads
from dynvm.hybrid.intrinsics import allocate, cast, const_range
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32, int32, int64
from dynvm.ir.exprs import Integer
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ir.summing import PRODUCT_BLOCK
from dynvm.ops.primitive import operator
from dynvm.targets.cuda.attention.memory import (
    digits,
    rebased,
    shared_tile,
    start_fetch,
    store_run,
    uniform_warp_and_lane,
    unstretched,
)
from dynvm.targets.cuda.attention.products import Products, products_for
from dynvm.targets.cuda.attention.softmax import (
    NO_PEAK,
    CudaAttention,
    higher,
    normalised,
    put_state_aside,
    room_for_states,
    weight,
)
from dynvm.targets.cuda.attention.split import join_chunks, joining_threads
from dynvm.targets.gpu.long_sums import ends_block
from dynvm.targets.matrices import rows_from


@operator
class TiledAttention(CudaAttention):
    """Where `is_split` holds, it only joins the states from `AttendChunks`. They are its last input, if it ever can."""

    shared_bytes: int

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return (1 - self.is_split) * super().flops(out, *inputs)

    @script
    def kernel(self, *tensors: KernelTensor) -> None:
        inputs = tensors[: len(self.input_dtypes)]
        out = self.untransposed(tensors[-1])
        *batch, rows, _ = self.extents
        products = products_for(self.stored, inputs[0].shape[-1], inputs[2].shape[-1], self.shared_bytes)
        grid, count = (*batch, ceildiv(rows, products.height)), products.warps * WARP
        for block in blocks(sizes.select(self.is_split, ceildiv(joining_threads(self.extents), count), product(grid))):
            for thread in threads(count):
                if self.is_split:
                    join_chunks(tensors[-2], out, cast(block * count + thread, int64), self.drops_nan, self.result)
                else:
                    *head, tile = digits(block, grid)
                    q, k, v, others = self.operands(inputs, head)
                    self.attend(products, q, k, v, others, rebased(out[*head]), tile * products.height, thread)

    @script
    def attend(
        self,
        products: Products,
        q: KernelTensor,
        k: KernelTensor,
        v: KernelTensor,
        others: Sequence[KernelTensor],
        out: KernelTensor,
        top: Integer,
        thread: Integer,
    ) -> None:
        """Fill the rows of `out` from `top` on."""
        rows, keys, step, count = q.shape[0], k.shape[0], products.step, products.warps * WARP
        own_rows, across = products.own_rows, products.lanes_per_row
        warp, lane = uniform_warp_and_lane(thread)
        q_tile = shared_tile(products.height, products.depth, q.dtype)
        k_tile, v_tile = shared_tile(step, products.depth, k.dtype), shared_tile(step, products.columns, v.dtype)
        scores = allocate((own_rows, step // across), float32)
        sums = allocate((own_rows, products.columns // across), float32)
        peaks, totals = allocate((own_rows,), float32), allocate((own_rows,), float32)
        passed = products.room_for_weights(scores, warp)
        first_row = top + warp * products.warp_rows
        start_fetch(q_tile, q, top, thread, count)
        start_fetch(k_tile, k, 0, thread, count)
        _clear(sums)
        for i in range(own_rows):
            peaks[i], totals[i] = NO_PEAK, 0
        room, block = room_for_states(*sums.shape), PRODUCT_BLOCK // products.chain * step
        for first in range(0, keys, step):
            cuda.wait_for_copies()
            barrier()
            start_fetch(v_tile, v, first, thread, count)
            _clear(scores)
            if first_row < rows:
                products.score(scores, rows_from(q_tile, warp * products.warp_rows), k_tile, lane)
                self.adjust(products, scores, others, (rows, keys), first_row, first, lane)
                _weigh(scores, peaks, totals, sums, products.partners, lane)
                products.pass_on(scores, passed, lane)
            cuda.wait_for_copies()
            barrier()
            if first + step < keys:
                start_fetch(k_tile, k, first + step, thread, count)
            if first_row < rows:
                products.mix(sums, passed, v_tile, lane)
                if ends_block(first + step, keys, block):
                    is_first, is_last = first < block, first + step >= keys
                    for i in range(own_rows):
                        totals[i] = put_state_aside(room[i], peaks[i], totals[i], sums[i], is_first, is_last)
        cuda.wait_for_copies()  # with no keys, the first ones are still under way
        for i in range(own_rows):
            total = totals[i]
            for bit in products.partners:
                total += shuffle(total, lane ^ bit)
            row, inverse = first_row + products.row(lane, i), 1 / total
            if row < rows:
                for run in range(sums.shape[1] // products.run):
                    own = (sums[i, run * products.run + n] for n in const_range(products.run))
                    values = tuple(normalised(each, total, inverse, keys, self.drops_nan) for each in own)
                    store_run(out, row, products.column(lane, run), values, self.result)

    @script
    def adjust(
        self,
        products: Products,
        scores: KernelTensor,
        others: Sequence[KernelTensor],
        shape: Shape,
        top: Integer,
        first: Integer,
        lane: Integer,
    ) -> None:
        """Apply the formula, and hide the keys beyond the last. In most tiles a mask is read at constant offsets."""
        (rows, keys), pairs = shape, tuple(unstretched(x) for x in others)
        left, usual = cast(min(keys - first, products.step), int32), tuple(x for x, _ in pairs)
        if left == products.step and all(holds for _, holds in pairs):
            for i in range(scores.shape[0]):
                row = min(top + products.row(lane, i), rows - 1)
                for j in range(scores.shape[1]):
                    scores[i, j] = self.adjusted(scores[i, j], usual, row, first + products.key(lane, j))
        else:
            own_first = products.key(lane, 0)
            reach = left - 1 - cast(own_first, int32)  # how far from there the last key is
            for i in range(scores.shape[0]):
                row = min(top + products.row(lane, i), rows - 1)
                for j in range(scores.shape[1]):
                    ahead = cast(products.key(0, j), int32)
                    score = self.adjusted(scores[i, j], others, row, first + own_first + min(ahead, reach))
                    scores[i, j] = score if ahead <= reach else -float("inf")


@script
def _clear(matrix: KernelTensor) -> None:
    flat = matrix.reshape(matrix.size)
    for n in range(matrix.size):
        flat[n] = 0


@script
def _weigh(
    scores: KernelTensor,
    peaks: KernelTensor,
    totals: KernelTensor,
    sums: KernelTensor,
    partners: tuple[int, ...],
    lane: Integer,
) -> None:
    """Turn the scores into weights. The lanes of a query agree on its peak, but each keeps part of the total."""
    for i in range(scores.shape[0]):
        peak = peaks[i]
        for j in range(scores.shape[1]):
            peak = higher(peak, scores[i, j])
        for bit in partners:
            peak = higher(peak, shuffle(peak, lane ^ bit))
        fade = weight(peaks[i], peak)
        total = totals[i] * fade
        for j in range(scores.shape[1]):
            scores[i, j] = own = weight(scores[i, j], peak)
            total += own
        for column in range(sums.shape[1]):
            sums[i, column] *= fade
        peaks[i], totals[i] = peak, total
