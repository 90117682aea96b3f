"""Gather and scatter. Every index is checked, and but for `Lookup` a negative one counts from the end."""

from collections.abc import Callable, Sequence
from functools import partial

from dynvm.errors import ModelError
from dynvm.hybrid.intrinsics import const_range, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, float64, int64, uint64
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import unravel
from dynvm.ir.sizes import Shape, Size, product
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, apply, require
from dynvm.ops.conditions import checked_position
from dynvm.ops.creation import full, positions
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, ScriptOp, axis_of, common_dtype, operator
from dynvm.ops.views import narrow, with_shape
from dynvm.shape_funcs.common import broadcast_shapes, with_axis
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import broadcast_to, checked, checked_index


class Indexed(Primitive):
    """An operator whose inputs are data, indices, and perhaps updates."""

    def addressed_axes(self) -> range:
        """The axes of the data on which the indices give the position."""
        raise NotImplementedError

    def dtype(self, *inputs: HasDType) -> DType:
        data, indices, *updates = inputs
        if indices.dtype.kind != "int" or indices.dtype.is_narrow:
            raise ModelError(f"indices must be signed integers, not {indices.dtype}")
        return common_dtype(self.title, data, *updates)


class Gather(Indexed, FormulaOp):
    takes_narrow = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        """Data is worth computing only where it is picked, if no more is picked than there is."""
        return Access.ONCE if sizes.provably_le(out.size, inputs[position].size) else Access.REPEATED


def _picked(x: KernelTensor, before: Shape, given: Sequence[exprs.Expr], after: Shape) -> exprs.Expr:
    """The element of `x` at an index whose middle part comes from data."""
    middle = list(map(checked_index, given, x.shape[len(before) :]))
    element = x[*before, *middle, *after]
    # A formula such as a constant may ignore an index, which would drop the check with it.
    used = set(exprs.walk([element]))
    for at, raw, size in zip(middle, given, x.shape[len(before) :]):
        if isinstance(at, exprs.Guard) and at not in used:
            element = checked(at.args[0], element, "index ", raw, " is out of range for an axis of size ", size)
    return element


@operator
class Take(Gather):
    """Pick entries along `axis`."""

    axis: int

    def addressed_axes(self) -> range:
        return range(self.axis, self.axis + 1)

    @script
    def shape(self, x: Operand, indices: Operand) -> Shape:
        return x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :]

    def compute(self, out: TensorType, x: KernelTensor, indices: KernelTensor) -> ElementAt:
        def element(*index: Size) -> exprs.Expr:
            end = self.axis + indices.ndim
            return _picked(x, index[: self.axis], [indices[index[self.axis : end]]], index[end:])

        return element


@script
def _along_axis(x: Operand, indices: Operand, axis: int) -> None:
    assert x.ndim == indices.ndim, f"the data {x.shape} and the indices {indices.shape} differ in rank"
    for other, (have, want) in enumerate(zip(x.shape, indices.shape)):
        assert other == axis or want <= have, f"the indices {indices.shape} exceed the data {x.shape} on axis {other}"


@operator
class TakeAlong(Gather):
    """Each element is the data's at the same index, but for `axis`, where `indices` says which."""

    axis: int

    def addressed_axes(self) -> range:
        return range(self.axis, self.axis + 1)

    @script
    def shape(self, x: Operand, indices: Operand) -> Shape:
        _along_axis(x, indices, self.axis)
        return indices.shape

    def compute(self, out: TensorType, x: KernelTensor, indices: KernelTensor) -> ElementAt:
        return lambda *index: _picked(x, index[: self.axis], [indices[index]], index[self.axis + 1 :])


@operator
class GatherND(Gather):
    """The last axis of `indices`, of size `depth`, addresses the axes that follow the `batch` shared ones."""

    depth: int
    batch: int = 0

    def addressed_axes(self) -> range:
        return range(self.batch, self.batch + self.depth)

    @script
    def shape(self, x: Operand, indices: Operand) -> Shape:
        assert self.batch < indices.ndim and self.batch + self.depth <= x.ndim, (
            f"the indices {indices.shape} address more axes than the data {x.shape} has"
        )
        assert x.shape[: self.batch] == indices.shape[: self.batch], (
            f"the data {x.shape} and the indices {indices.shape} differ in their batch axes"
        )
        return indices.shape[:-1] + x.shape[self.batch + self.depth :]

    def compute(self, out: TensorType, x: KernelTensor, indices: KernelTensor) -> ElementAt:
        def element(*index: Size) -> exprs.Expr:
            row = index[: indices.ndim - 1]
            rest = index[indices.ndim - 1 :]
            return _picked(x, row[: self.batch], [indices[*row, d] for d in range(self.depth)], rest)

        return element


def in_range(at: exprs.Expr, size: Size) -> exprs.Expr:
    """An index that comes from data and may not be negative, with its check."""
    return checked((at >= 0) & (at < size), at, "index ", at, " is out of range for an axis of size ", size)


@operator
class Lookup(FormulaOp):
    """NumPy's `x[i, j, ...]`, with indices for every axis that broadcast against each other. None may be negative."""

    def dtype(self, *inputs: HasDType) -> DType:
        common_dtype("indexing", *inputs[1:], kinds="int")
        return inputs[0].dtype

    @script
    def shape(self, x: Operand, *indices: Operand) -> Shape:
        return broadcast_shapes(*(each.shape for each in indices))

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED if position == 0 else Access.ELEMENTWISE

    def compute(self, out: TensorType, x: KernelTensor, *indices: KernelTensor) -> ElementAt:
        stretched = [broadcast_to(each, out.shape) for each in indices]
        return lambda *index: x[tuple(in_range(each[index], size) for each, size in zip(stretched, x.shape))]


class Scatter(Indexed, ScriptOp):
    """Updates are applied in order. `combine` is an associative operation, or "set"."""

    combine: str
    updates_first = True

    @property
    def takes_narrow(self) -> bool:
        return self.combine == "set"

    def inverse(self) -> Gather:
        """The operator that reads the places that this one writes."""
        raise NotImplementedError

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED if position == 0 else Access.ONCE


def _combined(combine: str, old: exprs.Expr, new: exprs.Expr) -> exprs.Expr:
    return new if combine == "set" else exprs.cast(exprs.op(combine, old, new), old.dtype)


@operator
class ScatterND(Scatter):
    """The inverse of `GatherND`."""

    depth: int
    combine: str = "set"

    def addressed_axes(self) -> range:
        return range(self.depth)

    def inverse(self) -> Gather:
        return GatherND(self.depth)

    @script
    def shape(self, x: Operand, indices: Operand, updates: Operand) -> Shape:
        assert self.depth <= x.ndim, f"the indices {indices.shape} address more axes than the data {x.shape} has"
        expected = indices.shape[:-1] + x.shape[self.depth :]
        assert updates.shape == expected, f"the updates are {updates.shape}, but these indices need {expected}"
        return x.shape

    @script
    def kernel(self, x: KernelTensor, indices: KernelTensor, updates: KernelTensor, out: KernelTensor) -> None:
        self.update_columns(indices, updates, out, 0, product(x.shape[self.depth :]))

    @script
    def update_columns(
        self, indices: KernelTensor, updates: KernelTensor, out: KernelTensor, first: Size, columns: Size
    ) -> None:
        """Apply each update to so many `columns` of its row, from `first` on."""
        count = product(indices.shape[:-1])
        width = product(out.shape[self.depth :])
        addresses = indices.reshape(count, self.depth)
        rows = updates.reshape(count, width)
        targets = out.reshape(*out.shape[: self.depth], width)
        for i in range(count):
            at = tuple(checked_index(addresses[i, d], out.shape[d]) for d in const_range(self.depth))
            for j in vectorize(columns):
                targets[*at, first + j] = _combined(self.combine, targets[*at, first + j], rows[i, first + j])


@operator
class ScatterAlong(Scatter):
    """The inverse of `TakeAlong`."""

    axis: int
    combine: str = "set"

    def addressed_axes(self) -> range:
        return range(self.axis, self.axis + 1)

    def inverse(self) -> Gather:
        return TakeAlong(self.axis)

    def permuted(self, order: tuple[int, ...]) -> Primitive | None:
        """Updates that meet differ only in their position along `axis`, so they keep their order."""
        return ScatterAlong(order.index(self.axis), self.combine)

    @script
    def shape(self, x: Operand, indices: Operand, updates: Operand) -> Shape:
        _along_axis(x, indices, self.axis)
        assert updates.shape == indices.shape, f"the updates {updates.shape} and the indices {indices.shape} differ"
        return x.shape

    @script
    def kernel(self, x: KernelTensor, indices: KernelTensor, updates: KernelTensor, out: KernelTensor) -> None:
        for row in range(product(indices.shape[:-1])):
            for j in range(indices.shape[-1]):
                source = (*unravel(row, indices.shape[:-1]), j)
                at = with_axis(source, self.axis, checked_index(indices[source], x.shape[self.axis]))
                out[at] = _combined(self.combine, out[at], updates[source])


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if (known := indices.known) is None or len(known) != 1 or indices.dtype.kind != "int":
        return apply(Take(axis), x, indices)
    # One index that is already in a register needs no kernel.
    shape = x.shape
    picked = narrow(x, axis, checked_position(known[0], shape[axis]), 1)
    return with_shape(picked, shape[:axis] + indices.shape + shape[axis + 1 :])


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return apply(TakeAlong(axis_of(axis, x.ndim)), x, indices)


def gather_nd(x: Tensor, indices: Tensor, depth: int, batch: int = 0) -> Tensor:
    """The last axis of `indices` is known to have the size `depth`."""
    return apply(GatherND(depth, batch), x, with_shape(indices, (*indices.shape[:-1], depth)))


def scatter_along(x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str = "set") -> Tensor:
    """`combine` is "set", "add", "mul", "min", "max" or "mean"."""
    return _scatter(partial(ScatterAlong, axis_of(axis, x.ndim)), combine, x, indices, updates)


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, combine: str = "set") -> Tensor:
    """The last axis of `indices` addresses the first axes of `x`. `combine` is as for `scatter_along`."""
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        depth = max(x.ndim + indices.ndim - 1 - updates.ndim, 0)  # the only one that fits the ranks
        fits = sizes.equal(indices.shape[-1], depth)
        require(
            fits, "the indices ", indices.shape, " do not fit the data ", x.shape, " and the updates ", updates.shape
        )
        indices = with_shape(indices, (*indices.shape[:-1], depth))
    return _scatter(partial(ScatterND, depth), combine, x, indices, updates)


def _scatter(op_for: Callable[[str], Scatter], combine: str, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if combine == "mean":
        return _scatter_mean(op_for("add"), x, indices, updates)
    return apply(op_for(combine), x, indices, updates)


def _scatter_mean(adding: Scatter, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The mean of each element and the updates that `adding` sends to it. Integers round down."""
    dtype = common_dtype("the mean of a scatter", x, updates, kinds=ew.NUMBERS)
    wide = {"float": float64, "int": int64, "uint": uint64}[dtype.kind]

    def total(own: Tensor, sent: Tensor) -> Tensor:
        return apply(adding, own, indices, sent)

    x = ew.cast(x, wide)
    updates = ew.cast(updates, wide)
    counts = total(full(x.shape, 1, wide), full(updates.shape, 1, wide))
    if dtype.is_float:
        return ew.cast(ew.divide(total(x, updates), counts), dtype)
    # Quotients and remainders are summed apart, since the terms' own sum could overflow.
    update_counts = apply(adding.inverse(), counts, indices)
    quotients = total(ew.divide(x, counts), ew.divide(updates, update_counts))
    remainders = total(ew.remainder(x, counts), ew.remainder(updates, update_counts))
    carried = ew.divide(ew.subtract(remainders, ew.modulo(remainders, counts)), counts)
    return ew.cast(ew.add(quotients, carried), dtype)


def reverse_prefixes(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    """For each entry `i` along `batch_axis`, reverse the first `lengths[i]` entries along `time_axis`."""
    fits = sizes.equal(lengths.size, x.shape[batch_axis]) if x.ndim >= 2 else 0
    require(fits, "the lengths ", lengths.shape, f" do not fit axis {batch_axis} of ", x.shape)
    indices = [positions(x.shape, axis) for axis in range(x.ndim)]
    time = indices[time_axis]
    lengths = with_shape(lengths, indices[batch_axis].shape)
    # A negative length must not count as one that leaves all in place: its index is then out of range, and fails.
    stays = ew.bit_and(ew.less_equal(0, lengths), ew.less_equal(lengths, time))
    indices[time_axis] = ew.where(stays, time, ew.subtract(ew.subtract(lengths, 1), time))
    return apply(Lookup(), x, *indices)
