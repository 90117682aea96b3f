"""What the kernels share: their attributes, and the parts of an online softmax.

An online softmax keeps, for the keys that it has seen, their highest score (the *peak*), the *total* of their weights
relative to that, and the *sums* of their values times those weights. A higher peak fades what was there before.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import DType, float32
from dynvm.ir.exprs import Expr, Integer, Scalar, as_expr
from dynvm.ir.sizes import Size
from dynvm.ops.primitive import operator
from dynvm.targets.attention import AttentionKernel
from dynvm.targets.cuda.attention.memory import rebased
from dynvm.targets.gpu.long_sums import put_aside
from dynvm.targets.matrices import transposed

# The peak of no keys. Were it -inf, a hidden key's weight would be NaN until the first visible key is seen.
NO_PEAK = float(np.finfo(np.float32).min)


HeadOperands: TypeAlias = tuple[KernelTensor, KernelTensor, KernelTensor, Sequence[KernelTensor]]


@operator
class CudaAttention(AttentionKernel):
    is_split: Size  # the condition under which the keys are shared out among blocks
    runs_on_host = False

    @property
    def stored(self) -> DType:
        """The dtype of q, k and v."""
        return self.input_dtypes[0]

    @script
    def operands(self, inputs: Sequence[KernelTensor], head: Sequence[Integer]) -> HeadOperands:
        """For one head: q, k and v with a row for each query or key, and the further inputs."""
        q, k, v, *others = (rebased(x[*head]) for x in self.broadcast(*inputs))
        return q, transposed(k), v, others

    def widened(self, element: Expr, dtype: DType) -> Expr:
        return cuda.widen(element, dtype) if dtype.is_narrow else element


def weight(score: Expr, peak: Expr) -> Expr:
    """`exp(score - peak)`. The subtraction comes first, since a mask's lowest float would overflow in the product."""
    return cuda.fast_exp2((score - peak) * math.log2(math.e))


def higher(peak: Expr, score: Expr) -> Expr:
    """This passes over a NaN, which reaches the result through its weight."""
    return exprs.op("larger", peak, score)


@script
def room_for_states(queries: int, sums: int) -> KernelTensor:
    """For each query, the room that `put_state_aside` needs for so many `sums`, the total and the peak."""
    return allocate((queries, 2, sums + 2), float32)


@script
def put_state_aside(
    room: KernelTensor, peak: Expr, total: Expr, sums: KernelTensor, is_first: Scalar, is_last: Scalar
) -> Expr:
    """End a block of keys, as `put_aside` does. `sums` are changed in place, and the new total is given."""
    count = sums.shape[0]
    fade = weight(room[1, count + 1], peak)
    room[0, count], room[1, count + 1] = total, peak
    for n in range(count):
        room[0, n] = sums[n]
    put_aside(room, count + 1, is_first, is_last, fade)
    for n in range(count):
        sums[n] = room[0, n]
    return room[0, count]


def normalised(sums: Expr, total: Expr, inverse: Expr, keys: Size, drops_nan: bool) -> Expr:
    """A total of 0 means that every key is hidden. Their weights are then 0 / 0, unless there are none."""
    if drops_nan:
        return exprs.select(total != total, 0.0, sums * exprs.select(total == 0, 0.0, inverse))
    return sums * exprs.select(as_expr(keys) == 0, 0.0, inverse)
