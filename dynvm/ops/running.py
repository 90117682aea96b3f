"""Running sums, products and extremes."""

import math
from typing import ClassVar

import attrs

from dynvm.hybrid.intrinsics import cast, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ir.summing import BLOCK, carry
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.axes import around, checked_axes
from dynvm.ops.builder import Tensor, apply, constant, only_element, scalar
from dynvm.ops.looping import FOREVER, Step, loop
from dynvm.ops.operands import widened
from dynvm.ops.padding import pad
from dynvm.ops.primitive import Access, ScriptOp, axis_of, common_dtype, operator
from dynvm.shape_funcs.common import with_axis
from dynvm.shape_funcs.symbolic import Operand


@attrs.frozen
class Running(ScriptOp):
    """Running totals along `axis`. An `exclusive` total leaves out its own element."""

    combine: ClassVar[str]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype(self.title.replace("_", ""), *inputs, kinds=ew.NUMBERS)

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    @script
    def scan_line(self, terms: KernelTensor, totals: KernelTensor, i: Size, j: Size) -> None:
        length = terms.shape[1]
        total = cast(0 if self.combine == "add" else 1, terms.dtype)
        for step in range(length):
            at = length - 1 - step if self.reverse else step
            before = total
            total = total + terms[i, at, j] if self.combine == "add" else total * terms[i, at, j]
            totals[i, at, j] = before if self.exclusive else total

    @script
    def sum_line_in_blocks(self, terms: KernelTensor, totals: KernelTensor, i: Size, j: Size) -> None:
        """Terms join a `recent` sum, which each block carries over into the `kept` one, so that errors stay small."""
        length = terms.shape[1]
        kept = cast(0, terms.dtype)
        recent = cast(0, terms.dtype)
        for first in range(0, length, BLOCK):
            if first > 0:
                kept, recent = carry(kept, recent)
            for step in range(first, min(first + BLOCK, length)):
                at = length - 1 - step if self.reverse else step
                before = recent
                recent = recent + terms[i, at, j]
                totals[i, at, j] = kept + (before if self.exclusive else recent)

    @script
    def kernel(self, x: KernelTensor, out: KernelTensor) -> None:
        outer = product(x.shape[: self.axis])
        length = x.shape[self.axis]
        inner = product(x.shape[self.axis + 1 :])
        terms = x.reshape(outer, length, inner)
        totals = out.reshape(outer, length, inner)
        # The cost is an estimate: a cycle for four neighbouring lines, and the latency of an addition at each step.
        for i in parallel(outer, cost=length * (inner // 4 + 3)):
            if self.combine == "add" and x.dtype.is_float and length > BLOCK:
                for j in vectorize(inner):
                    self.sum_line_in_blocks(terms, totals, i, j)
            else:
                for j in vectorize(inner):
                    self.scan_line(terms, totals, i, j)


@operator
class CumSum(Running):
    combine = "add"


@operator
class CumProd(Running):
    combine = "mul"


@operator
class RunningPeak(ScriptOp):
    """Where along `axis` the largest or smallest element so far is. The later of equals wins, as does NaN."""

    axis: int
    largest: bool = True

    def dtype(self, *inputs: HasDType) -> DType:
        common_dtype(self.title, *inputs, kinds=ew.NUMBERS)
        return int64

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape

    @script
    def kernel(self, x: KernelTensor, out: KernelTensor) -> None:
        if out.size == 0:
            return
        outer = product(x.shape[: self.axis])
        length = x.shape[self.axis]
        inner = product(x.shape[self.axis + 1 :])
        values = x.reshape(outer, length, inner)
        places = out.reshape(outer, length, inner)
        for line in parallel(outer * inner, cost=3 * length):
            i, j = line // inner, line % inner
            peak = values[i, 0, j]
            place = 0
            for at in range(length):
                value = values[i, at, j]
                wins = (value != value) | (value >= peak if self.largest else value <= peak)
                peak = value if wins else peak
                place = at if wins else place
                places[i, at, j] = place


def running_total(scan: type[Running], x: Tensor, axis: Size, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """`CumSum` or `CumProd` along an axis that need not be constant."""
    (axis,) = checked_axes((axis,), x.ndim)
    if isinstance(axis, int):
        return apply(scan(axis, exclusive, reverse), x)
    lines = views.with_shape(x, around(x.shape, axis))
    return views.with_shape(apply(scan(1, exclusive, reverse), lines), x.shape)


def log_cum_sum_exp(x: Tensor, axis: int) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow.

    Each round doubles how far back the sums reach, so rounding errors grow only with the logarithm of the length.
    """
    axis = axis_of(axis, x.ndim)
    length = x.shape[axis]
    unpadded = (0,) * x.ndim

    def doubling(_: Size, state: list[Tensor]) -> Step:
        sums = state[0]
        reach = sizes.minimum(sizes.maximum(only_element(state[1]), 0), length)
        log_of_zero = constant(-math.inf, sums.dtype)
        head = views.narrow(sums, axis, 0, length - reach)
        earlier = pad(head, with_axis(unpadded, axis, reach), unpadded, value=log_of_zero)
        high = ew.maximum(sums, earlier)
        low = ew.minimum(sums, earlier)
        gap = ew.where(ew.equal(high, low), 0, ew.subtract(low, high))  # Equal infinities would give NaN.
        return Step([ew.add(high, ew.softplus(gap)), scalar(2 * reach)], again=sizes.less(2 * reach, length))

    return ew.cast(loop(FOREVER, [*widened(x), scalar(1)], doubling).state[0], x.dtype)
