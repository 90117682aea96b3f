"""Converters for the operators that look at how a tensor lies in memory.

Values here have no storage. That of a dense tensor is its elements in the order of the strides that export recorded.
"""

import functools
from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from dynvm.errors import UnsupportedError
from dynvm.frontend.torch.registry import argument, converts
from dynvm.frontend.torch.scalars import as_tensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, uint8, uint16, uint32, uint64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, padding, views
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.conditions import all_at_least
from dynvm.ops.creation import positions
from dynvm.ops.narrow import Reinterpret
from dynvm.ops.operands import shaped
from dynvm.ops.primitive import axis_of
from dynvm.ops.reductions import reduce

_HINT = "\n  hint: clone() the tensor first"
_UNSIGNED = {dtype.bits: dtype for dtype in (uint8, uint16, uint32, uint64)}


def _memory_order(node: torch.fx.Node) -> list[int]:
    """The axes of the first operand, from the longest stride to the shortest. It must have no gaps or overlaps."""
    declared = node.args[0].meta["val"]
    if statically_known_true(declared.numel() == 0):
        return list(range(declared.ndim))
    order: list[int] = []
    left = list(reversed(range(declared.ndim)))
    stride = 1

    def comes_next(axis: int) -> bool:
        has_any_stride = statically_known_true(declared.shape[axis] == 1)
        return bool(has_any_stride or statically_known_true(declared.stride(axis) == stride))

    while left:
        if (axis := next(filter(comes_next, left), None)) is None:
            raise UnsupportedError(f"the storage of a view that skips or repeats elements is not known{_HINT}")
        left.remove(axis)
        order.insert(0, axis)
        stride *= torch.sym_max(declared.shape[axis], 1)
    return order


def _storage(x: Tensor, node: torch.fx.Node) -> Tensor:
    return views.flat(views.transpose(x, _memory_order(node)))


@converts("sym_stride.int", "stride.int")
def sym_stride(x: Tensor, dim: int, *, node: torch.fx.Node) -> Size:
    order = _memory_order(node)
    inner = order[order.index(axis_of(dim, x.ndim)) + 1 :]
    return sizes.product(sizes.maximum(x.shape[axis], 1) for axis in inner)


def _is_only_asserted(node: torch.fx.Node) -> bool:
    is_assertion = node.target is torch.ops.aten._assert_scalar.default
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
    return is_assertion or (is_number and all(map(_is_only_asserted, node.users)))


@converts("sym_storage_offset", "storage_offset")
def sym_storage_offset(x: Tensor, *, node: torch.fx.Node) -> int:
    """Export names the offset of a slice whose start is data, only to assert that it is not negative."""
    is_from_data = bool(free_unbacked_symbols(node.meta["val"]))
    return 0 if is_from_data and _is_only_asserted(node) else _fixed_offset(node)


def _fixed_offset(node: torch.fx.Node) -> int:
    offset = node.args[0].meta["val"].storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_number:
        raise UnsupportedError(f"the view starts at a place in its storage that is not fixed{_HINT}")
    return int(offset)


def _addresses(
    x: Tensor, size: Sequence[Size], stride: Sequence[Size], offset: Size | None, node: torch.fx.Node
) -> Tensor:
    """Where in the storage of `x` each element of a strided view lies."""
    first = 0 if offset is None else offset - _fixed_offset(node)
    last = first + sum((count - 1) * step for count, step in zip(size, stride))
    require(all_at_least(0, [*size, *stride]), "the sizes ", size, " and strides ", stride, " cannot be negative")
    is_inside = sizes.maximum(all_at_least(0, [first, x.size - 1 - last]), 1 - all_at_least(1, size))
    require(is_inside, "a view of sizes ", size, " and strides ", stride, " reaches outside its tensor ", x.shape)
    terms = (ew.multiply(positions(size, axis), scalar(step)) for axis, step in enumerate(stride))
    return functools.reduce(ew.add, terms, scalar(first))


@converts("as_strided", "as_strided_copy")
def as_strided(
    x: Tensor, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None, *, node: torch.fx.Node
) -> Tensor:
    return indexing.take(_storage(x, node), _addresses(x, size, stride, storage_offset, node), 0)


@converts("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, src: Tensor, size: Sequence[Size], stride: Sequence[Size], offset: Size | None, *, node: torch.fx.Node
) -> Tensor:
    order = _memory_order(node)
    addresses = views.flat(_addresses(x, size, stride, offset, node))
    updates = views.flat(shaped(as_tensor(src, x.dtype), "the source", *size))
    written = indexing.scatter_along(_storage(x, node), addresses, updates, 0)
    in_memory_order = views.with_shape(written, [x.shape[axis] for axis in order])
    return views.transpose(in_memory_order, [order.index(axis) for axis in range(x.ndim)])


@converts("resize")
def resize(x: Tensor, size: Sequence[Size], *, node: torch.fx.Node) -> Tensor:
    """The elements that it adds, which PyTorch leaves undefined, are zeros."""
    is_contiguous = _memory_order(node) == list(range(x.ndim))
    if not is_contiguous or argument(node, "memory_format") not in (None, torch.contiguous_format):
        raise UnsupportedError("only a contiguous tensor can be resized, and it must stay so")
    require(all_at_least(0, size), "cannot resize to ", size, ": a size is negative")
    return views.with_shape(padding.pad(views.flat(x), [0], [sizes.product(size) - x.size]), size)


@converts("resize_as")
def resize_as(x: Tensor, template: Tensor, *, node: torch.fx.Node) -> Tensor:
    return resize(x, template.shape, node=node)


def _width(dtype: DType) -> int:
    return 8 if dtype is bool_ else dtype.bits


def _reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else apply(Reinterpret(dtype), x)


@converts("view.dtype", "view_copy.dtype")
def view_dtype(x: Tensor, *, result: DType) -> Tensor:
    """Elements of another width split or join along the last axis, with their lowest bits first."""
    old, new = _width(x.dtype), _width(result)
    if old == new:
        return _reinterpreted(x, result)
    *batch, length = x.shape
    parts, word = max(old, new) // min(old, new), _UNSIGNED[max(old, new)]
    shifts = ew.multiply(positions([parts], 0, word), min(old, new))
    bits = ew.cast(_reinterpreted(x, _UNSIGNED[old]), word)
    if old > new:
        bits = views.with_shape(ew.shift_right(views.unsqueeze(bits, [-1]), shifts), (*batch, length * parts))
    else:
        require(sizes.equal(length % parts, 0), "the last axis of ", x.shape, f" is no multiple of {parts}")
        pieces = views.with_shape(bits, (*batch, length // parts, parts))
        bits = reduce("add", ew.shift_left(pieces, shifts), [-1], keep=False)
    return _reinterpreted(ew.cast(bits, _UNSIGNED[new]), result)
