"""Shape arithmetic for axes that may be known only at run time.

Such an axis is a size, and what depends on it is a select over sizes, which folds away if the axis is constant.
"""

import itertools
from collections.abc import Sequence

from dynvm.ir import sizes
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.builder import require
from dynvm.ops.conditions import between, from_start


def checked_axes(axes: Shape, rank: int) -> Shape:
    """`axes`, which must be in range and differ, with each negative one counted from the end."""
    for axis in axes:
        require(between(-rank, axis, rank - 1), "axis ", axis, f" is out of range for rank {rank}")
    found = tuple(from_start(axis, rank) for axis in axes)
    for a, b in itertools.combinations(found, 2):
        require(1 - sizes.equal(a, b), "the axes ", axes, " name one axis twice")
    return found


def with_entries(axes: Shape, values: Sequence[Size], defaults: Sequence[Size]) -> Shape:
    """`defaults`, with each of `values` in the place that the same entry of the checked `axes` names."""
    return tuple(_lookup(place, axes, values, default) for place, default in enumerate(defaults))


def named(axes: Shape, rank: int) -> Shape:
    """For each axis, whether it is among the checked `axes`."""
    return tuple(sizes.maximum(0, *(sizes.equal(axis, place) for axis in axes)) for place in range(rank))


def around(shape: Shape, axis: Size) -> Shape:
    """The axes before the checked `axis`, itself and the axes after it, as three sizes whichever it is."""
    outer = sizes.product(sizes.select(sizes.less(other, axis), n, 1) for other, n in enumerate(shape))
    own = sizes.product(sizes.select(sizes.equal(other, axis), n, 1) for other, n in enumerate(shape))
    inner = sizes.product(sizes.select(sizes.less(axis, other), n, 1) for other, n in enumerate(shape))
    return outer, own, inner


def without(shape: Shape, axes: Shape) -> Shape:
    """`shape` less the checked `axes`."""
    places = _places_among_the_rest(axes, len(shape))
    return tuple(_lookup(place, places, shape, 1) for place in range(len(shape) - len(axes)))


def with_ones(shape: Shape, axes: Shape) -> Shape:
    """`shape` with sizes of 1 inserted, so that they are at the checked `axes`."""
    places = _places_among_the_rest(axes, len(shape) + len(axes))
    return tuple(_lookup(place, range(len(shape)), shape, 1) for place in places)


def _places_among_the_rest(axes: Shape, rank: int) -> Shape:
    """For each axis, its position once `axes` are gone, or -1 if it is one of them."""
    gone = named(axes, rank)
    return tuple(sizes.select(gone[axis], -1, axis - sum(gone[:axis])) for axis in range(rank))


def _lookup(key: Size, keys: Sequence[Size], values: Sequence[Size], default: Size) -> Size:
    for other, value in zip(keys, values, strict=True):
        default = sizes.select(sizes.equal(key, other), value, default)
    return default
