"""Products in which each row has its own choice among several matrices, as in a mixture of experts."""

from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, views
from dynvm.ops.builder import Tensor, apply, only_element, require, scalar
from dynvm.ops.compaction import argwhere
from dynvm.ops.composite import CompositeOp
from dynvm.ops.creation import full, positions
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import bounded, ranked, shaped, widened
from dynvm.ops.padding import pad
from dynvm.ops.primitive import common_dtype, operator
from dynvm.ops.reductions import reduce
from dynvm.shape_funcs.symbolic import Operand


@operator
class GroupedMatMul(CompositeOp):
    """Row `i` is `x[i] @ weights[groups[i]]`, or zeros if there is no such matrix.

    Its decomposition has sizes that depend on the data, so `expand_grouped_products` comes before all other passes.
    """

    def dtype(self, *inputs: HasDType) -> DType:
        x, weights, groups = inputs
        common_dtype("the groups of a product", groups, kinds="int")
        return common_dtype("a grouped product", x, weights, kinds=ew.NUMBERS)

    def flops(self, out: TensorType, *inputs: TensorType) -> Size:
        return 2 * out.size * inputs[0].shape[-1]

    @script
    def shape(self, x: Operand, weights: Operand, groups: Operand) -> Shape:
        assert x.shape[1] == weights.shape[1], f"cannot multiply the rows {x.shape} by the matrices {weights.shape}"
        assert x.shape[:1] == groups.shape, f"the rows {x.shape} and their groups {groups.shape} differ in number"
        return x.shape[0], weights.shape[2]

    def decompose(self, x: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
        """One product for each matrix, of the rows that chose it."""

        def one_group(group: Size, state: list[Tensor]) -> Step:
            places = argwhere(ew.equal(ew.cast(groups, int64), scalar(group)))
            rows = indexing.take(x, views.squeeze(places, [1]), 0)
            return Step([indexing.scatter_nd(state[0], places, matmul(rows, views.pick(weights, 0, group)))])

        count, _, width = weights.shape
        shape = (x.shape[0], width)
        (y,) = loop(count, [full(shape, 0, x.dtype)], one_group).state
        return views.with_shape(y, shape)


def grouped_matmul(
    x: Tensor, weights: Tensor, chosen: Tensor, bias: Tensor | None = None, transposed: bool = False
) -> Tensor:
    """Each row of `x[tokens, depth]` times its matrices, `chosen[tokens, picks]`.

    `weights` is `[groups, depth, width]`, or if `transposed` `[groups, width, depth]`, and the result is
    `[tokens, picks, width]`.
    """
    wide, weights, bias = widened(x, weights, bias)
    tokens, depth = ranked(x, "the input", 2)
    groups = ranked(weights, "the weights", 3)[0]
    if transposed:
        weights = views.transpose(shaped(weights, "the weights", groups, None, depth), (0, 2, 1))
    else:
        weights = shaped(weights, "the weights", groups, depth, None)
    width = weights.shape[2]
    picks = shaped(chosen, "group_indices", tokens, None).shape[1]
    choices = views.with_shape(bounded(chosen, "group_indices", groups - 1), (tokens * picks,))
    y = apply(GroupedMatMul(), wide if picks == 1 else views.repeat(wide, picks, 0), weights, choices)
    if bias is not None:
        y = ew.add(y, indexing.take(shaped(bias, "the bias", groups, width), choices, 0))
    return ew.cast(views.with_shape(y, (tokens, picks, width)), x.dtype)


def segmented_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows of `x[rows, depth]` times its own matrix of `weights[groups, depth, width]`.

    `ends[groups]` has the row before which each run ends. The rows after the last run give zeros.
    """
    rows, depth = ranked(x, "the input", 2)
    groups = shaped(weights, "the weights", None, depth, None).shape[0]
    ends = ew.cast(shaped(ends, "the offsets", groups), int64)
    starts = views.narrow(pad(ends, [1], [0]), 0, 0, groups)
    is_run = ew.bit_and(ew.less_equal(starts, ends), ew.less_equal(ends, scalar(rows)))
    faults = only_element(reduce("add", ew.cast(ew.bit_not(is_run), int64), [0]))
    require(sizes.equal(faults, 0), "the offsets must rise from 0, within the ", rows, " rows")
    has_ended = ew.less_equal(views.unsqueeze(ends, [1]), positions((groups, rows), 1))
    return apply(GroupedMatMul(), x, weights, reduce("add", ew.cast(has_ended, int64), [0], keep=False))
