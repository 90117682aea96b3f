"""What the kernels share: their operands, the way into shared memory, and the parts of an online softmax.

An online softmax keeps, for the keys that it has seen, their highest score (the *peak*), the *total* of their weights
relative to that, and the *sums* of their values times those weights. A higher peak fades what was there before.
"""

import math
from typing import Any

import attrs
import numpy as np

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.gpu import shared
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import Tensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, float32, uint16
from dynvm.ir.exprs import Expr, Load
from dynvm.ir.sizes import Shape, Size, Symbol, ceildiv
from dynvm.tuning.attention_pattern import Attending
from dynvm.tuning.matrices import transposed

# The peak of no keys. Were it -inf, a hidden key's weight would be NaN until the first visible key is seen.
NO_PEAK = float(np.finfo(np.float32).min)


@attrs.frozen
class AttendingOnCuda(Attending):
    stored: DType  # of q, k and v, and of any further input that is narrow
    is_split: Size  # the condition under which the keys are shared out among blocks

    def operands(self, inputs: Any, head: Shape) -> Any:
        """For one head: q, k and v with a row for each query or key, and the further inputs as the steps take them."""
        q, k, v, *others = (x[head] for x in self.broadcast(*inputs))
        return q, transposed(k), v, tuple(self._widened(x) if x.dtype is uint16 else x for x in others)

    def _widened(self, x: Tensor) -> Tensor:
        return Tensor(x.shape, float32, lambda *at: self.wide(x[at]))

    def wide(self, element: Expr) -> Expr:
        return element if self.stored is float32 else cuda.widen(element, self.stored)


def rounded_up(count: Any, multiple: int) -> Any:
    return ceildiv(count, multiple) * multiple


def per_vector(dtype: DType) -> int:
    return cuda.VECTOR_BYTES // dtype.itemsize


def tile_bytes(height: int, width: int, dtype: DType) -> int:
    return height * (width + per_vector(dtype)) * dtype.itemsize


@script
def shared_tile(height: int, width: int, dtype: DType) -> Any:
    """A matrix whose rows are an even number of vectors. One more between them puts neighbours in different banks."""
    return _without_padding(shared((height, width + per_vector(dtype)), dtype), width)


def _without_padding(room: Tensor, width: int) -> Tensor:
    return room.view((room.shape[0], width), lambda at: at)


@script
def start_fetch(tile: Any, source: Any, first: Any, thread: Any, threads: int) -> None:
    """Start to fill `tile` with the rows of `source` from `first` on, and with zeros beyond its edges."""
    (height, width), (rows, columns), run = tile.shape, source.shape, per_vector(tile.dtype)
    if cuda.lies_in_runs(source, run) and cuda.is_aligned(source):
        vectors = width // run
        for turn in range(ceildiv(height * vectors, threads)):
            place = turn * threads + thread
            row, column = place // vectors, place % vectors * run
            if place < height * vectors:
                wanted = row < rows - first and (width == columns or column < columns)
                cuda.start_copy(tile, (row, column), source, (first + row, column), wanted)
    else:
        for place in range(thread, height * width, threads):
            row, column = _nth_in_memory(place, tile, source)
            tile[row, column] = source[first + row, column] if first + row < rows and column < columns else 0
    cuda.commit_copies()


def _nth_in_memory(place: Size, tile: Tensor, source: Tensor) -> Shape:
    """The tile's elements in an order that makes neighbouring threads read neighbours in `source`."""
    (height, width), column = tile.shape, Symbol("column")
    element = source[Symbol("row"), column]
    position = exprs.size_of(element.args[1]) if isinstance(element, Load) else None
    if position is not None and column in getattr(position - column, "symbols", ()):
        return place % height, place // height
    return place // width, place % width


def weight(score: Any, peak: Any) -> Expr:
    """`exp(score - peak)`. The subtraction comes first, since a mask's lowest float would overflow in the product."""
    return cuda.fast_exp2((score - peak) * math.log2(math.e))


def higher(peak: Any, score: Any) -> Expr:
    """This passes over a NaN, which reaches the result through its weight."""
    return exprs.op("larger", peak, score)


def normalised(sums: Expr, total: Expr, inverse: Expr, keys: Size, drops_nan: bool) -> Expr:
    """A total of 0 means that every key is hidden. Their weights are then 0 / 0, unless there are none."""
    if drops_nan:
        return exprs.select(total != total, 0.0, sums * exprs.select(total == 0, 0.0, inverse))
    return sums * exprs.select(exprs.as_expr(keys) == 0, 0.0, inverse)


@script
def store_run(out: Any, row: Any, column: Any, values: Any, dtype: DType) -> None:
    """Store those of 2 or 4 neighbouring float32s that are within the matrix `out`, rounded to `dtype`."""
    if not cuda.lies_in_runs(out, len(values)):
        for offset, value in enumerate(values):
            if column + offset < out.shape[1]:
                out[row, column + offset] = value if dtype is float32 else cuda.narrow(value, dtype)
    elif column < out.shape[1]:
        pairs = zip(values[::2], values[1::2])
        words = values if dtype is float32 else tuple(cuda.pack(a, b, dtype) for a, b in pairs)
        cuda.store_vector(out, (row, column), words)
