"""The converter for `Concat`.

As in ONNX Runtime, an input of length 0 along the axis is skipped, whatever its other sizes: models start a cache or a
list from such a placeholder. The other sizes of the result then come from the first input that is not skipped. Where
possible that input is chosen while compiling, so that later operators know those sizes.
"""

from collections.abc import Sequence

from dynvm.frontend.onnx.registry import converts
from dynvm.ir import sizes
from dynvm.ir.sizes import Shape
from dynvm.ops import views
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.indexing import Take
from dynvm.ops.narrow import Conversion
from dynvm.ops.primitive import axis_of
from dynvm.ops.sources import Reshape
from dynvm.shape_funcs.common import with_axis


@converts("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, inputs[0].ndim)
    if any(x.ndim != inputs[0].ndim for x in inputs):
        return views.concat(inputs, axis)  # which explains the mistake
    leader, shape = _leading_shape(inputs, axis)
    for x in inputs:
        if x is not leader:
            _require_fit(x, shape, axis)
    return views.concat([views.with_shape(x, with_axis(shape, axis, x.shape[axis])) for x in inputs], axis)


def _leading_shape(inputs: Sequence[Tensor], axis: int) -> tuple[Tensor, Shape]:
    """An input that is sure to fit, and the shape whose sizes, but for `axis`, the result has."""
    for x in inputs:
        if current().truth(sizes.less(0, x.shape[axis])):
            return x, x.shape
    candidates = [x for x in inputs if x.shape[axis] != 0] or [inputs[0]]
    if len(candidates) == 2 and _is_given(candidates[0]) and not _is_given(candidates[1]):
        return candidates[1], candidates[1].shape  # what is appended to a cache
    shape = candidates[0].shape
    for x in reversed(candidates):
        shape = tuple(sizes.select(sizes.less(0, x.shape[axis]), own, other) for own, other in zip(x.shape, shape))
    return candidates[0], tuple(map(current().compact, shape))


def _is_given(x: Tensor) -> bool:
    """Whether `x` is an input of the graph, perhaps rearranged or converted."""
    while isinstance(x.op, views.Remap | Reshape | Take | Conversion):
        x = x.inputs[0]
    return x.op is None


def _require_fit(x: Tensor, shape: Shape, axis: int) -> None:
    """`x` must have the other sizes of `shape`, unless it is skipped."""
    for other, (own, wanted) in enumerate(zip(x.shape, shape)):
        if other != axis:
            require(
                sizes.maximum(sizes.equal(x.shape[axis], 0), sizes.equal(wanted, own)),
                *("concat inputs ", shape, " and ", x.shape),
                *(f" disagree on axis {other}: ", wanted, " versus ", own),
                f"\n  hint: every axis but axis {axis} must match, unless that one is empty",
            )
