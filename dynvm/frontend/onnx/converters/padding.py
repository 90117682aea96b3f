"""Converters for padding and cropping."""

from collections.abc import Sequence

from dynvm.frontend.onnx.registry import converts, converts_extension, one_of
from dynvm.frontend.onnx.shape_arguments import ListArgument, exactly, length_of, listed
from dynvm.ir.dtypes import float32
from dynvm.ir.sizes import Shape
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.axes import checked_axes, with_entries
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.padding import centre_crop_or_pad, pad
from dynvm.ops.primitive import axes_of


@converts("Pad")
def pad_(
    x: Tensor,
    pads: ListArgument,
    filler: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    one_of(mode, "mode", "constant", "reflect", "edge", "wrap")
    if axes is None:
        chosen: Shape = tuple(range(x.ndim))
    elif isinstance(given := length_of(pads), int):
        chosen = checked_axes(exactly(axes, "axes", given // 2), x.ndim)
    else:
        chosen = checked_axes(listed(axes, "axes", x.ndim), x.ndim)
    counts = exactly(pads, "pads", 2 * len(chosen))
    before = with_entries(chosen, counts[: len(chosen)], [0] * x.ndim)
    after = with_entries(chosen, counts[len(chosen) :], [0] * x.ndim)
    if filler is None or filler.size == 0 or mode != "constant":
        filler = ew.cast(constant(value, float32), x.dtype) if value else None
    return pad(x, before, after, mode, filler and views.reshape(filler, ()))


@converts_extension("com.microsoft.Pad")
def pad_all_axes(x: Tensor, pads: Tensor, filler: Tensor | None = None, *, mode: str = "constant") -> Tensor:
    return pad_(x, pads, filler, mode=mode)


@converts("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    return centre_crop_or_pad(x, dict(zip(chosen, exactly(shape, "shape", len(chosen)))))
