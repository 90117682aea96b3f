"""The attributes that convolution and pooling share."""

from collections.abc import Sequence
from typing import TypeAlias

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.onnx.registry import one_of
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.builder import current
from dynvm.shape_funcs.windows import same_padding

Integers: TypeAlias = Sequence[int] | None  # an attribute that may be absent


def per_axis(given: Integers, count: int, what: str, least: int = 1) -> tuple[int, ...]:
    """An attribute with `count` entries, none below `least`, which is also their default."""
    if given and len(given) != count:
        raise ShapeError(f"{what} has {len(given)} entries, but the input's rank calls for {count}")
    if given and min(given) < least:
        raise ModelError(f"{what} is {list(given)}, but no entry can be below {least}")
    return tuple(given) if given else (least,) * count


def pad_mode(auto_pad: str) -> str:
    return one_of(auto_pad or "NOTSET", "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def padding_for(
    shape: Shape,
    window: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    auto_pad: str,
    pads: Integers,
) -> tuple[Shape, Shape]:
    """The padding before and after each of the spatial axes, whose sizes are `shape`."""
    mode = pad_mode(auto_pad)
    if mode.startswith("SAME"):
        pairs = [
            current().infer(same_padding, *axis, mode == "SAME_UPPER")
            for axis in zip(shape, window, strides, dilations)
        ]
        return tuple(before for before, _ in pairs), tuple(after for _, after in pairs)
    return explicit_padding(pads if mode == "NOTSET" else None, len(shape))


def explicit_padding(pads: Integers, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The attribute lists the padding before each axis, and then that after each."""
    both = per_axis(pads, 2 * rank, "pads", least=0)
    return both[:rank], both[rank:]
