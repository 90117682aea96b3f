"""PyTorch's conventions for images and the windows that slide over them."""

from collections.abc import Callable, Sequence

from dynvm.errors import ShapeError, UnsupportedError
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import views
from dynvm.ops.builder import Tensor
from dynvm.ops.operands import ranked


def per_axis(given: Sequence[Size], rank: int, what: str) -> Shape:
    """A single entry stands for every axis."""
    if len(given) not in (1, rank):
        raise ShapeError(f"{what} has {len(given)} entries, but the image has {rank} axes")
    return tuple(given) * rank if len(given) == 1 else tuple(given)


def fixed_per_axis(given: Sequence[Size], rank: int, what: str) -> tuple[int, ...]:
    entries = tuple(entry for entry in per_axis(given, rank, what) if isinstance(entry, int))
    if len(entries) != rank:
        raise UnsupportedError(f"{what} must be a constant")
    return entries


def batched(x: Tensor, rank: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of `[batch, channels, *image]` to `x`, which may lack the batch. The image has `rank` axes."""
    if len(ranked(x, "the input", rank + 1, rank + 2)) == rank + 2:
        return function(x)
    return views.squeeze(function(views.unsqueeze(x, [0])), [0])
