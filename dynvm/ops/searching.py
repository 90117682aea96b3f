"""Binary search in sorted rows, and counting small integers."""

from dynvm.hybrid.intrinsics import parallel
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import MAX_DIM, Shape, Size
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, only_element
from dynvm.ops.creation import full
from dynvm.ops.elementwise import NUMBERS
from dynvm.ops.indexing import scatter_along
from dynvm.ops.operands import bounded, checked_count
from dynvm.ops.primitive import Access, ScriptOp, common_dtype, operator
from dynvm.ops.reductions import reduce
from dynvm.ops.running import CumSum
from dynvm.shape_funcs.symbolic import Operand


@operator
class SearchSorted(ScriptOp):
    """Where each of `values` belongs in its row of rising `keys`: before equal keys, or after them if `right`.

    All but the last axis of `keys` are the first axes of `values`. NaN belongs at the end.
    """

    right: bool = False

    def dtype(self, *inputs: HasDType) -> DType:
        common_dtype("searchsorted", *inputs, kinds=NUMBERS)
        return int64

    @script
    def shape(self, keys: Operand, values: Operand) -> Shape:
        assert keys.ndim > 0 and keys.shape[:-1] == values.shape[: keys.ndim - 1], (
            f"the sorted rows {keys.shape} and the values {values.shape} differ in their first axes"
        )
        return values.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.REPEATED if position == 0 else Access.ONCE

    @script
    def kernel(self, keys: KernelTensor, values: KernelTensor, out: KernelTensor) -> None:
        for position in parallel(out.size, cost=100):
            at = unravel(position, out.shape)
            value = values[at]
            low: Size = 0
            high = keys.shape[-1]
            while low < high:
                middle = (low + high) >> 1
                key = keys[*at[: keys.ndim - 1], middle]
                is_earlier = key > value if self.right else key >= value
                low = low if is_earlier else middle + 1
                high = middle if is_earlier else high
            out[at] = low


def bin_count(x: Tensor, weights: Tensor, least_length: Size = 0) -> Tensor:
    """For each integer from 0 to the largest in the vector `x`, the sum of the `weights` in the places that hold it."""
    bins = bounded(x, "what is counted", MAX_DIM - 1)
    largest = only_element(reduce("max", bins, [0]))
    length = checked_count(sizes.maximum(largest + 1, least_length, 0), "the number of bins")
    return scatter_along(full([length], 0, weights.dtype), bins, weights, 0, "add")


def repeated_positions(counts: Tensor) -> Tensor:
    """0 as often as `counts[0]` says, then 1 as often as `counts[1]` says, and so on.

    Each is the number of runs that have ended by its place.
    """
    counts = bounded(counts, "the number of repeats", MAX_DIM)
    total = checked_count(only_element(reduce("add", counts, [0])), "the sum of the repeats")
    ends = apply(CumSum(0), counts)
    ended_here = scatter_along(full([total + 1], 0, int64), ends, full(ends.shape, 1, int64), 0, "add")
    return apply(CumSum(0), views.narrow(ended_here, 0, 0, total))
