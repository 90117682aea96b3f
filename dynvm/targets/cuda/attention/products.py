"""A warp's two products for one tile of keys: with float32 multiply-adds, or on tensor cores.

Either way a lane holds `scores` for a few of the warp's queries and some of the keys, and `sums` for the same queries
and some of the columns. The class says which those are, so that the softmax between the products is written once.
"""

import abc
import math
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.gpu import WARP, shared
from dynvm.hybrid.intrinsics import allocate, const_range, fma
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, float32, uint32
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.sizes import Size
from dynvm.targets.cuda.attention.memory import rounded_up, tile_bytes

_UNROLLED = 4  # runs of terms, which leave a loop's own instructions at 4% of its multiply-adds
_MOST_UNROLLED_SUMS = 32  # of one lane: with more, the body is too long for NVVM to unroll


@attrs.frozen
class Products(abc.ABC):
    """`depth` and `columns` are the lengths of a key and of a value, padded as the products need."""

    dtype: DType
    depth: int
    columns: int
    warps: int
    step: int  # the keys in a tile
    own_rows: int  # the queries that one lane works on

    partners: ClassVar[tuple[int, ...]]  # the bits in which the lanes that share a query differ
    run: ClassVar[int]  # how many of a lane's columns are neighbours
    score: ClassVar[Callable[..., None]]  # a script that adds the products of queries and keys to `scores`
    room_for_weights: ClassVar[
        Callable[..., KernelTensor]
    ]  # a script that gives the place from which `mix` takes the weights
    pass_on: ClassVar[Callable[..., None]]  # a script that puts them there, ahead of a barrier
    mix: ClassVar[Callable[..., None]]  # a script that adds the products of weights and values to `sums`

    @property
    def lanes_per_row(self) -> int:
        return 1 << len(self.partners)

    @property
    def warp_rows(self) -> int:
        return self.own_rows * WARP // self.lanes_per_row

    @property
    def height(self) -> int:
        """The queries that a block takes."""
        return self.warps * self.warp_rows

    @property
    def shared_bytes(self) -> int:
        tiles = (self.height, self.depth), (self.step, self.depth), (self.step, self.columns)
        return sum(tile_bytes(height, width, self.dtype) for height, width in tiles)

    @property
    def chain(self) -> int:
        """The most additions to one of a lane's sums or totals for a tile of keys."""
        return self.step if self.dtype is float32 else self.step // self.lanes_per_row

    @abc.abstractmethod
    def row(self, lane: Integer, n: Integer) -> Integer:
        """Which of the warp's queries is a lane's `n`th."""

    @abc.abstractmethod
    def key(self, lane: Integer, n: Integer) -> Integer:
        """Which of the tile's keys is a lane's `n`th."""

    @abc.abstractmethod
    def column(self, lane: Integer, n: Integer) -> Integer:
        """The column at which a lane's `n`th run starts."""


@attrs.frozen
class MultiplyAdds(Products):
    """Eight lanes share a query. Four neighbouring lanes make a square of two queries by two keys, so that they read
    each operand in pairs, at half the cost.
    """

    partners = (1, 4, 8)
    run = 4

    def row(self, lane: Integer, n: Integer) -> Integer:
        return (lane >> 1 & 1 | lane >> 3 & 2) + 4 * n

    def key(self, lane: Integer, n: Integer) -> Integer:
        return (lane & 1 | lane >> 1 & 6) + 8 * n

    def column(self, lane: Integer, n: Integer) -> Integer:
        return self.run * self.key(lane, n)

    @property
    def _unrolled(self) -> int:
        """The runs of four terms in one turn of a loop, so that the loads for one overlap the arithmetic for another.

        NVVM unrolls a short loop whose counter indexes a local array, so each run has its own part of one.
        """
        return _UNROLLED if self.own_rows * self.columns // self.lanes_per_row <= _MOST_UNROLLED_SUMS else 1

    @property
    def _weights_shape(self) -> tuple[int, ...]:
        """The padding puts the weights that a warp stores at once in different banks."""
        return self.warps, self.warp_rows, self.step + self.lanes_per_row

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + self.height * self._weights_shape[-1] * float32.itemsize

    @script
    def score(self, scores: KernelTensor, q: KernelTensor, k: KernelTensor, lane: Integer) -> None:
        rows, keys = scores.shape
        terms = allocate((math.gcd(self.depth // 4, self._unrolled), keys, 4), float32)
        for first in range(0, self.depth, 4 * terms.shape[0]):
            for n in range(terms.shape[0]):
                for j in range(keys):
                    _load(terms[n, j], k, self.key(lane, j), first + 4 * n)
                for i in range(rows):
                    query = cuda.load_vector(q, (self.row(lane, i), first + 4 * n), float32)
                    for j in range(keys):
                        scores[i, j] = _dot(query, terms[n, j], scores[i, j])

    @script
    def room_for_weights(self, scores: KernelTensor, warp: Integer) -> KernelTensor:
        """A lane needs the weights of all the keys, so they go through shared memory."""
        return shared(self._weights_shape, float32)[warp]

    @script
    def pass_on(self, weights: KernelTensor, passed: KernelTensor, lane: Integer) -> None:
        for i in range(weights.shape[0]):
            for j in range(weights.shape[1]):
                passed[self.row(lane, i), self.key(lane, j)] = weights[i, j]

    @script
    def mix(self, sums: KernelTensor, weights: KernelTensor, v: KernelTensor, lane: Integer) -> None:
        rows, columns = sums.shape
        own = allocate((math.gcd(self.step // 4, self._unrolled), rows, 4), float32)
        for first in range(0, self.step, 4 * own.shape[0]):
            for key in range(4 * own.shape[0]):
                if key % 4 == 0:
                    for i in range(rows):
                        _load(own[key // 4, i], weights, self.row(lane, i), first + key)
                for run in range(columns // 4):
                    values = cuda.load_vector(v, (first + key, self.column(lane, run)), float32)
                    for i in range(rows):
                        for n in const_range(4):
                            sums[i, 4 * run + n] = fma(own[key // 4, i, key % 4], values[n], sums[i, 4 * run + n])


@script
def _load(into: KernelTensor, matrix: KernelTensor, row: Integer, column: Integer) -> None:
    into[0], into[1], into[2], into[3] = cuda.load_vector(matrix, (row, column), float32)


def _dot(a: Iterable[Expr], b: Iterable[Expr], total: Expr) -> Expr:
    for x, y in zip(a, b):
        total = fma(x, y, total)
    return total


@attrs.frozen
class TensorCores(Products):
    """The layout is that of `mma`, whose sums are laid out as its left operand is: the weights stay in registers."""

    partners = (1, 2)
    run = 2

    def row(self, lane: Integer, n: Integer) -> Integer:
        return (lane >> 2) + 8 * n

    def key(self, lane: Integer, n: Integer) -> Integer:
        return self.column(lane, n // 2) + n % 2

    def column(self, lane: Integer, n: Integer) -> Integer:
        return 2 * (lane & 3) + 8 * n

    @script
    def score(self, scores: KernelTensor, q: KernelTensor, k: KernelTensor, lane: Integer) -> None:
        left = allocate((self.own_rows // 2, 4), uint32)
        for d in range(0, self.depth, 16):
            for m in range(self.own_rows // 2):
                at = 16 * m + (lane & 15), d + (lane >> 1 & 8)
                left[m, 0], left[m, 1], left[m, 2], left[m, 3] = cuda.load_matrices(q, at)
            for n in range(self.step // 16):
                right = cuda.load_matrices(k, (16 * n + (lane & 7 | lane >> 1 & 8), d + (lane & 8)))
                self._multiply(scores, n, left, right)

    @script
    def room_for_weights(self, scores: KernelTensor, warp: Integer) -> KernelTensor:
        return allocate((self.step // 16, self.own_rows // 2, 4), uint32)

    @script
    def pass_on(self, weights: KernelTensor, passed: KernelTensor, lane: Integer) -> None:
        for part in range(self.step // 16):
            for m in range(self.own_rows // 2):
                for word in range(4):
                    i, j = 2 * m + word % 2, 4 * part + word // 2 * 2
                    passed[part, m, word] = cuda.pack(weights[i, j], weights[i, j + 1], self.dtype)

    @script
    def mix(self, sums: KernelTensor, weights: KernelTensor, v: KernelTensor, lane: Integer) -> None:
        for part in range(self.step // 16):
            for n in range(self.columns // 16):
                right = cuda.load_matrices(v, (16 * part + (lane & 15), 16 * n + (lane >> 1 & 8)), transposed=True)
                self._multiply(sums, n, weights[part], right)

    @script
    def _multiply(self, sums: KernelTensor, n: Size, left: KernelTensor, right: Sequence[Expr]) -> None:
        """Add to the `n`th sixteen columns of the warp's sums, for each sixteen of its rows."""
        for m in range(self.own_rows // 2):
            cuda.mma(_fragment(sums, m, 2 * n), left[m], right[:2], self.dtype)
            cuda.mma(_fragment(sums, m, 2 * n + 1), left[m], right[2:], self.dtype)


def _fragment(sums: KernelTensor, m: Size, n: Size) -> KernelTensor:
    return sums.view((4,), lambda at: (2 * m + at[0] // 2, 2 * n + at[0] % 2))


def products_for(dtype: DType, depth: Size, columns: Size, shared_bytes: int) -> Products:
    """The largest tiles that fit. Taller ones would leave too few blocks for a model with few heads."""
    assert isinstance(depth, int) and isinstance(columns, int), "the lengths of a head must be known"
    choices: list[Products]
    if dtype is float32:
        padded = rounded_up(depth, 8), rounded_up(columns, 32)
        choices = [MultiplyAdds(dtype, *padded, warps, step, 4) for warps, step in ((4, 32), (4, 16), (3, 16))]
    else:
        padded = rounded_up(depth, 16), rounded_up(columns, 16)
        choices = [TensorCores(dtype, *padded, 4, step, 2) for step in (64, 32)]
    return next(each for each in choices if each.shared_bytes <= shared_bytes)
