"""Lists of sizes and of axes, whose entries, and even whose length, may be known only at run time.

Older opsets give such a list as an attribute, and newer ones as an input. Its entries become sizes, for which
`ops.axes` has the arithmetic. Only an unknown length forks the path.
"""

from typing import TypeAlias

from dynvm.ir import sizes
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.axes import checked_axes
from dynvm.ops.builder import Tensor, current, require
from dynvm.ops.conditions import from_start
from dynvm.ops.ranks import MOST_AXES
from dynvm.ops.views import with_shape

ListArgument: TypeAlias = Tensor | list[int]


def length_of(given: ListArgument) -> Size:
    return given.size if isinstance(given, Tensor) else len(given)


def sizes_from(given: ListArgument) -> Shape:
    """The entries of a list whose length is fixed."""
    if not isinstance(given, Tensor):
        given = current().from_sizes(tuple(given), (len(given),))
    return current().elements(given)


def decided(count: Size, most: int, what: str) -> int:
    """`count` as a number, on a path of its own for each that it can be."""
    if isinstance(count, int):
        return count
    require(sizes.less_equal(count, most), f"{what} is ", count, f", but can be at most {most}")
    return next((n for n in range(most) if current().decide(sizes.equal(count, n))), most)


def listed(given: ListArgument, what: str, most: int = MOST_AXES) -> Shape:
    """The entries of a list. If its length is not fixed, it can be up to `most`."""
    if isinstance(given, Tensor) and not isinstance(given.size, int):
        given = with_shape(given, [decided(given.size, most, f"the number of {what}")])
    return sizes_from(given)


def exactly(given: ListArgument, what: str, length: int) -> Shape:
    """The entries of a list that must have `length` of them."""
    count = length_of(given)
    require(sizes.equal(count, length), f"the number of {what} is ", count, f", but must be {length}")
    if isinstance(given, Tensor) and not isinstance(count, int):
        given = with_shape(given, [length])
    return listed(given, what)


def set_of_axes(given: ListArgument, rank: int) -> Shape:
    """`checked_axes` of a list in which, as in ONNX Runtime, an axis counts once however often it is named.

    Axes that only the run knows must still differ, since their number decides a rank.
    """
    distinct = {from_start(axis, rank): axis for axis in listed(given, "axes", rank)}
    return checked_axes(tuple(distinct.values()), rank)
