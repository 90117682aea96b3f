"""NumPy's indexing, for reading and for updating.

An index is first made uniform. The array is reshaped so that each part of the index addresses exactly one axis: None
and a mask of rank 0 get a new one, and the axes under any other mask are merged.
"""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.python.arrays import Array, ArrayLike, as_tensor, promoted
from dynvm.frontend.python.integers import Int, as_size, described
from dynvm.frontend.python.tracing import LIBRARY, refusal, traced
from dynvm.ir import sizes
from dynvm.ir.dtypes import bool_, int64
from dynvm.ir.sizes import MAX_VALUE, Size
from dynvm.ops import compaction, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, current
from dynvm.ops.conditions import checked_position
from dynvm.ops.subscripts import COMBINE, Subscript, check_mask
from dynvm.shape_funcs.common import broadcast_shapes, slice_span


def _part(item: Any) -> Any:
    """One item of an index as None, Ellipsis, a slice, a size, or a tensor of integers or bools."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, (int, Int, np.integer)) and not (isinstance(item, bool) or getattr(item, "is_bool", False)):
        return as_size(item, "an index")
    if isinstance(item, (Array, Int, bool, np.bool_, np.ndarray, list, tuple, range)):
        tensor = as_tensor(item)
        if not tensor.dtype.is_float or (isinstance(item, (list, tuple, range)) and tensor.size == 0):
            return tensor if tensor.dtype.kind in ("bool", "int") else ew.cast(tensor, int64)
    raise ModelError(
        f"cannot index with {described(item)}\n  hint: use integers, slices, None, ..., and arrays of integers or bools"
    )


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype is bool_


def _width(part: Any) -> int:
    """How many axes of the array a part addresses."""
    return 0 if part is None or part is ... else part.ndim if _is_mask(part) else 1


def _span(size: Size, part: slice) -> tuple[Size, Size, Size]:
    def limit(given: Any, default: Size) -> Size:
        clamped = max(-MAX_VALUE, min(given, MAX_VALUE)) if isinstance(given, int) else given
        return default if given is None else as_size(clamped, "a limit of a slice")

    step = limit(part.step, 1)
    if step == 1 and part.start is None and part.stop is None:
        return 0, 1, size
    forward = sizes.less(0, step)
    start = limit(part.start, sizes.select(forward, 0, size))
    stop = limit(part.stop, sizes.select(forward, size, -size - 1))
    first, count = current().infer(slice_span, size, start, stop, step)
    # Going backward from before the first element gives nothing, where `slice_span` would begin at that element.
    count = sizes.select(sizes.maximum(forward, sizes.less_equal(-size, start)), count, 0)
    return first, 1 if count == 1 else step, count


def _parts(x: Tensor, index: Any) -> list[Any]:
    """The parts, with a slice for each axis left out. An Ellipsis stays too: even an empty one separates arrays."""
    parts = [_part(item) for item in (index if isinstance(index, tuple) else [index])]
    gaps = [at for at, part in enumerate(parts) if part is ...]
    if len(gaps) > 1:
        raise ShapeError("an index can have only one ...")
    if (spare := x.ndim - sum(map(_width, parts))) < 0:
        raise ShapeError(f"too many indices: {x.ndim - spare} for an array of shape {list(x.shape)}")
    at = gaps[0] if gaps else len(parts)
    return [*parts[:at], *[slice(None)] * spare, *parts[at:]]


def _resolve(x: Tensor, parts: list[Any]) -> Subscript:
    shape: list[Size] = []
    spans, points, picks, used = {}, {}, {}, 0
    for part in (part for part in parts if part is not ...):
        covered, axis = x.shape[used : used + _width(part)], len(shape)
        used += len(covered)
        shape.append(size := sizes.product(covered))
        if part is None or isinstance(part, slice):
            spans[axis] = _span(size, part or slice(None))
        elif _is_mask(part):
            check_mask(part, covered)
            picks[axis] = views.flat(compaction.argwhere(views.flat(part)))
        elif not isinstance(part, Tensor):
            points[axis] = checked_position(part, size)
        elif part.ndim == 0 and part.holds_sizes:
            points[axis] = checked_position(current().elements(part)[0], size)
        else:
            picks[axis] = part
    # Beside arrays, integers count as arrays too. Their axes stay in place if they are neighbours, or else come first.
    advanced = [at for at, part in enumerate(parts) if isinstance(part, Tensor) or sizes.is_size(part)]
    together = picks and advanced[-1] - advanced[0] < len(advanced)
    block = current().infer(broadcast_shapes, *(pick.shape for pick in picks.values()))
    for axis, pick in picks.items():
        if pick.data is not None and sizes.provably_le(1, sizes.product(block)):  # these need not wait for a kernel
            for extreme in pick.data.min(), pick.data.max():
                checked_position(as_size(extreme, "an index"), shape[axis])
    return Subscript(views.with_shape(x, shape), spans, points, picks, block, min([*points, *picks]) if together else 0)


@traced
def index(x: Array, given: Any) -> Array:
    tensor = as_tensor(x)
    return Array(_resolve(tensor, _parts(tensor, given)).read())


def _update(combine: str, x: Array, given: Any, value: Any) -> Array:
    dtype = x.tensor.dtype
    old, new = (as_tensor(x), as_tensor(value, dtype)) if combine == "set" else promoted(x, value)
    if not (dtype.is_float or np.can_cast(old.dtype.numpy, dtype.numpy, "same_kind")):
        raise ModelError(f"cannot store {old.dtype} in an array of {dtype}\n  hint: convert one of them with astype")
    if dtype is bool_:
        combine = {"add": "max", "mul": "min"}.get(combine, combine)
    first, *rest = parts = _parts(old, given) or [...]
    if _is_mask(first) and new.ndim == 0 and all(isinstance(part, slice) and part == slice(None) for part in rest):
        # One number under a mask is elementwise, and so it fuses.
        check_mask(first, old.shape[: first.ndim])
        updated = ew.where(views.with_shape(first, first.shape + (1,) * len(rest)), COMBINE[combine](old, new), old)
    else:
        updated = views.with_shape(_resolve(old, parts).write(new, combine), old.shape)
    return Array(ew.cast(updated, dtype))


@attrs.frozen(eq=False)
class Updater:
    """`x.at[index]`. Each method gives a new array. Repeated indices take effect in order, as in `np.add.at`."""

    x: Array
    given: Any

    @traced
    def set(self, value: ArrayLike) -> Array:
        return _update("set", self.x, self.given, value)

    @traced
    def add(self, value: ArrayLike) -> Array:
        return _update("add", self.x, self.given, value)

    @traced
    def multiply(self, value: ArrayLike) -> Array:
        return _update("mul", self.x, self.given, value)

    @traced
    def min(self, value: ArrayLike) -> Array:
        return _update("min", self.x, self.given, value)

    @traced
    def max(self, value: ArrayLike) -> Array:
        return _update("max", self.x, self.given, value)


@attrs.frozen(eq=False)
class At:
    """`x.at`, waiting for its index."""

    x: Array

    def __getitem__(self, given: Any) -> Updater:
        return Updater(self.x, given)

    def __setitem__(self, given: Any, value: Any) -> None:
        raise refusal("an array cannot be changed in place", "write `x = x.at[index].set(value)`")


LIBRARY.update({"Array.index": index, "Array.at": At})
