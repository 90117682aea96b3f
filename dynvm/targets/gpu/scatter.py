"""Scatters on a GPU, with a thread for each element of the updates.

An index names a *slot* of the output: a row of elements for `ScatterND`, and one element for `ScatterAlong`. Updates
that combine do so atomically, in any order. Of those that set one slot the last wins, as their claims first establish.
"""

from typing import Any

import attrs

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.gpu import atomic_add, atomic_swap_if, barrier, blocks, threads
from dynvm.hybrid.intrinsics import bitcast, cast, const_range
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, HasDType, bool_, int32, int64
from dynvm.ir.graph import Node, TensorType
from dynvm.ir.indexing import ravel, unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.elementwise import Cast
from dynvm.ops.indexing import ScatterND
from dynvm.ops.primitive import Access, Primitive, ScriptOp, operator
from dynvm.shape_funcs.common import with_axis
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import checked_index

_THREADS = 256
_ON_BOOLS = {"add": "max", "mul": "min"}


def _layout(op: Any, extents: Shape, indices: Any) -> tuple[Size, Size, Size]:
    """How many updates there are, how many slots, and how many elements in each."""
    if isinstance(op, ScatterND):
        return product(indices.shape[:-1]), product(extents[: op.depth]), product(extents[op.depth :])
    return indices.size, product(extents), 1


@script
def _slot(op: Any, extents: Shape, indices: Any, update: Any) -> Any:
    """Where an update goes. After a failed check this is out of range only if there are no slots."""
    if isinstance(op, ScatterND):
        address = indices.reshape(product(indices.shape[:-1]), op.depth)[update]
        at: Any = tuple(checked_index(address[axis], extents[axis]) for axis in const_range(op.depth))
        return ravel(at, extents[: op.depth])
    source = unravel(update, indices.shape)
    return ravel(with_axis(source, op.axis, checked_index(indices[source], extents[op.axis])), extents)


@script
def _combine_atomically(combine: str, tensor: Any, index: Any, value: Any) -> None:
    if combine == "add":
        atomic_add(tensor, index, value)
    else:
        # Bits are compared, since NaN never equals itself.
        old, word = tensor[index], int32 if tensor.dtype.bits == 32 else int64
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

    of: Primitive
    extents: Shape
    numbers: DType

    def dtype(self, *inputs: HasDType) -> DType:
        return self.numbers

    @script
    def shape(self, indices: Operand) -> Shape:
        return (_layout(self.of, self.extents, indices)[1],)

    @script
    def kernel(self, indices: KernelTensor, claims: KernelTensor) -> None:
        count, slots, _ = _layout(self.of, self.extents, indices)
        for block in blocks(ceildiv(count, _THREADS) * sizes.less(1, count)):
            for thread in threads(_THREADS):
                update, slot = block * _THREADS + thread, cast(slots, int64)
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

    of: Primitive
    extents: Shape
    updates_first = True

    @script
    def shape(self, claims: Operand, indices: Operand) -> Shape:
        return claims.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE if position else Access.STORED

    @script
    def kernel(self, _: KernelTensor, indices: KernelTensor, claims: KernelTensor) -> None:
        count, slots, _ = _layout(self.of, self.extents, indices)
        for block in blocks(ceildiv(count, _THREADS) * sizes.less(_THREADS, count)):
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

    of: Any
    updates_first = True

    @script
    def shape(self, x: Operand, *others: Operand) -> Shape:
        return x.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        if position == 1 and _layout(self.of, out.shape, inputs[1])[2] != 1:
            return Access.REPEATED
        return Access.ONCE if position in (1, 2) else Access.STORED

    @script
    def kernel(self, x: KernelTensor, indices: KernelTensor, updates: KernelTensor, *tensors: KernelTensor) -> None:
        *claims, out = tensors
        count, slots, width = _layout(self.of, x.shape, indices)
        given, targets = updates.reshape(updates.size), out.reshape(out.size)
        span = max(width, 1)  # the index of an empty row is checked too
        for block in blocks(ceildiv(count * span, _THREADS)):
            for thread in threads(_THREADS):
                task = block * _THREADS + thread
                if task < count * span:
                    slot = _slot(self.of, x.shape, indices, task // span)
                    if slot < slots and width > 0:
                        # A fused update may hold a check, which must not depend on winning.
                        at, value = slot * width + task % span, given[task]
                        if self.of.combine != "set":
                            _combine_atomically(self.of.combine, targets, at, value)
                        elif not claims or count == 1 or int(claims[0][slot]) == task // span:
                            targets[at] = value


def tune_scatter(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    (x, indices, updates), op, nodes = node.inputs, node.op, Replacement(node)
    dtype, shape = x.dtype, x.shape
    count = _layout(op, shape, indices.type)[0]
    if op.combine == "set" and not sizes.provably_le(count, 1):
        claims = nodes.add(ClaimSlots(op, shape, machine.widest_atomic), indices)
        if not sizes.provably_le(count, _THREADS):
            claims = nodes.add(SettleClaims(op, shape), claims, indices)
        return nodes.finish(ApplyUpdates(op), x, indices, updates, claims)
    if op.combine == "set" or dtype.bits >= 32:
        return nodes.finish(ApplyUpdates(op), x, indices, updates)
    if dtype is bool_:
        op = attrs.evolve(op, combine=_ON_BOOLS.get(op.combine, op.combine))
    wide = nodes.add(ApplyUpdates(op), nodes.add(Cast(int32), x), indices, nodes.add(Cast(int32), updates))
    return nodes.finish(Cast(dtype), wide)
