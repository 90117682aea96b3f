"""Gather and scatter. Every index is checked, and but for `Lookup` a negative one counts from the end."""

from collections.abc import Sequence
from typing import Any

import attrs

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
from dynvm.ops.builder import Tensor, apply
from dynvm.ops.conditions import (
    checked_position,
)
from dynvm.ops.creation import full
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, ScriptOp, axis_of, common_dtype, operator
from dynvm.ops.views import narrow, with_shape
from dynvm.shape_funcs.common import broadcast_shapes, with_axis
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import broadcast_to, checked, checked_index


class Indexed(Primitive):
    """An operator whose inputs are data, indices, and perhaps updates."""

    @property
    def takes_narrow(self) -> bool:
        return getattr(self, "combine", "set") == "set"

    def dtype(self, *inputs: HasDType) -> DType:
        data, indices, *updates = inputs
        if indices.dtype.kind != "int" or indices.dtype.is_narrow:
            raise ModelError(f"indices must be signed integers, not {indices.dtype}")
        return common_dtype(self.title, data, *updates)


class Gather(Indexed, FormulaOp):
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

    @script
    def shape(self, x: Operand, indices: Operand) -> Shape:
        return x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :]

    def compute(self, out: TensorType, x: KernelTensor, indices: KernelTensor) -> ElementAt:
        def element(*index: Size) -> Any:
            end = self.axis + indices.ndim
            return _picked(x, index[: self.axis], [indices[index[self.axis : end]]], index[end:])

        return element


@script
def _along_axis(x: Any, indices: Any, axis: int) -> None:
    assert x.ndim == indices.ndim, f"the data {x.shape} and the indices {indices.shape} differ in rank"
    for other, (have, want) in enumerate(zip(x.shape, indices.shape)):
        assert other == axis or want <= have, f"the indices {indices.shape} exceed the data {x.shape} on axis {other}"


@operator
class TakeAlong(Gather):
    """Each element is the data's at the same index, but for `axis`, where `indices` says which."""

    axis: int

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
        def element(*index: Size) -> Any:
            row, rest = index[: indices.ndim - 1], index[indices.ndim - 1 :]
            return _picked(x, row[: self.batch], [indices[*row, d] for d in range(self.depth)], rest)

        return element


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
        return Access.ELEMENTWISE if position else Access.STORED

    def compute(self, out: TensorType, x: KernelTensor, *indices: KernelTensor) -> ElementAt:
        stretched = [broadcast_to(each, out.shape) for each in indices]

        def inside(at: exprs.Expr, size: Size) -> exprs.Expr:
            return checked((at >= 0) & (at < size), at, "index ", at, " is out of range for an axis of size ", size)

        return lambda *index: x[tuple(inside(each[index], size) for each, size in zip(stretched, x.shape))]


class Scatter(Indexed, ScriptOp):
    """Updates are applied in order. `combine` is an associative operation, or "set"."""

    updates_first = True

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE if position else Access.STORED


def _combined(combine: str, old: exprs.Expr, new: exprs.Expr) -> exprs.Expr:
    return new if combine == "set" else exprs.cast(exprs.op(combine, old, new), old.dtype)


@operator
class ScatterND(Scatter):
    """The inverse of `GatherND`."""

    depth: int
    combine: str = "set"

    @script
    def shape(self, x: Operand, indices: Operand, updates: Operand) -> Shape:
        assert self.depth <= x.ndim, f"the indices {indices.shape} address more axes than the data {x.shape} has"
        expected = indices.shape[:-1] + x.shape[self.depth :]
        assert updates.shape == expected, f"the updates are {updates.shape}, but these indices need {expected}"
        return x.shape

    @script
    def kernel(self, x: KernelTensor, indices: KernelTensor, updates: KernelTensor, out: KernelTensor) -> None:
        count, width = product(indices.shape[:-1]), product(x.shape[self.depth :])
        addresses, rows = indices.reshape(count, self.depth), updates.reshape(count, width)
        targets = out.reshape(*x.shape[: self.depth], width)
        for i in range(count):
            at = tuple(checked_index(addresses[i, d], x.shape[d]) for d in const_range(self.depth))
            for j in vectorize(width):
                targets[*at, j] = _combined(self.combine, targets[*at, j], rows[i, j])


@operator
class ScatterAlong(Scatter):
    """The inverse of `TakeAlong`."""

    axis: int
    combine: str = "set"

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
    (at,), shape = known, x.shape
    picked = narrow(x, axis, checked_position(at, shape[axis]), 1)
    return with_shape(picked, shape[:axis] + indices.shape + shape[axis + 1 :])


def scatter_mean(op: Any, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """The mean of each element and the updates that the `Scatter` `op` sends to it. Integers round down."""
    dtype = common_dtype("the mean of a scatter", x, updates, kinds=ew.NUMBERS)
    wide = {"float": float64, "int": int64, "uint": uint64}[dtype.kind]

    def total(own: Tensor, sent: Tensor) -> Tensor:
        return apply(attrs.evolve(op, combine="add"), own, indices, sent)

    x, updates = ew.cast(x, wide), ew.cast(updates, wide)
    counts = total(full(x.shape, 1, wide), full(updates.shape, 1, wide))
    if dtype.is_float:
        return ew.cast(ew.divide(total(x, updates), counts), dtype)
    # Quotients and remainders are summed apart, since the terms' own sum could overflow.
    shares = apply(GatherND(op.depth) if isinstance(op, ScatterND) else TakeAlong(op.axis), counts, indices)
    whole, rest = (total(part(x, counts), part(updates, shares)) for part in (ew.divide, ew.remainder))
    return ew.cast(ew.add(whole, ew.divide(ew.subtract(rest, ew.modulo(rest, counts)), counts)), dtype)
