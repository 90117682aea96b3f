"""Writing new keys or values into a cache.

`append` gives the cache after a step, its *present*, from the cache before it, its *past*. It is a pure function like
any other: it builds a `Concat` where the new rows go at the end, and an `Append` where each sequence has its own
position. An operator that keeps a cache need do no more than build its present so, straight from the past that it was
given, and read the cache only from that present. Where the past and the present are a model's state, the compiler
then writes the new rows in place, and the readers get a `Window` of a longer buffer.
"""

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.graph import TensorType
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, views
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.creation import positions
from dynvm.ops.operands import bounded, shaped
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, common_dtype, operator
from dynvm.shape_funcs.common import with_axis
from dynvm.shape_funcs.symbolic import Operand


@operator
class Append(FormulaOp):
    """`past`, filled up with zeros to `length` along `axis`, and then with `new` written from each of `starts`.

    Axis 0 is the batch, and `starts` has an int64 for each sequence. A row that would fall outside is left out.
    """

    axis: int
    length: Size
    takes_narrow = True

    def dtype(self, *inputs: HasDType) -> DType:
        return common_dtype("a cache", *inputs[:2])

    @script
    def shape(self, past: Operand, new: Operand, starts: Operand) -> Shape:
        for axis, (a, b) in enumerate(zip(past.shape, new.shape)):
            assert axis == self.axis or a == b, f"the cache is {past.shape}, so it cannot take rows of {new.shape}"
        assert starts.shape == past.shape[:1], f"the cache {past.shape} needs a start for each sequence"
        assert past.shape[self.axis] <= self.length, f"the cache {past.shape} is longer than {self.length} already"
        return with_axis(past.shape, self.axis, self.length)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.REPEATED if position == 2 else Access.ONCE

    def compute(self, out: TensorType, past: KernelTensor, new: KernelTensor, starts: KernelTensor) -> ElementAt:
        def old_element(index: Shape) -> exprs.Expr:
            is_old = sizes.less(index[self.axis], past.shape[self.axis])
            return exprs.choose(is_old, lambda: past[index], lambda: exprs.cast(0, past.dtype))

        def element(*index: Size) -> exprs.Expr:
            row = exprs.as_expr(index[self.axis]) - starts[index[0]]
            place = (*index[: self.axis], row, *index[self.axis + 1 :])
            is_new = exprs.in_range(row, new.shape[self.axis])
            return exprs.choose(is_new, lambda: new[place], lambda: old_element(index))

        return element


def append(past: Tensor, new: Tensor, axis: int, starts: Tensor | None = None, length: Size | None = None) -> Tensor:
    """`past` with the rows of `new`, which go at its end unless `starts` gives each sequence's position.

    With `starts`, the result has `length` rows: by default as many as `past`, as a buffer that is shared between the
    past and the present has, and never fewer. The caller checks that the rows fit.
    """
    if starts is None:
        return views.concat([past, new], axis)
    return apply(Append(axis, past.shape[axis] if length is None else length), past, new, ew.cast(starts, int64))


def write_to_cache(cache: Tensor, update: Tensor, starts: Tensor | None, axis: int, circular: bool) -> Tensor:
    """`cache` with `update` written along `axis`, from each sequence's entry of `starts`. Axis 0 is the batch."""
    batch, *between = cache.shape[:axis]
    room = cache.shape[axis]
    after = cache.shape[axis + 1 :]
    update = shaped(update, "update", batch, *between, None, *after)
    length = update.shape[axis]
    require(sizes.less_equal(length, room), "the update ", update.shape, " is longer than the cache ", cache.shape)

    heads = sizes.product(between)
    places = positions((batch, heads, length, 1), 2)
    if starts:
        starts = shaped(starts, "write_indices", batch)
        starts = ew.cast(starts, int64) if circular else bounded(starts, "write_indices", room - length)
        places = ew.add(views.unsqueeze(starts, [1, 2, 3]), places)
        if circular:
            places = ew.modulo(places, scalar(sizes.maximum(room, 1)))

    # Seen as a matrix, the cache has `room` rows for each head of each sequence.
    width = sizes.product(after)
    head_numbers = views.with_shape(positions((batch * heads,), 0), (batch, heads, 1, 1))
    row_numbers = ew.add(ew.multiply(head_numbers, scalar(room)), places)
    rows = views.with_shape(cache, (batch * heads * room, width))
    new_rows = views.with_shape(update, (batch, heads, length, width))
    return views.with_shape(apply(indexing.ScatterND(1), rows, row_numbers, new_rows), cache.shape)
