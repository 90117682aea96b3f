"""Operators that move between an image and its patches: pixel shuffles, unfolding and deformable convolution."""

from dynvm.errors import ShapeError
from dynvm.ir import sizes
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.conditions import all_at_least
from dynvm.ops.convolution import Geometry
from dynvm.ops.creation import positions
from dynvm.ops.indexing import Lookup, take
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import positive, shaped
from dynvm.ops.padding import pad
from dynvm.ops.primitive import axis_of, common_dtype
from dynvm.ops.sampling import counting, precise, reduce_taps, sample


def _block_order(x: Tensor, block: int, channels_first: bool) -> list[int]:
    """The transposition from the axes of a tensor whose blocks lie in its channels to [n, c, h, row, w, column]."""
    if x.ndim != 4:
        raise ShapeError(f"moving blocks needs the axes [n, c, h, w], but the shape is {list(x.shape)}")
    positive(block, "blocksize")
    return [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2]


def _divided(x: Tensor, axis: int, divisor: int) -> Size:
    require(sizes.equal(x.shape[axis] % divisor, 0), f"axis {axis} of ", x.shape, f" is no multiple of {divisor}")
    return x.shape[axis] // divisor


def depth_to_space(x: Tensor, block: int, channels_first: bool = True) -> Tensor:
    """Spread the channels of each pixel over a square of `block` by `block` pixels.

    They lie as [channel, row, column] if `channels_first`, as in a pixel shuffle, and else as [row, column, channel].
    """
    order = _block_order(x, block, channels_first)
    channels = _divided(x, 1, block**2)
    batch, _, height, width = x.shape
    spread = (batch, channels, height, block, width, block)
    blocks = views.transpose(views.with_shape(x, [spread[order.index(axis)] for axis in range(6)]), order)
    return views.with_shape(blocks, (batch, channels, height * block, width * block))


def space_to_depth(x: Tensor, block: int, channels_first: bool = True) -> Tensor:
    """The inverse of `depth_to_space`."""
    order = _block_order(x, block, channels_first)
    height = _divided(x, 2, block)
    width = _divided(x, 3, block)
    batch, channels = x.shape[:2]
    spread = views.with_shape(x, (batch, channels, height, block, width, block))
    blocks = views.transpose(spread, [order.index(axis) for axis in range(6)])
    return views.with_shape(blocks, (batch, channels * block**2, height, width))


def _window_counts(image: Shape, window: Shape, geometry: Geometry) -> Shape:
    """How many places the window takes along each axis."""
    axes = zip(image, window, geometry.dilations, geometry.before, geometry.after)
    spans = [size + before + after - dilation * (taps - 1) for size, taps, dilation, before, after in axes]
    require(all_at_least(1, spans), "the window ", window, " exceeds the image ", image)
    return tuple(sizes.maximum(span - 1, 0) // stride + 1 for span, stride in zip(spans, geometry.strides))


def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    """The runs of `size` entries along `axis` that start at every `step`. A run lies along a new last axis."""
    axis = axis_of(axis, x.ndim)
    spare = x.shape[axis] - positive(size, "size")
    require(sizes.less_equal(0, spare), f"axis {axis} of ", x.shape, f" is shorter than a run of {size}")
    runs = (sizes.maximum(spare, 0) // positive(step, "step") + 1, size)
    places = ew.add(ew.multiply(positions(runs, 0), step), positions(runs, 1))
    return views.move_axis(take(x, places, axis), axis + 1, -1)


def im2col(x: Tensor, block: Shape, geometry: Geometry) -> Tensor:
    """The blocks of `x[batch, channels, *image]`, as `[batch, channels * prod(block), places]`."""
    counts = _window_counts(x.shape[2:], block, geometry)
    rank = x.ndim + len(block)
    # The indices have the axes [batch, channel, *tap, *place].
    indices = [counting(size, axis, rank) for axis, size in enumerate(x.shape[:2])]
    for axis, (taps, count) in enumerate(zip(block, counts)):
        tap = ew.multiply(counting(taps, 2 + axis, rank), geometry.dilations[axis])
        indices.append(ew.add(ew.multiply(counting(count, x.ndim + axis, rank), geometry.strides[axis]), tap))
    blocks = apply(Lookup(), pad(x, (0, 0, *geometry.before), (0, 0, *geometry.after)), *indices)
    return views.with_shape(blocks, (x.shape[0], x.shape[1] * sizes.product(block), sizes.product(counts)))


def col2im(x: Tensor, image: Shape, block: Shape, geometry: Geometry) -> Tensor:
    """Add the blocks of `x[batch, channels * prod(block), places]` into an image, each at its place.

    Each pixel sums what the blocks that cover it hold there, so no two threads write one place.
    """
    rank = len(image)
    require(all_at_least(1, block), "block_shape must be positive, but is ", block)
    require(all_at_least(0, image), "image_shape has a negative size: ", image)
    image = tuple(sizes.maximum(size, 0) for size in image)
    block = tuple(sizes.maximum(size, 1) for size in block)
    counts = _window_counts(image, block, geometry)
    channels = x.shape[1] // sizes.product(block)
    x = shaped(x, "the input", None, channels * sizes.product(block), sizes.product(counts))
    x = views.with_shape(x, (x.shape[0], channels, *block, *counts))

    # The terms have the axes [batch, channel, *tap, *pixel]. At most one block has a given tap on a given pixel.
    indices = [counting(size, axis, x.ndim) for axis, size in enumerate(x.shape[: 2 + rank])]
    covers = []
    for axis, (size, stride, count) in enumerate(zip(image, geometry.strides, counts)):
        pixel = ew.add(counting(size, 2 + rank + axis, x.ndim), scalar(geometry.before[axis]))
        start = ew.subtract(pixel, ew.multiply(indices[2 + axis], geometry.dilations[axis]))
        place = ew.clip(ew.divide(start, stride), 0, scalar(count - 1))
        indices.append(place)
        covers.append(ew.equal(ew.multiply(place, stride), start))
    terms = apply(Lookup(), x, *indices)
    for is_covered in covers:
        terms = ew.where(is_covered, terms, 0)
    return reduce_taps("max" if x.dtype.kind == "bool" else "add", terms, range(2, 2 + rank))


def _share(count: Size, groups: int, what: str) -> Size:
    require(sizes.equal(count % groups, 0), count, f" {what} cannot make {groups} groups")
    return count // groups


def deformable_conv(
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    geometry: Geometry,
    offset_groups: int = 1,
) -> Tensor:
    """A convolution in which each tap is moved by its own `offset`, and weighed by its `mask`.

    The channels fall into `offset_groups` that move apart. For each of those and each tap, `offset` has a channel for
    each axis of the image, and `mask` has one. The windows are sampled into columns, which the filters then multiply.
    """
    require(all_at_least(1, [offset_groups]), "offset_group must be positive, but is ", (offset_groups,))
    dtype = common_dtype("a deformable convolution", x, weights, offset, kinds=ew.FLOATS)
    rank = x.ndim - 2
    groups = geometry.groups
    batch, channels = x.shape[:2]
    filters = weights.shape[0]
    window = weights.shape[2:]
    weights = shaped(weights, "W", filters, _share(channels, groups, "channels"), *window)
    counts = _window_counts(x.shape[2:], window, geometry)
    taps = sizes.product(window)
    points = sizes.product(counts)
    x, weights, offset = precise(x, weights, shaped(offset, "offset", batch, offset_groups * taps * rank, *counts))

    # Each offset group is sampled as an image of its own.
    images = batch * offset_groups
    offset = views.with_shape(offset, (images, *window, rank, *counts))

    def place(axis: int) -> Tensor:
        tap = ew.multiply(counting(window[axis], 1 + axis, offset.ndim), geometry.dilations[axis])
        start = ew.multiply(counting(counts[axis], 2 + rank + axis, offset.ndim), geometry.strides[axis])
        start = ew.subtract(start, scalar(geometry.before[axis]))
        moved = ew.add(views.narrow(offset, 1 + rank, axis, 1), ew.cast(ew.add(start, tap), x.dtype))
        return views.with_shape(moved, (images, taps * points))

    x = views.with_shape(x, (images, _share(channels, offset_groups, "channels"), *x.shape[2:]))
    columns = sample(x, [place(axis) for axis in range(rank)], "linear", "zeros")
    if mask is not None:
        mask = ew.cast(shaped(mask, "the mask", batch, offset_groups * taps, *counts), x.dtype)
        columns = ew.multiply(columns, views.with_shape(mask, (images, 1, taps * points)))

    depth = weights.shape[1] * taps
    weights = views.with_shape(weights, (groups, _share(filters, groups, "filters"), depth))
    y = matmul(weights, views.with_shape(columns, (batch, groups, depth, points)))
    y = views.with_shape(y, (batch, filters, *counts))
    if bias is not None:
        y = ew.add(y, views.unsqueeze(ew.cast(shaped(bias, "the bias", filters), y.dtype), range(1, rank + 1)))
    return ew.cast(y, dtype)
