"""Lists of sizes and of axes, whose entries, and even whose length, may be known only at run time.

Entries become selects over sizes, which fold away if they are constant. Only an unknown length forks the path.
"""

import itertools
from collections.abc import Sequence

from dynvm.frontend.onnx.registry import sizes_from
from dynvm.ir import sizes
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.conditions import between, from_start
from dynvm.ops.views import with_shape

MOST_AXES = 8  # in a list whose length nothing else bounds


def decided(count: Size, most: int, what: str) -> int:
    """`count` as a number, on a path of its own for each that it can be."""
    if isinstance(count, int):
        return count
    require(sizes.less_equal(count, most), f"{what} is ", count, f", but can be at most {most}")
    return next((n for n in range(most) if current().decide(sizes.equal(count, n))), most)


def listed(given: Tensor | list[int], what: str, most: int = MOST_AXES) -> Shape:
    """The entries of a list. If its length is not fixed, it can be up to `most`."""
    if isinstance(given, Tensor) and not isinstance(given.size, int):
        given = with_shape(given, [decided(given.size, most, f"the number of {what}")])
    return sizes_from(given)


def exactly(given: Tensor | list[int], what: str, length: int) -> Shape:
    """The entries of a list that must have `length` of them."""
    count = given.size if isinstance(given, Tensor) else len(given)
    require(sizes.equal(count, length), f"the number of {what} is ", count, f", but must be {length}")
    return listed(given if isinstance(count, int) else with_shape(given, [length]), what)  # type: ignore[arg-type]


def checked_axes(axes: Shape, rank: int) -> Shape:
    """`axes`, which must be in range and differ, with each negative one counted from the end."""
    for axis in axes:
        require(between(-rank, axis, rank - 1), "axis ", axis, f" is out of range for rank {rank}")
    found = tuple(from_start(axis, rank) for axis in axes)
    for a, b in itertools.combinations(found, 2):
        require(1 - sizes.equal(a, b), "the axes ", axes, " name one axis twice")
    return found


def set_of_axes(given: Tensor | list[int], rank: int) -> Shape:
    """`checked_axes` of a list in which, as in ONNX Runtime, an axis counts once however often it is named.

    Axes that only the run knows must still differ, since their number decides a rank.
    """
    distinct = {from_start(axis, rank): axis for axis in listed(given, "axes", rank)}
    return checked_axes(tuple(distinct.values()), rank)


def with_entries(axes: Shape, values: Sequence[Size], defaults: Sequence[Size]) -> Shape:
    """`defaults`, with each of `values` in the place that the same entry of the checked `axes` names."""
    return tuple(_lookup(place, axes, values, default) for place, default in enumerate(defaults))


def named(axes: Shape, rank: int) -> Shape:
    """For each axis, whether it is among the checked `axes`."""
    return tuple(sizes.maximum(0, *(sizes.equal(axis, place) for axis in axes)) for place in range(rank))


def around(shape: Shape, axis: Size) -> Shape:
    """The axes before the checked `axis`, itself and the axes after it, as three sizes whichever it is."""
    return tuple(
        sizes.product(sizes.select(belongs(other, axis), n, 1) for other, n in enumerate(shape))
        for belongs in (sizes.less, sizes.equal, lambda a, b: sizes.less(b, a))
    )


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
