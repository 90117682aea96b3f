"""Operators as a user would write them, each with NumPy's answer and inputs to try."""

import itertools

import numpy as np

from dynvm import lang as dv
from dynvm.script import (
    allocate,
    at_most,
    atomic_add,
    atomic_swap_if,
    bind,
    cast,
    exp,
    output_tensor,
    parallel,
    shared,
    unroll,
    vectorize,
)
from tests.support import noise

CASES = {}
VECTORS = [(noise(n),) for n in (5, 0, 1, 300)]
MATRICES = [(noise(*shape),) for shape in ((3, 5), (0, 4), (4, 0), (1, 1), (7, 150))]
FULL_MATRICES = [feed for feed in MATRICES if feed[0].shape[1]]
INTEGERS = [(np.abs(noise(n, dtype=np.int64)) % 4,) for n in (9, 0, 1, 300)]


def case(expected, feeds, **attributes):
    def register(cls):
        CASES[cls.__name__] = cls(**attributes), expected, feeds
        return cls

    return register


def _smoothed(x):
    padded = np.concatenate([x[:1] * 0, x, x[:1] * 0])
    return np.float32(0.25) * padded[:-2] + np.float32(0.5) * x + np.float32(0.25) * padded[2:]


@case(_smoothed, VECTORS)
@dv.operator
class Smooth:
    taps: list = [0.25, 0.5, 0.25]  # noqa: RUF012

    def shape(self, x):
        return x.shape

    def compute(self, index, x):
        (i,) = index
        total = cast(0, x.dtype)
        for k, tap in enumerate(self.taps):
            if 0 <= i + k - 1 < len(x):
                total += tap * x[i + k - 1]
        return total


@case(lambda x: (x - x[:, :1], x > x.max(1, keepdims=True, initial=-np.inf) / 2), MATRICES)
@dv.operator
class TwoFormulas:
    def dtype(self, x):
        return x.dtype, bool

    def shape(self, x):
        return x.shape, x.shape

    def compute(self, index, x):
        row = x[index[0]]
        return x[index] - row[0], x[index] > max(row[k] for k in range(x.shape[1])) / 2


def _segments(x, starts):
    return np.array([x[a:b][x[a:b] > 0].sum() for a, b in itertools.pairwise(starts)], np.float32)


@case(_segments, [(noise(40), np.array([0, 3, 3, 30, 40])), (noise(0), np.array([0, 0])), (noise(2), np.array([1]))])
@dv.operator
class SegmentSums:
    def shape(self, x, starts):
        return (starts.size - 1,)

    def compute(self, index, x, starts):
        (i,) = index
        return sum(x[k] for k in range(starts[i], starts[i + 1]) if x[k] > 0)


def _spread(x):
    positive = np.where(x > 0, x, 0).sum((0, 1), dtype=np.float32)
    return np.array(1 + positive - x.sum() + x.max(initial=0), np.float32)


@case(_spread, MATRICES)
@dv.operator
class Accumulate:
    """Loops in a formula."""

    def shape(self, x):
        return ()

    def compute(self, index, x):
        total, top = 1.0, 0.0
        for i in range(x.shape[0]):
            for j in range(x.shape[1] - 1, -1, -1):
                if x[i, j] > 0:
                    total += x[i, j]
                total -= x[i, j]
                top = max(top, x[i, j])
        return total + top


@case(lambda x: (x[x > 0], np.stack([x[x <= 0]] * 2)), VECTORS)
@dv.operator
class Partition:
    """Two counts, and one of them not on the first axis."""

    def shape(self, x):
        return (at_most(x.size),), (2, at_most(x.size))

    def kernel(self, x, high, low):
        above, below = 0, 0
        for i in range(x.size):
            if x[i] > 0:
                high[above] = x[i]
                above += 1
            else:
                for copy in unroll(2):
                    low[copy, below] = x[i]
                below += 1
        return above, below


@case(lambda counts: (np.repeat(np.arange(len(counts)), counts), np.ones((counts.sum(), 3), np.int8)), INTEGERS)
@dv.operator
class Repeat:
    """A scanning shape function with two outputs, and a kernel of three launches with scratch between them."""

    dtype = dv.int64, "int8"

    def shape(self, counts):
        total = sum(counts[i] for i in range(counts.size))
        return (total,), (total, 3)

    def kernel(self, counts, owners, ones):
        starts, total = allocate((counts.size,), np.int64), 0
        for i in range(counts.size):
            starts[i] = total
            total += counts[i]
        for i in parallel(counts.size):
            for k in range(counts[i]):
                owners[starts[i] + k] = i
        for i in parallel(total):
            for k in vectorize(3):
                ones[i, k] = 1


def _before_zero(x):
    head = x[: np.argmax(np.append(x, 0) == 0)]
    return head[head > 1]


@case(_before_zero, [*INTEGERS, (np.array([3, 1, 2, 0, 3]),), (np.array([3, 2]),)])
@dv.operator
class BeforeZero:
    """Returns from inside loops, and a bound that is itself scanned."""

    def shape(self, x):
        for i in range(x.size):
            if x[i] == 0:
                return (at_most(i),)
        return (at_most(x.size),)

    def kernel(self, x, out):
        kept = 0
        for i in range(x.size):
            if x[i] == 0:
                return kept
            if x[i] > 1:
                out[kept] = x[i]
                kept += 1
        return kept


def _softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


@case(_softmax, FULL_MATRICES)
@dv.operator
class Softmax:
    def kernel(self, x):
        out = output_tensor(x.shape, x.dtype)
        for i in parallel(x.shape[0]):
            top, total, row = x[i, 0], cast(1, x.dtype), allocate((x.shape[1],), x.dtype)
            for j in vectorize(x.shape[1]):
                top = max(top, x[i, j])
            for j in vectorize(x.shape[1]):
                row[j] = exp(x[i, j] - top)
                total += row[j]
            for j in vectorize(x.shape[1]):
                out[i, j] = row[j] / (total - 1)
        return out


def swap(row, a, b):
    row[a], row[b] = row[b], row[a]


@case(lambda x: np.sort(x, 1), [*MATRICES[:4], (noise(140, 6),)])
@dv.operator
class SortRows:
    """Scratch for each thread, a helper, and a parallel loop under a condition."""

    def shape(self, x):
        return x.shape

    def kernel(self, x, out):
        if x.size == 0:
            return
        for i in parallel(x.shape[0]):
            row = allocate((x.shape[1],), x.dtype)
            for j in range(x.shape[1]):
                row[j], at = x[i, j], j
                while at > 0 and row[at - 1] > row[at]:
                    swap(row, at - 1, at)
                    at -= 1
            for j in range(x.shape[1]):
                out[i, j] = row[j]


@case(lambda x: np.cumsum(x, 0), MATRICES)
@dv.operator
class RunningRows:
    """Parallel loops inside a serial one, each reading what other threads wrote in the one before."""

    def shape(self, x):
        return x.shape

    def kernel(self, x, out):
        width = x.shape[1]
        for i in range(x.shape[0]):
            for j in parallel(width):
                at = width - 1 - j if i % 2 else j
                out[i, at] = x[i, at] + (out[i - 1, at] if i else 0)


@case(lambda x: np.ascontiguousarray(x.T), MATRICES)
@dv.operator
class Flip:
    def shape(self, x):
        return x.shape[::-1]

    def kernel(self, x, out):
        for i in parallel(x.shape[1]):
            for j in vectorize(x.shape[0]):
                out[i, j] = x[j, i]


@case(lambda x: np.array(np.flatnonzero(x).max(initial=-1)), INTEGERS)
@dv.operator
class LastNonzero:
    """The final `if` of a vectorized loop runs in order."""

    def shape(self, x):
        return ()

    def kernel(self, x, out):
        out[()] = -1
        for i in vectorize(x.size):
            if x[i]:
                out[()] = i


@case(lambda x: (np.bincount(x, minlength=4), np.array([len(set(x))])), INTEGERS, bins=4)
@dv.operator
class Histogram:
    bins: int

    def shape(self, x):
        return (self.bins,), (1,)

    def kernel(self, x, out, distinct):
        seen = allocate((self.bins,), dv.int32)
        distinct[0] = 0
        for k in parallel(self.bins):
            out[k], seen[k] = 0, 0
        for i in parallel(x.size):
            assert 0 <= x[i] < self.bins, f"there is no bin {x[i]}"
            atomic_add(out, x[i], 1)
            if atomic_swap_if(seen, x[i], 0, 1) == 0:
                atomic_add(distinct, 0, 1)


@case(lambda x: np.concatenate([x[:0], *(x[at : at + 40][::-1] for at in range(0, len(x), 40))]), VECTORS)
@dv.operator
class ReverseTiles:
    def shape(self, x):
        return x.shape

    def kernel(self, x, out):
        for block in bind("block", (x.size + 39) // 40):
            tile, length = shared((40,), x.dtype), min(40, x.size - block * 40)
            for t in bind("thread", 40):
                if t < length:
                    tile[t] = x[block * 40 + t]
            for t in bind("thread", 40):
                if t < length:
                    out[block * 40 + t] = tile[length - 1 - t]


@dv.operator
class Shift:
    """`x[i + by]`, read and written with no regard for the ends."""

    read: int = 0
    write: int = 0
    scratch: int = 0

    def shape(self, x):
        return x.shape

    def kernel(self, x, out):
        kept = allocate(x.shape, x.dtype)
        for i in parallel(x.size):
            kept[i + self.scratch] = x[i + self.read]
        for i in vectorize(x.size):
            out[i + self.write] = kept[i]


@dv.operator
class Pick:
    def shape(self, x, at):
        return at.shape

    def compute(self, index, x, at):
        return x[at[index]]


@dv.operator
class Head:
    """The first `length[0]` elements, as a count that the kernel reports."""

    def shape(self, x, length):
        return (at_most(x.size),)

    def kernel(self, x, length, out):
        for i in parallel(x.size):
            out[i] = x[i]
        return length[0]


@dv.operator
class Zeros:
    """As many as the last of `lengths` says, found by a scan that trusts `lengths[0]` to be its position."""

    def shape(self, lengths):
        return (lengths[lengths[0]],)

    def compute(self, index, lengths):
        return 0
