"""Converters for pooling. The place of a peak counts from the start of its own channel's image."""

from collections.abc import Sequence

from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.windows import batched, fixed_per_axis, per_axis
from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops import adaptive_pooling, indexing, pooling, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor, scalar
from dynvm.ops.creation import full, positions
from dynvm.ops.operands import as_rows, in_floats
from dynvm.ops.pooling import Windows

Ints = Sequence[int]


def _windows(rank: int, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Windows:
    """The stride is by default the window's size."""
    size = fixed_per_axis(kernel_size, rank, "kernel_size")
    strides = fixed_per_axis(stride or kernel_size, rank, "the stride")
    margins = per_axis(padding, rank, "the padding")
    return Windows(size, strides, fixed_per_axis(dilation, rank, "the dilation"), margins, margins, ceil_mode)


def _places_of_peaks(x: Tensor, windows: Windows) -> Tensor:
    """That of the last NaN in each window, or else of the first peak."""
    image = x.shape[2:]
    area = sizes.product(image)
    first = ew.modulo(pooling.locate_peaks(x, pooling.max_pool(x, windows), windows), scalar(sizes.maximum(area, 1)))
    if not x.dtype.is_float:
        return first
    places = views.with_shape(positions([area], 0), image)
    last_nan = pooling.max_pool(ew.where(ew.is_nan(x), places, -1), windows)
    return ew.where(ew.less(last_nan, 0), first, last_nan)


def _pools_of_rank(rank: int) -> None:
    @converts(f"max_pool{rank}d")
    def max_pool(x: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Tensor:
        windows = _windows(rank, kernel_size, stride, padding, dilation, ceil_mode)
        return batched(x, rank, lambda images: pooling.max_pool(images, windows))

    @converts(f"max_pool{rank}d_with_indices")
    def max_pool_with_indices(
        x: Tensor, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
    ) -> tuple[Tensor, Tensor]:
        windows = _windows(rank, kernel_size, stride, padding, dilation, ceil_mode)
        peaks = batched(x, rank, lambda images: pooling.max_pool(images, windows))
        return peaks, batched(x, rank, lambda images: _places_of_peaks(images, windows))

    @converts(f"avg_pool{rank}d")
    def average_pool(
        x: Tensor,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None = None,
    ) -> Tensor:
        windows = _windows(rank, kernel_size, stride, padding, [1], ceil_mode)

        def average(images: Tensor) -> Tensor:
            if divisor_override is None:
                return in_floats(pooling.average_pool)(images, windows, count_include_pad)
            return ew.divide(pooling.sum_pool(images, windows), divisor_override)

        return batched(x, rank, average)

    @converts(f"adaptive_avg_pool{rank}d", *([f"_adaptive_avg_pool{rank}d"] if rank > 1 else []))
    def adaptive_average_pool(x: Tensor, output_size: Sequence[Size]) -> Tensor:
        return adaptive_pooling.adaptive_average_pool(x, per_axis(output_size, rank, "output_size"))

    @converts(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Tensor, output_size: Sequence[Size]) -> tuple[Tensor, Tensor]:
        return adaptive_pooling.adaptive_max_pool(x, per_axis(output_size, rank, "output_size"))


for _rank in 1, 2, 3:
    _pools_of_rank(_rank)


@converts("max_pool2d_with_indices_backward")
def max_pool_gradient(
    gradient: Tensor,
    x: Tensor,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    zeros = as_rows(full(x.shape, 0, gradient.dtype), -2)
    totals = indexing.scatter_along(zeros, as_rows(indices, -2), as_rows(gradient, -2), -1, "add")
    return views.with_shape(totals, x.shape)
