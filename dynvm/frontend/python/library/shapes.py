"""Functions that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from dynvm.errors import ModelError, ShapeError, UnsupportedError
from dynvm.frontend.python.arrays import Array, ArrayLike, Axes, ShapeLike, as_tensor, promoted
from dynvm.frontend.python.integers import as_axes, as_extents, as_shape, described, fixed
from dynvm.frontend.python.tracing import library
from dynvm.ir import sizes
from dynvm.ops import padding, views
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.conditions import (
    same_shape,
)
from dynvm.ops.operands import stretched
from dynvm.ops.primitive import axis_of

_PAD_MODES = ("constant", "edge", "reflect", "wrap")


@library
def reshape(x: ArrayLike, shape: ShapeLike) -> Array:
    """The same elements under another shape. One size may be -1, for whatever is left."""
    return Array(views.reshape(as_tensor(x), as_shape(shape)))


@library
def ravel(x: ArrayLike) -> Array:
    """The elements as a vector."""
    return Array(views.flat(as_tensor(x)))


@library
def transpose(x: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """Axis `i` of the result is axis `axes[i]` of `x`. By default they are reversed."""
    tensor = as_tensor(x)
    return Array(views.transpose(tensor, as_axes(axes, tensor.ndim)[:: -1 if axes is None else 1]))


@library
def swapaxes(x: ArrayLike, axis1: int, axis2: int) -> Array:
    """Exchange two axes."""
    tensor = as_tensor(x)
    a, b = (axis_of(fixed(axis, "axis"), tensor.ndim) for axis in (axis1, axis2))
    return Array(views.transpose(tensor, [{a: b, b: a}.get(axis, axis) for axis in range(tensor.ndim)]))


@library
def moveaxis(x: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """Move axes to new places. The others keep their order."""
    tensor = as_tensor(x)
    moved, places = as_axes(source, tensor.ndim), as_axes(destination, tensor.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"cannot move the axes {source} to {destination}: they differ in number")
    order = [axis for axis in range(tensor.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return Array(views.transpose(tensor, order))


@library
def expand_dims(x: ArrayLike, axis: int | tuple[int, ...]) -> Array:
    """Insert axes of size 1, at these places of the result."""
    return Array(views.unsqueeze(as_tensor(x), [fixed(size, "axis") for size in as_shape(axis, "axis")]))


@library
def squeeze(x: ArrayLike, axis: Axes = None) -> Array:
    """Remove axes of size 1. `axis` may be left out only if it is known at compile time which those are."""
    tensor = as_tensor(x)
    if axis is not None:
        return Array(views.squeeze(tensor, as_axes(axis, tensor.ndim)))
    single = [current().truth(sizes.equal(size, 1)) for size in tensor.shape]
    if None in single:
        raise ShapeError(
            f"which axes of {list(tensor.shape)} have size 1 is not known until run time\n  hint: pass axis"
        )
    return Array(views.squeeze(tensor, [at for at, gone in enumerate(single) if gone]))


@library
def broadcast_to(x: ArrayLike, shape: ShapeLike) -> Array:
    """Repeat `x` along new first axes, and along those of size 1."""
    return Array(stretched(as_tensor(x), as_extents(shape)))


def _parts(arrays: Any, what: str) -> list[Tensor]:
    if not hasattr(arrays, "__iter__") or isinstance(arrays, str):
        raise ModelError(f"{what} needs a list of arrays, not {described(arrays)}")
    if not (parts := [Array(as_tensor(part)) for part in arrays]):
        raise ModelError(f"{what} needs at least one array")
    return promoted(*parts)


@library
def concatenate(arrays: Any, axis: int | None = 0) -> Array:
    """Join a list of arrays along an axis that they have, or flattened if it is None."""
    if hasattr(arrays, "joined"):
        return arrays.joined(fixed(axis, "axis"), False)
    parts = _parts(arrays, "concatenate")
    if axis is None:
        return Array(views.concat([views.flat(part) for part in parts], 0))
    return Array(views.concat(parts, fixed(axis, "axis")))


@library
def stack(arrays: Any, axis: int = 0) -> Array:
    """Join a list of arrays of one shape along a new axis."""
    axis = fixed(axis, "axis")
    if hasattr(arrays, "joined"):
        return arrays.joined(axis, True)
    parts = _parts(arrays, "stack")
    for part in parts[1:]:
        same = same_shape(part.shape, parts[0].shape)
        require(same, "cannot stack arrays of the shapes ", parts[0].shape, " and ", part.shape)
    return Array(views.concat([views.unsqueeze(part, [axis]) for part in parts], axis))


@library
def split(x: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """Cut into a fixed number of equal parts, or before each position in a list."""
    tensor = as_tensor(x)
    axis = axis_of(fixed(axis, "axis"), tensor.ndim)
    length = tensor.shape[axis]
    if isinstance(indices_or_sections, (tuple, list, range)) or getattr(indices_or_sections, "ndim", 0) > 0:
        cuts = (0, *as_shape(indices_or_sections, "a position"), length)
        return [Array(views.slice_axes(tensor, {axis: (start, stop, 1)})) for start, stop in pairwise(cuts)]
    if (count := fixed(indices_or_sections, "the number of parts")) < 1:
        raise ModelError(f"the number of parts must be at least 1, not {count}")
    require(sizes.equal(length % count, 0), f"cannot split axis {axis} of ", tensor.shape, f" into {count} equal parts")
    return [Array(views.narrow(tensor, axis, at * (length // count), length // count)) for at in range(count)]


@library
def tile(x: ArrayLike, reps: ShapeLike) -> Array:
    """Repeat the whole of `x`, `reps` times along each of the last axes."""
    tensor, counts = as_tensor(x), as_shape(reps, "a count")
    tensor = views.unsqueeze(tensor, range(len(counts) - tensor.ndim))
    return Array(views.tile(tensor, (1,) * (tensor.ndim - len(counts)) + counts))


@library
def flip(x: ArrayLike, axis: Axes = None) -> Array:
    """Reverse the order along some axes, or along all."""
    tensor = as_tensor(x)
    return Array(views.flip(tensor, as_axes(axis, tensor.ndim)))


@library
def pad(x: ArrayLike, pad_width: Any, mode: str = "constant", *, constant_values: ArrayLike = 0) -> Array:
    """Grow each axis by a width, by `(before, after)`, or by such a pair for each axis.

    The modes are "constant", which takes one number, and "edge", "reflect" and "wrap".
    """
    if mode not in _PAD_MODES:
        raise UnsupportedError(f"mode must be one of {', '.join(_PAD_MODES)}, not {described(mode)}")
    tensor, widths = as_tensor(x), pad_width.tolist() if hasattr(pad_width, "tolist") else pad_width
    nested = isinstance(widths, (tuple, list)) and all(isinstance(each, (tuple, list)) for each in widths)
    pairs = [as_shape(pair, "a width") for pair in (widths if nested else [widths])]
    if len(pairs) not in (1, tensor.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ShapeError(f"cannot pad {list(tensor.shape)} by {pad_width}\n  hint: give (before, after) for each axis")
    pairs *= tensor.ndim if len(pairs) == 1 else 1
    for pair in pairs:
        require(sizes.less_equal(0, sizes.minimum(*pair)), "cannot pad by ", pair, ": a width is negative")
    if (filler := as_tensor(constant_values, tensor.dtype)).ndim:
        raise UnsupportedError("constant_values must be a single number")
    return Array(padding.pad(tensor, [pair[0] for pair in pairs], [pair[-1] for pair in pairs], mode, filler))
