"""Converters for constants, shapes, and operators that only move elements."""

import numpy as np

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts, converts_extension, dtype_for, one_of
from dynvm.frontend.onnx.shape_arguments import ListArgument, decided, exactly, length_of, listed, set_of_axes
from dynvm.frontend.paths import Path
from dynvm.ir import sizes
from dynvm.ir.dtypes import int32
from dynvm.ir.graph import Array
from dynvm.ir.sizes import Size
from dynvm.ir.vocabulary import coded
from dynvm.ops import creation, patches, ranks, views
from dynvm.ops import elementwise as ew
from dynvm.ops.axes import checked_axes, named, with_entries, with_ones, without
from dynvm.ops.builder import Tensor, constant, current, require, scalar
from dynvm.ops.primitive import axis_of, common_dtype

converts("Identity")(lambda x: x)
converts("Size")(lambda x: scalar(x.size))
converts("Expand")(lambda x, shape: views.expand(x, listed(shape, "sizes")))
converts("Tile")(lambda x, repeats: views.tile(x, exactly(repeats, "repeats", x.ndim)))


@converts("Constant")
def constant_(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Tensor:
    spelled = zip((value_float, value_floats, value_int, value_ints), (np.float32, np.float32, np.int64, np.int64))
    given = [Array(np.array(data, dtype)) for data, dtype in spelled if data is not None]
    given += (Array(coded(np.array(texts, object))) for texts in (value_string, value_strings) if texts is not None)
    given += filter(None, (value, sparse_value))
    if len(given) != 1:
        raise ModelError("a Constant needs exactly one value")
    return current().constant(given[0])


@converts("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    filler = constant(np.float32(0)) if value is None else views.reshape(current().constant(value), ())
    return views.expand(filler, listed(shape, "sizes"))


@converts("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    """`stash_type` is what the 16-bit floats are computed in."""
    wide = dtype_for(one_of(stash_type, "stash_type", 1, 11)) if start.dtype.is_narrow else start.dtype
    dtype = common_dtype("range", start, limit, delta)
    return ew.cast(creation.arange(*(ew.cast(x, wide) for x in (start, limit, delta))), dtype)


@converts("Shape")
def shape_(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    part = x.shape[start:end]
    return current().from_sizes(part, (len(part),))


@converts("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    target = listed(shape, "sizes")
    return views.reshape(x, views.without_minus_one(x.shape, target) if allowzero else target, not allowzero)


@converts("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return views.with_shape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(x: Tensor, axes: ListArgument | None = None, *, path: Path) -> Tensor:
    chosen = () if axes is None else set_of_axes(axes, x.ndim)
    if not chosen:
        undecided = {n for n in x.shape if current().truth(sizes.equal(n, 1)) is None}
        if undecided and (path.dispatch or not path.has_room_for(2 ** len(undecided))):
            return ranks.squeezed(x)
        return views.squeeze(x, [axis for axis, n in enumerate(x.shape) if current().decide(sizes.equal(n, 1))])
    shape = x.shape
    for axis, gone in enumerate(named(chosen, x.ndim)):
        possible = sizes.maximum(1 - gone, sizes.equal(shape[axis], 1))
        require(possible, f"cannot squeeze axis {axis} of ", shape, ": its size is not 1")
    return views.with_shape(x, without(shape, chosen))


@converts("Unsqueeze")
def unsqueeze(x: Tensor, axes: ListArgument) -> Tensor:
    added = listed(axes, "axes")
    return views.with_shape(x, with_ones(x.shape, checked_axes(added, x.ndim + len(added))))


@converts("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return views.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


def _slice_end(end: Size, step: Size) -> Size:
    """As in ONNX Runtime, the largest int32 or int64 stands for the far end of the axis in a backward slice too."""
    is_open = sizes.maximum(sizes.equal(end, int32.highest), sizes.less_equal(sizes.MAX_VALUE, end))
    return sizes.select(sizes.minimum(sizes.less(step, 0), is_open), -sizes.MAX_VALUE, end)


@converts("Slice")
def slice_(
    x: Tensor, starts: ListArgument, ends: ListArgument, axes: ListArgument | None = None, steps: Tensor | None = None
) -> Tensor:
    lengths = [length_of(each) for each in (starts, ends, axes, steps) if each is not None]
    # The lists must be equally long, so the simplest of their lengths is taken: a constant, if there is one.
    count = decided(min(lengths, key=sizes.order), x.ndim, "the number of axes to slice")
    firsts = exactly(starts, "starts", count)
    stops = exactly(ends, "ends", count)
    chosen = checked_axes(tuple(range(count)) if axes is None else exactly(axes, "axes", count), x.ndim)
    strides = (1,) * count if steps is None else exactly(steps, "steps", count)
    slices = zip(
        with_entries(chosen, firsts, [0] * x.ndim),
        with_entries(chosen, list(map(_slice_end, stops, strides)), x.shape),
        with_entries(chosen, strides, [1] * x.ndim),
    )
    return views.slice_axes(x, {axis: limits for axis, limits in enumerate(slices) if limits != (0, x.shape[axis], 1)})


@converts("Split")
def split(
    x: Tensor, split: ListArgument | None = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    axis = axis_of(axis, x.ndim)
    total = x.shape[axis]
    if not outputs or num_outputs not in (None, outputs):
        raise ModelError(f"the node's {outputs} outputs are not as many as its parts")
    if split is not None and length_of(split) != 0:
        lengths = exactly(split, "parts", outputs)
    else:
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


def _channels_first(mode: str) -> bool:
    return one_of(mode, "mode", "DCR", "CRD") == "CRD"


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return patches.depth_to_space(x, blocksize, _channels_first(mode))


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return patches.space_to_depth(x, blocksize, _channels_first(mode))


# ONNX Runtime's own


@converts_extension("MemcpyFromHost")
@converts_extension("MemcpyToHost")
def copy_between_devices(x: Tensor) -> Tensor:
    """A file that was saved for a GPU has these. dynvm places tensors by itself."""
    return x


@converts_extension("com.microsoft.Range")
def range_with_a_default_step(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return range_(start, limit, delta or constant(1, start.dtype))


@converts_extension("com.microsoft.ExpandDims")
def expand_dims(x: Tensor, axis: Tensor) -> Tensor:
    return views.with_shape(x, with_ones(x.shape, checked_axes(exactly(axis, "axes", 1), x.ndim + 1)))


@converts_extension("com.microsoft.UnfoldTensor")
def unfold_tensor(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    return patches.unfold(x, dim, size, step)
