"""Scatters on a GPU, with a thread for each element of the updates.

An index names a *slot* of the output: a row of elements for `ScatterND`, and one element for `ScatterAlong`. Updates
that combine do so atomically, in any order. Of those that set one slot the last wins, as their claims first establish.
"""

from typing import NamedTuple, TypeAlias

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.gpu import atomic_add, atomic_swap_if, barrier, blocks, threads
from dynvm.hybrid.intrinsics import bitcast, cast, const_range
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, bool_, int32, int64
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.indexing import ravel, unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.elementwise import Cast
from dynvm.ops.indexing import ScatterAlong, ScatterND
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.shape_funcs.common import with_axis
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import checked_index

_THREADS = 256  # a usual size for a block, and so the most updates whose claims one launch settles
# Bools are combined as int32, where these give only 0 or 1, however many updates meet.
_ON_BOOLS = {"add": "max", "mul": "min"}

_Scatter: TypeAlias = ScatterND | ScatterAlong


class _Layout(NamedTuple):
    updates: Size
    slots: Size
    width: Size  # the elements of a slot


def _layout(op: _Scatter, extents: Shape, indices: Shape) -> _Layout:
    """For an output and for indices of these shapes."""
    if isinstance(op, ScatterND):
        return _Layout(product(indices[:-1]), product(extents[: op.depth]), product(extents[op.depth :]))
    return _Layout(product(indices), product(extents), 1)


@script
def _slot(op: _Scatter, extents: Shape, indices: KernelTensor, update: Size) -> Integer:
    """Where an update goes. After a failed check this is out of range only if there are no slots."""
    if isinstance(op, ScatterND):
        address = indices.reshape(product(indices.shape[:-1]), op.depth)[update]
        at = tuple(checked_index(address[axis], extents[axis]) for axis in const_range(op.depth))
        return ravel(at, extents[: op.depth])
    source = unravel(update, indices.shape)
    return ravel(with_axis(source, op.axis, checked_index(indices[source], extents[op.axis])), extents)


@script
def _combine_atomically(combine: str, tensor: KernelTensor, index: Integer, value: Expr) -> None:
    if combine == "add":
        atomic_add(tensor, index, value)
    else:
        # This is a compare-and-swap loop. Bits are compared, since NaN never equals itself.
        old = tensor[index]
        word = int32 if tensor.dtype.bits == 32 else int64
        while True:
            new = exprs.op(combine, old, value)
            if bitcast(new, word) == bitcast(old, word):
                break
            seen = atomic_swap_if(tensor, index, old, new)
            if bitcast(seen, word) == bitcast(old, word):
                break
            old = seen


@operator
class ClaimSlots(ScriptOp):
    """For each slot that `of` updates, the number of any one of its updates. The others are left uninitialised.

    If one block has all the updates, it settles their claims too, which saves a launch.
    """

    of: _Scatter
    extents: Shape
    numbers: DType  # for the numbers of updates: the widest that the device has atomics for

    def dtype(self, *inputs: HasDType) -> DType:
        return self.numbers

    @script
    def shape(self, indices: Operand) -> Shape:
        return (_layout(self.of, self.extents, indices.shape).slots,)

    @script
    def kernel(self, indices: KernelTensor, claims: KernelTensor) -> None:
        count, slots, _ = _layout(self.of, self.extents, indices.shape)
        for block in blocks(ceildiv(count, _THREADS) * sizes.less(1, count)):  # A lone update needs no claim.
            for thread in threads(_THREADS):
                update = block * _THREADS + thread
                slot = cast(slots, int64)
                if update < count:
                    slot = cast(_slot(self.of, self.extents, indices, update), int64)
                    if slot < slots:
                        if self.numbers is int32:
                            assert count <= int32.highest, f"this target cannot scatter {count} updates at once"
                        claims[slot] = cast(update, self.numbers)
                if count <= _THREADS:
                    barrier()
                    if slot < slots:
                        _combine_atomically("max", claims, slot, cast(update, claims.dtype))


@operator
class SettleClaims(ScriptOp):
    """Give each claimed slot to the last of its updates. Where no index repeats, this only reads."""

    of: _Scatter
    extents: Shape
    updates_first = True

    @script
    def shape(self, claims: Operand, indices: Operand) -> Shape:
        return claims.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.STORED if position == 0 else Access.ONCE

    @script
    def kernel(self, _unsettled: KernelTensor, indices: KernelTensor, claims: KernelTensor) -> None:
        count, slots, _ = _layout(self.of, self.extents, indices.shape)
        for block in blocks(ceildiv(count, _THREADS) * sizes.less(_THREADS, count)):  # One block has settled its own.
            for thread in threads(_THREADS):
                # The last updates go first, so that the others mostly find that they have lost.
                update = count - 1 - block * _THREADS - thread
                if update >= 0:
                    slot = _slot(self.of, self.extents, indices, update)
                    if slot < slots:
                        _combine_atomically("max", claims, slot, cast(update, claims.dtype))


@operator
class ApplyUpdates(ScriptOp):
    """The scatter `of`. A fourth input says which update has each slot, if there are several updates."""

    of: _Scatter
    updates_first = True

    @script
    def shape(self, x: Operand, *others: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        if position == 1 and _layout(self.of, out.shape, inputs[1].shape).width != 1:
            return Access.REPEATED
        return Access.ONCE if position in (1, 2) else Access.STORED

    @script
    def kernel(self, x: KernelTensor, indices: KernelTensor, updates: KernelTensor, *tensors: KernelTensor) -> None:
        *claims, out = tensors
        count, slots, width = _layout(self.of, x.shape, indices.shape)
        given = updates.reshape(updates.size)
        targets = out.reshape(out.size)
        span = max(width, 1)  # The index of an empty row is checked too.
        for block in blocks(ceildiv(count * span, _THREADS)):
            for thread in threads(_THREADS):
                task = block * _THREADS + thread
                if task < count * span:
                    slot = _slot(self.of, x.shape, indices, task // span)
                    if slot < slots and width > 0:
                        # A fused update may hold a check, which must not depend on winning.
                        at = slot * width + task % span
                        value = given[task]
                        if self.of.combine != "set":
                            _combine_atomically(self.of.combine, targets, at, value)
                        elif not claims or count == 1 or int(claims[0][slot]) == task // span:
                            targets[at] = value


def _with_combine(op: _Scatter, combine: str) -> _Scatter:
    return ScatterND(op.depth, combine) if isinstance(op, ScatterND) else ScatterAlong(op.axis, combine)


def tune_scatter(node: Node[_Scatter], constant: list[bool], machine: Gpu) -> list[Node]:
    x, indices, updates = node.inputs
    op = node.op
    nodes = Replacement(node)
    dtype = x.dtype
    shape = x.shape
    count = _layout(op, shape, indices.shape).updates
    if op.combine == "set" and not sizes.provably_le(count, 1):
        claims = nodes.add(ClaimSlots(op, shape, machine.widest_atomic), indices)
        if not sizes.provably_le(count, _THREADS):
            claims = nodes.add(SettleClaims(op, shape), claims, indices)
        return nodes.finish(ApplyUpdates(op), x, indices, updates, claims)
    if op.combine == "set" or dtype.bits >= 32:
        return nodes.finish(ApplyUpdates(op), x, indices, updates)
    # No atomic is narrower than 32 bits.
    if dtype is bool_:
        op = _with_combine(op, _ON_BOOLS.get(op.combine, op.combine))
    wide = nodes.add(ApplyUpdates(op), nodes.add(Cast(int32), x), indices, nodes.add(Cast(int32), updates))
    return nodes.finish(Cast(dtype), wide)
