"""Converters for constants, shapes, and operators that only move elements."""

from typing import Any

import numpy as np

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.registry import converts, fixed, sizes_from
from dynvm.ir import sizes
from dynvm.ir.graph import Array
from dynvm.ops import creation, views
from dynvm.ops.builder import Tensor, constant, current, require, scalar
from dynvm.ops.primitive import axes_of, axis_of

converts("Identity")(lambda x: x)
converts("Range")(lambda start, limit, delta: creation.arange(start, limit, delta))
converts("Size")(lambda x: scalar(x.size))
converts("Expand")(lambda x, shape: views.expand(x, sizes_from(shape)))
converts("Tile")(lambda x, repeats: views.tile(x, sizes_from(repeats)))


@converts("Constant")
def constant_(
    *,
    value: Array | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    spelled = zip((value_float, value_floats, value_int, value_ints), (np.float32, np.float32, np.int64, np.int64))
    given = [Array(np.array(data, dtype)) for data, dtype in spelled if data is not None] + [value] * bool(value)
    if len(given) != 1 or given[0] is None:
        raise ModelError("a Constant needs exactly one value")
    return current().constant(given[0])


@converts("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    filler = constant(np.float32(0)) if value is None else views.reshape(current().constant(value), ())
    return views.expand(filler, sizes_from(shape))


@converts("Shape")
def shape_(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    part = x.shape[start:end]
    return current().from_sizes(part, (len(part),))


@converts("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return views.reshape(x, sizes_from(shape), zero_copies=not allowzero)


@converts("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return views.with_shape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    chosen = [] if axes is None else fixed(axes, "the axes of Squeeze")
    return views.squeeze(x, chosen or [axis for axis, n in enumerate(x.shape) if current().decide(sizes.equal(n, 1))])


@converts("Unsqueeze")
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    return views.unsqueeze(x, fixed(axes, "the axes of Unsqueeze"))


@converts("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return views.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@converts("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    return views.concat(inputs, axis)


@converts("Slice")
def slice_(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts, ends = sizes_from(starts), sizes_from(ends)
    axes = range(len(starts)) if axes is None else fixed(axes, "the axes of Slice")
    steps = [1] * len(starts) if steps is None else sizes_from(steps)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError("the starts, ends, axes and steps of a slice differ in length")
    return views.slice_axes(x, dict(zip(axes_of(axes, x.ndim), zip(starts, ends, steps))))


@converts("Split")
def split(x: Tensor, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None) -> list[Tensor]:
    axis = axis_of(axis, x.ndim)
    total, lengths = x.shape[axis], () if split is None else sizes_from(split)
    if not outputs or num_outputs not in (None, outputs) or len(lengths) not in (0, outputs):
        raise ModelError(f"the node's {outputs} outputs are not as many as its parts")
    if not lengths:
        if num_outputs is None:
            require(
                sizes.equal(total % outputs, 0),
                f"cannot split axis {axis} of ",
                x.shape,
                f" into {outputs} equal parts",
            )
        each = sizes.ceildiv(total, outputs)
        lengths = (*[each] * (outputs - 1), total - each * (outputs - 1))
    return views.split(x, axis, lengths)
