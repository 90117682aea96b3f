"""Attention for a few queries, as in decoding, where the time goes in reading the keys and values once.

The keys are cut into *chunks*. A task takes one chunk for a *team* of heads that share their keys and values, so each
is loaded once for the team. It leaves a *partial* result for each query: the highest score, the total weight relative
to that, and the weighted sum of the values. The partial results are then merged. This is known as flash-decoding.

The chunks follow from the number of keys alone, so the result does not depend on the number of threads.
"""

from collections.abc import Iterable, Sequence

import attrs

from dynvm.cpu import mathlib
from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma, parallel, prefetch, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import float32
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.operands import LARGEST
from dynvm.targets.cpu.attention.scoring import SOFTMAX_COST, Head, Scoring, clamped
from dynvm.targets.matrices import columns_from, rows_from, transposed

# Chunks come in pairs, which share out evenly even if the heads do not. A pair has at most this many keys: enough for
# merging to cost little, and few enough for the sums to stay accurate.
_KEYS_PER_PAIR = 512
_FEWEST_KEYS_TO_CUT = 64  # Below this, a second chunk costs more than it can save.
_LARGEST_TEAM = 8  # Each head of a team needs an accumulator of its own.
# The values are summed a few columns at a time, over so many keys as stay in the first cache from one pass to the next.
_KEYS_PER_BLOCK = 32


def team_size(extents: Shape, k: Shape, v: Shape) -> int:
    """How many heads go together, for a result, keys and values of these shapes. They lie along the last batch axis."""
    heads = extents[-3] if len(extents) > 2 else 1
    if not isinstance(heads, int) or any(len(shape) > 2 and shape[-3] != 1 for shape in (k, v)):
        return 1
    return max(size for size in range(1, _LARGEST_TEAM + 1) if heads % size == 0)


@attrs.frozen(eq=False)
class _Partials:
    """Scratch of the shape `[..., columns + 2]`, seen as its three parts."""

    records: KernelTensor
    columns: Size

    def at(self, *index: Size) -> "_Partials":
        return _Partials(self.records[index], self.columns)

    @property
    def peaks(self) -> KernelTensor:
        return self.records.view(self.records.shape[:-1], lambda at: (*at, self.columns))

    @property
    def totals(self) -> KernelTensor:
        return self.records.view(self.records.shape[:-1], lambda at: (*at, self.columns + 1))

    @property
    def sums(self) -> KernelTensor:
        return self.records.view((*self.records.shape[:-1], self.columns), lambda at: at)


def _chunk_count(op: Scoring, keys: Size) -> Size:
    """Weights that are rounded need the total of all before they meet the values."""
    if op.rounds_weights is not None:
        return 1
    return sizes.select(sizes.less(keys, _FEWEST_KEYS_TO_CUT), 1, 2 * ceildiv(keys, _KEYS_PER_PAIR))


def _team_at(number: Size, size: int, tensors: Sequence[KernelTensor], out: KernelTensor) -> tuple[Head, ...]:
    """The heads of one team."""
    batch = out.shape[:-2]
    if not batch:
        q, k, v, *extras = tensors
        return (Head(q, transposed(k), v, extras, out),)
    *outer, last = unravel(number, (*batch[:-1], batch[-1] // size))

    def head(member: int) -> Head:
        q, k, v, *extras = (x[*outer, last * size + member] for x in tensors)
        return Head(q, transposed(k), v, extras, out[*outer, last * size + member])

    return tuple(map(head, range(size)))


@script
def attend_in_chunks(op: Scoring, size: int, tensors: tuple[KernelTensor, ...], out: KernelTensor) -> None:
    """`tensors` are the inputs, stretched to one batch, and `size` is that of a team."""
    *batch, rows, columns = op.extents
    depth, keys = tensors[1].shape[-2:]
    teams = product(batch) // size
    chunks = _chunk_count(op, keys)
    length = ceildiv(ceildiv(keys, sizes.maximum(chunks, 1)), op.tile.lanes) * op.tile.lanes
    line = op.tile.cache_line // float32.itemsize  # Records are whole cache lines, so that no two threads write to one.
    partials = _Partials(allocate((teams, rows, chunks, size, ceildiv(columns + 2, line) * line), float32), columns)

    # Waiting for an element from memory takes about as long as the arithmetic of a whole vector for one head.
    cycles_per_key = (depth + columns) // 2 + rows * size * (depth + columns + SOFTMAX_COST) // op.tile.lanes
    for task in parallel(teams * chunks, cost=length * cycles_per_key):
        number, chunk = unravel(task, (teams, chunks))
        team = _team_at(number, size, tensors, out)
        for row in range(rows):
            start, stop = min(chunk * length, keys), min((chunk + 1) * length, keys)
            if op.skips_hidden:
                start, stop = _visible_span(op, team, row, start, stop)
            count = clamped(stop - start, keys)
            _attend_chunk(op, team, row, clamped(start, keys), count, partials.at(number, row, chunk))

    for task in parallel(teams * size * rows, cost=chunks * columns):
        number, member, query = unravel(task, (teams, size, rows))
        (head,) = _team_at(number * size + member, 1, tensors, out)
        _merge(op, head, query, partials.at(number, query), member)


@script
def _visible_span(op: Scoring, team: tuple[Head, ...], row: Size, start: Size, stop: Size) -> tuple[Size, Size]:
    """The keys from `start` to `stop`, less those at either end that are hidden from the whole team."""
    while start < stop and _is_hidden(op, team, row, stop - 1):
        stop -= 1
    while start < stop and _is_hidden(op, team, row, start):
        start += 1
    return start, stop


@script
def _is_hidden(op: Scoring, team: tuple[Head, ...], row: Size, key: Size) -> bool:
    return all(op.adjusted(cast(0, float32), head.extras, row, key) == -float("inf") for head in team)


@script
def _attend_chunk(op: Scoring, team: tuple[Head, ...], row: Size, start: Size, count: Size, partial: _Partials) -> None:
    weights = allocate((len(team), count), float32)
    values = rows_from(team[0].v, start, count)
    _multiply_keys(op, team, row, rows_from(team[0].k, start, count), values, weights)
    for member, head in enumerate(team):
        # The peak is finite even if all of the chunk is masked, so that its weights are then 0.
        peak, total = cast(-LARGEST[float32], float32), cast(0, float32)
        for key in vectorize(count):
            weights[member, key] = score = op.adjusted(weights[member, key], head.extras, row, start + key)
            peak = exprs.op("larger", peak, score)
        for key in vectorize(count):
            weights[member, key] = weight = mathlib.fading_exp(weights[member, key] - peak)
            total += weight
        if op.rounds_weights is not None:
            factor = 1 / total
            for key in vectorize(count):
                weights[member, key] = op.rounded(weights[member, key] * factor, op.rounds_weights)
        partial.peaks[member] = peak
        partial.totals[member] = total
    _mix_values(op, len(team), weights, values, partial.sums)


def _per_line(op: Scoring, position: int) -> int:
    """How many elements of the input at this `position` fill a cache line."""
    return op.tile.cache_line // op.input_dtypes[position].itemsize


def _accumulators(op: Scoring) -> int:
    """How many the registers hold beside the operands. That is as many as the tile of a product has."""
    return op.tile.height * op.tile.vectors


@script
def _multiply_keys(
    op: Scoring, team: tuple[Head, ...], row: Size, keys: KernelTensor, values: KernelTensor, products: KernelTensor
) -> None:
    """Fill `products[head, key]`, and meanwhile fetch the values.

    A step takes a key from each stream, which is a part of the chunk. The hardware prefetches for several streams, and
    prefetching the keys here as well is slower. A single stream needs it.
    """
    count, depth = keys.shape
    q_dtype, k_dtype = op.input_dtypes[:2]
    lanes = op.tile.lanes
    stride = max(_per_line(op, 1), lanes)
    whole = depth // stride * stride
    queries = allocate((len(team), depth), float32)
    for member, head in enumerate(team):
        for d in vectorize(depth):
            queries[member, d] = op.widened(head.q[row, d], q_dtype)
    streams = max(min(_accumulators(op) // 2 // len(team), op.streaming.streams), 1)
    sums = allocate((streams, len(team), lanes), float32)
    registers = tuple((stream, member) for stream in const_range(streams) for member in const_range(len(team)))
    steps = ceildiv(count, streams)
    keys_ahead = op.streaming.distance // k_dtype.itemsize // sizes.maximum(depth, 1)
    for step in range(steps):
        places = tuple(min(stream * steps + step, count - 1) for stream in const_range(streams))
        for lane in vectorize(lanes):
            for stream, member in registers:
                sums[stream, member, lane] = 0
            for line in range(0, whole, stride):
                for key in places:
                    prefetch(values, key, line)
                    if op.streaming.streams == 1:
                        prefetch(keys, key + keys_ahead, line)
                for offset in const_range(0, stride, lanes):
                    for stream, member in registers:
                        at = line + offset + lane
                        element = op.widened(keys[places[stream], at], k_dtype)
                        sums[stream, member, lane] = fma(queries[member, at], element, sums[stream, member, lane])
        for stream, member in registers:
            total = cast(0, float32)
            for lane in vectorize(lanes):
                total += sums[stream, member, lane]
            if whole != depth:
                for d in vectorize(whole, depth):
                    total += queries[member, d] * op.widened(keys[places[stream], d], k_dtype)
            products[member, places[stream]] = total


@script
def _mix_values(op: Scoring, size: int, weights: KernelTensor, values: KernelTensor, sums: KernelTensor) -> None:
    """Fill `sums[head, column]` with the product of `weights` and `values`, for a team of this `size`."""
    count, columns = values.shape
    lanes = op.tile.lanes
    # A pass takes as many vectors of columns as have registers, but a power of two, which divides the usual heads.
    vectors = 1 << (max(_accumulators(op) // size, 1).bit_length() - 1)
    if isinstance(columns, int):
        vectors = max(min(vectors, columns // lanes), 1)
    width = vectors * lanes
    whole = columns // width * width
    for member in range(size):
        for column in vectorize(columns):
            sums[member, column] = 0
    for start in range(0, count, _KEYS_PER_BLOCK):
        block = range(start, min(start + _KEYS_PER_BLOCK, count))
        for first in range(0, whole, width):
            _add_block(op, size, weights, columns_from(values, first, width), columns_from(sums, first, width), block)
        if whole != columns:
            for member in range(size):
                for column in vectorize(whole, columns):
                    total = cast(0, float32)
                    for key in block:
                        total = fma(weights[member, key], op.widened(values[key, column], op.input_dtypes[2]), total)
                    sums[member, column] += total


@script
def _add_block(
    op: Scoring, size: int, weights: KernelTensor, values: KernelTensor, sums: KernelTensor, block: Iterable[int]
) -> None:
    """Add the terms of one `block` of keys to `sums`, which fits in the registers."""
    width, lanes = values.shape[1], op.tile.lanes
    assert isinstance(width, int)
    accumulators = allocate((size, width), float32)
    registers = tuple((member, j) for j in const_range(0, width, lanes) for member in const_range(size))
    for lane in vectorize(lanes):
        for member, j in registers:
            accumulators[member, j + lane] = 0
        for key in block:
            for member, j in registers:
                value = op.widened(values[key, j + lane], op.input_dtypes[2])
                accumulators[member, j + lane] = fma(weights[member, key], value, accumulators[member, j + lane])
        for member, j in registers:
            sums[member, j + lane] += accumulators[member, j + lane]


@script
def _merge(op: Scoring, head: Head, row: Size, partials: _Partials, member: Size) -> None:
    """Store one query's result, from its partial results among `partials[chunk, member]`."""
    keys, columns = head.v.shape
    chunks = partials.records.shape[0]
    for chunk in range(chunks):  # Other cores have written them, and each would be waited for in turn.
        for column in range(0, columns + 2, op.tile.cache_line // float32.itemsize):
            prefetch(partials.records, chunk, member + 1, column)
    sink = op.sink_of(head.extras, row)
    peak, total = sink, cast(0, float32)
    for chunk in range(chunks):
        peak = exprs.op("larger", peak, partials.peaks[chunk, member])
    scales = allocate((chunks,), float32)
    for chunk in range(chunks):
        scales[chunk] = scale = mathlib.fading_exp(partials.peaks[chunk, member] - peak)
        total += scale * partials.totals[chunk, member]
    if op.sink is not None:
        total += mathlib.fading_exp(sink - peak)
    # A query whose scores are all minus infinity has weights that are NaN.
    factor = (1 / total if total != 0 else float("nan")) if keys else 0
    for column in vectorize(columns):
        mixed = cast(0, float32)
        for chunk in range(chunks):
            part = partials.sums[chunk, member, column]
            # A masked chunk has weighed its values as if it were alone, so its sum may have overflowed.
            mixed += exprs.select((scales[chunk] == 0) & (part == part), 0.0, scales[chunk] * part)
        head.out[row, column] = op.finished(mixed, factor)
