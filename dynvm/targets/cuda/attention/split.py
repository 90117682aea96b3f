"""Attention for a few queries. Each block takes one chunk of a head's keys, and a second kernel joins the chunks.

A chunk's *state* for one query is the sums, padded to whole vectors, and then one vector with the peak and the total.
"""

from collections.abc import Sequence

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.gpu import WARP, barrier, blocks, shuffle, threads
from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, float32
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ir.summing import BLOCK
from dynvm.ops.primitive import operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cuda.attention.memory import (
    digits,
    per_vector,
    rebased,
    rounded_up,
    shared_tile,
    start_fetch,
    store_run,
    uniform_warp_and_lane,
)
from dynvm.targets.cuda.attention.softmax import (
    NO_PEAK,
    CudaAttention,
    higher,
    normalised,
    put_state_aside,
    room_for_states,
    weight,
)
from dynvm.targets.gpu.collectives import warp_reduce
from dynvm.targets.gpu.long_sums import ends_block

_MOST_ROWS = 16  # queries, which a block takes one for each warp at a time
_KEYS_PER_ROW = 16  # each further query costs about what the tiled kernel spends on so many keys
_CHUNK = WARP  # keys: one for each lane
_WARPS = 4
_RUN = 4  # the float32s in a vector
_JOINERS = 8  # the lanes that share the chunks for one run of the result


def is_worth_splitting(rows: Size, keys: Size) -> Size:
    return sizes.minimum(sizes.less_equal(rows, _MOST_ROWS), sizes.less_equal((rows - 1) * _KEYS_PER_ROW, keys))


@operator
class AttendChunks(CudaAttention):
    """The state of each chunk for each query, or for none unless `is_split`."""

    def dtype(self, *inputs: HasDType) -> DType:
        return float32

    @script
    def shape(self, q: Operand, k: Operand, v: Operand, *others: Operand) -> Shape:
        *batch, rows, columns = self.extents
        return *batch, self.is_split * rows, ceildiv(v.shape[-2], _CHUNK), rounded_up(columns, _RUN) + _RUN

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return self.is_split * super().flops(out, *inputs)

    @script
    def kernel(self, *tensors: KernelTensor) -> None:
        *inputs, states = tensors
        *batch, _, chunks, _ = states.shape
        for block in blocks(self.is_split * product(batch) * chunks):
            for thread in threads(_WARPS * WARP):
                *head, chunk = digits(block, (*batch, chunks))
                q, k, v, others = self.operands(inputs, head)
                (rows, depth), (keys, columns) = q.shape, v.shape
                padded, first = rounded_up(depth, 2 * per_vector(q.dtype)), chunk * _CHUNK
                q_tile, k_tile = shared_tile(_MOST_ROWS, padded, q.dtype), shared_tile(_CHUNK, padded, k.dtype)
                v_tile = shared_tile(_CHUNK, rounded_up(columns, WARP), v.dtype)
                start_fetch(q_tile, q, 0, thread, _WARPS * WARP)
                start_fetch(k_tile, k, first, thread, _WARPS * WARP)
                start_fetch(v_tile, v, first, thread, _WARPS * WARP)
                cuda.wait_for_copies()
                barrier()
                warp, lane = uniform_warp_and_lane(thread)
                for row in range(warp, rows, _WARPS):
                    score = self.adjusted(self.dot(q_tile[row], k_tile[lane]), others, row, min(first + lane, keys - 1))
                    visible = score if first + lane < keys else -float("inf")
                    self.summarise(states[*head, row, chunk], visible, v_tile, lane)

    @script
    def dot(self, a: KernelTensor, b: KernelTensor) -> Expr:
        total = cast(0, float32)
        for at in range(0, a.shape[0], per_vector(a.dtype)):
            for x, y in zip(self.vector(a, at), self.vector(b, at)):
                total = fma(x, y, total)
        return total

    @script
    def vector(self, x: KernelTensor, at: Integer) -> tuple[Expr, ...]:
        if self.stored is float32:
            return cuda.load_vector(x, (at,), float32)
        return tuple(half for word in cuda.load_vector(x, (at,)) for half in cuda.unpack(word, self.stored))

    @script
    def summarise(self, state: KernelTensor, score: Expr, v: KernelTensor, lane: Integer) -> None:
        """Fill `state`, from the score of a key in each lane."""
        peak = warp_reduce("larger", higher(cast(NO_PEAK, float32), score), lane)
        own, width = weight(score, peak), state.shape[0] - _RUN
        total, sums = warp_reduce("add", own, lane), allocate((v.shape[1] // WARP,), float32)
        for n in range(sums.shape[0]):
            sums[n] = 0
        for key in range(_CHUNK):
            share = shuffle(own, key)
            for n in range(sums.shape[0]):
                sums[n] = fma(share, self.widened(v[key, n * WARP + lane], self.stored), sums[n])
        for n in range(sums.shape[0]):
            if n * WARP + lane < width:
                state[n * WARP + lane] = sums[n]
        if lane == 0:
            cuda.store_vector(state, (width,), (peak, total, peak, total))


def joining_threads(extents: Shape) -> Size:
    """How many threads `join_chunks` needs for a result of this shape."""
    return product(extents[:-1]) * ceildiv(extents[-1], _RUN) * _JOINERS


@script
def join_chunks(states: KernelTensor, out: KernelTensor, number: Integer, drops_nan: bool, dtype: DType) -> None:
    """The work of the thread with this `number`. One that is left over repeats the last run, to reach the shuffles."""
    (*_, chunks, width), runs = states.shape, (*out.shape[:-1], ceildiv(out.shape[-1], _RUN))
    *head, row, run = digits(min(number // _JOINERS, product(runs) - 1), runs)
    own, sums = rebased(states[*head, row]), allocate((_RUN,), float32)
    peak, total = cast(NO_PEAK, float32), cast(0, float32)
    for n in range(_RUN):
        sums[n] = 0
    room, turns = room_for_states(1, _RUN)[0], (chunks + _JOINERS - 1 - number % _JOINERS) // _JOINERS
    for turn in range(turns):
        chunk = turn * _JOINERS + number % _JOINERS
        other_peak, other_total = cuda.load_vector(own, (chunk, width - _RUN), float32, 2)
        other_sums = cuda.load_vector(own, (chunk, run * _RUN), float32)
        peak, total = _absorb(peak, total, sums, other_peak, other_total, other_sums)
        if ends_block(turn + 1, turns, BLOCK):
            total = put_state_aside(room, peak, total, sums, turn < BLOCK, turn == turns - 1)
    for bit in range(_JOINERS.bit_length() - 1):
        partner = number % WARP ^ 1 << bit
        other_sums = tuple(shuffle(sums[n], partner) for n in const_range(_RUN))
        peak, total = _absorb(peak, total, sums, shuffle(peak, partner), shuffle(total, partner), other_sums)
    if number % _JOINERS == 0 and number < joining_threads(out.shape):
        inverse = 1 / total
        values = tuple(normalised(sums[n], total, inverse, chunks, drops_nan) for n in const_range(_RUN))
        store_run(out[*head], row, run * _RUN, values, dtype)


@script
def _absorb(
    peak: Expr, total: Expr, sums: KernelTensor, other_peak: Expr, other_total: Expr, other_sums: Sequence[Expr]
) -> tuple[Expr, Expr]:
    """Add another state to `sums`, and give the peak and the total of the two."""
    joint = higher(peak, other_peak)
    fade, other_fade = weight(peak, joint), weight(other_peak, joint)
    for n in const_range(_RUN):
        sums[n] = fma(other_sums[n], other_fade, sums[n] * fade)
    return joint, fma(other_total, other_fade, total * fade)
