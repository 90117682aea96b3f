"""Converters for the Fourier transforms whose result is real. Their input must be real too."""

from collections.abc import Sequence

from dynvm.frontend.torch.registry import converts
from dynvm.frontend.torch.scalars import as_tensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import fourier, padding, views
from dynvm.ops.builder import Tensor, scalar
from dynvm.ops.creation import full, positions
from dynvm.ops.operands import checked_count
from dynvm.ops.primitive import axis_of


def _lengths(x: Tensor, given: Sequence[Size] | None, dims: Sequence[int] | None) -> dict[int, Size]:
    """For each transformed axis, in order, its length in the result. The last holds only half of its spectrum."""
    dims = dims or range(-len(given or x.shape), 0)
    axes = [axis_of(dim, x.ndim) for dim in dims]
    defaults = [*(x.shape[axis] for axis in axes[:-1]), 2 * (x.shape[axes[-1]] - 1)]
    chosen = (default if length == -1 else length for length, default in zip(given or defaults, defaults))
    return {axis: checked_count(length, "the length of a transform", 1) for axis, length in zip(axes, chosen)}


def _from_half_spectrum(x: Tensor, lengths: dict[int, Size]) -> Tensor:
    """The unscaled transform. The missing half is the conjugate of the given one, and so doubles its real part."""
    after = [lengths.get(axis, size) - size for axis, size in enumerate(x.shape)]
    x = views.with_shape(padding.pad(x, [0] * x.ndim, after), [size + more for size, more in zip(x.shape, after)])
    *_, (halved, length) = lengths.items()
    doubled = ew.multiply(positions(x.shape, halved), 2)
    is_own_mirror = ew.equal(ew.modulo(doubled, scalar(length)), 0)
    x = ew.where(is_own_mirror, x, ew.where(ew.less(doubled, scalar(length)), ew.multiply(x, 2), 0))

    signal = views.concat([views.unsqueeze(x, [0]), full((1, *x.shape), 0, float64)], 0)
    for axis in lengths:
        moved = views.move_axis(signal, axis + 1, 1)
        batch = views.with_shape(moved, (*moved.shape[:2], sizes.product(moved.shape[2:])))
        signal = views.move_axis(views.with_shape(fourier.transform(batch, 1), moved.shape), 1, axis + 1)
    return views.pick(signal, 0, 0)


def _transform(name: str, divided_if: str) -> None:
    """`divided_if` is the `norm` under which the result is divided by the number of its points."""

    @converts(f"{name}2", f"{name}n")
    def along_several(
        x: Tensor, s: Sequence[Size] | None, dim: Sequence[int] | None, norm: str | None, *, result: DType
    ) -> Tensor:
        lengths = _lengths(x, s, dim)
        y = _from_half_spectrum(ew.cast(x, float64), lengths)
        points = as_tensor(sizes.product(lengths.values()), float64)
        if norm == "ortho":
            y = ew.divide(y, ew.sqrt(points))
        elif (norm or "backward") == divided_if:
            y = ew.divide(y, points)
        return ew.cast(y, result)

    @converts(name)
    def along_one(x: Tensor, n: Size | None, dim: int, norm: str | None, *, result: DType) -> Tensor:
        return along_several(x, None if n is None else [n], [dim], norm, result=result)


_transform("fft_irfft", divided_if="backward")
_transform("fft_hfft", divided_if="forward")
