"""Converters for padding and cropping."""

from collections.abc import Sequence
from typing import Any

from dynvm.frontend.onnx.registry import converts, one_of
from dynvm.frontend.onnx.shape_arguments import checked_axes, exactly, listed, with_entries
from dynvm.ir import sizes
from dynvm.ir.dtypes import float32
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant, require
from dynvm.ops.padding import pad
from dynvm.ops.primitive import axes_of


@converts("Pad")
def pad_(
    x: Tensor, pads: Any, filler: Any = None, axes: Any = None, *, mode: str = "constant", value: float = 0
) -> Tensor:
    one_of(mode, "mode", "constant", "reflect", "edge", "wrap")
    if axes is None:
        chosen: Shape = tuple(range(x.ndim))
    elif isinstance(pads.size, int):
        chosen = checked_axes(exactly(axes, "axes", pads.size // 2), x.ndim)
    else:
        chosen = checked_axes(listed(axes, "axes", x.ndim), x.ndim)
    counts, count = exactly(pads, "pads", 2 * len(chosen)), len(chosen)
    before, after = (with_entries(chosen, side, [0] * x.ndim) for side in (counts[:count], counts[count:]))
    if filler is None or filler.size == 0 or mode != "constant":
        filler = ew.cast(constant(value, float32), x.dtype) if value else None
    return pad(x, before, after, mode, filler and views.reshape(filler, ()))


@converts("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    spans: dict[int, Any] = {}
    before, after = list[Size]([0] * x.ndim), list[Size]([0] * x.ndim)
    for axis, wanted in zip(chosen, exactly(shape, "shape", len(chosen))):
        require(sizes.less_equal(0, wanted), "cannot crop to the size ", wanted)
        kept = sizes.minimum(x.shape[axis], wanted)
        spans[axis] = (x.shape[axis] - kept) // 2, 1, kept
        before[axis] = (wanted - kept) // 2
        after[axis] = wanted - kept - before[axis]
    return pad(views.window(x, spans), before, after)
