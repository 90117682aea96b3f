"""Conditions on sizes that many operators require, and the checks that always read the same."""

from collections.abc import Iterable, Sequence

from dynvm.ir import sizes
from dynvm.ir.sizes import Size
from dynvm.ops.builder import Tensor, require


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> Size:
    return sizes.minimum(1, *map(sizes.equal, a, b)) if len(a) == len(b) else 0


def all_at_least(least: int, values: Iterable[Size]) -> Size:
    return sizes.minimum(1, *(sizes.less_equal(least, value) for value in values))


def between(low: Size, value: Size, high: Size) -> Size:
    """Both ends count."""
    return sizes.minimum(sizes.less_equal(low, value), sizes.less_equal(value, high))


def broadcasts_to(own: Sequence[Size], shape: Sequence[Size]) -> Size:
    """Whether `own` broadcasts to `shape` without enlarging it."""
    fits = (sizes.maximum(sizes.equal(n, full), sizes.equal(n, 1)) for n, full in zip(own[::-1], shape[::-1]))
    return sizes.minimum(int(len(own) <= len(shape)), *fits)


def broadcastable(x: Tensor, shape: Sequence[Size], what: str = "") -> Tensor:
    """`x` as it is, checked to broadcast to `shape`."""
    require(broadcasts_to(x.shape, shape), f"cannot broadcast {what}", x.shape, " to ", shape)
    return x


def from_start(at: Size, size: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return sizes.select(sizes.less(at, 0), at + size, at)


def checked_position(at: Size, size: Size) -> Size:
    """`from_start`, checked to lie on an axis of this `size`."""
    require(between(-size, at, size - 1), "index ", at, " is out of range for an axis of size ", size)
    return from_start(at, size)
