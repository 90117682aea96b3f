"""Cuts a tensor into a sequence, and joins a sequence into a tensor. Only the run need know the number of parts."""

from collections.abc import Callable

from dynvm.ir import sizes
from dynvm.ir.objects import lacks_rank
from dynvm.ir.sizes import Size
from dynvm.ops import lists, ranks, views
from dynvm.ops.builder import Tensor, only_element, require, scalar
from dynvm.ops.looping import Step, loop
from dynvm.ops.primitive import axis_of
from dynvm.ops.reductions import reduce


def _cut(
    x: Tensor, axis: int, count: Size, length_of: Callable[[Size, Size], Size], drops_axis: bool = False
) -> Tensor:
    """So many parts, one after another. `length_of` takes a part's number and its start."""

    def iteration(counter: Size, state: list[Tensor]) -> Step:
        items = state[0]
        start = only_element(state[1])
        length = length_of(counter, start)
        part = views.narrow(x, axis, start, length)
        if drops_axis:
            part = views.squeeze(part, [axis])
        return Step([lists.insert(items, part), scalar(start + length)])

    return loop(count, [lists.empty_sequence(x.dtype), scalar(0)], iteration, idle=[]).state[0]


def unbind(x: Tensor, axis: int) -> Tensor:
    """Each entry along `axis`, without that axis."""
    axis = axis_of(axis, x.ndim)
    return _cut(x, axis, x.shape[axis], lambda number, start: 1, drops_axis=True)


def split_evenly(x: Tensor, axis: int, each: Size) -> Tensor:
    """Parts of the positive length `each`. The last may be shorter."""
    axis = axis_of(axis, x.ndim)
    total = x.shape[axis]

    def length_of(number: Size, start: Size) -> Size:
        return 1 if each == 1 else sizes.minimum(each, total - number * each)

    return _cut(x, axis, sizes.ceildiv(total, each), length_of)


def split_by_lengths(x: Tensor, axis: int, lengths: Tensor) -> Tensor:
    axis = axis_of(axis, x.ndim)
    total = x.shape[axis]
    given = only_element(reduce("add", lengths, range(lengths.ndim)))
    require(sizes.equal(given, total), f"cannot split axis {axis} of ", x.shape, " into parts that add up to ", given)

    def length_of(number: Size, start: Size) -> Size:
        length = only_element(views.narrow(lengths, 0, number, 1))
        fits = sizes.minimum(sizes.less_equal(0, length), sizes.less_equal(start + length, total))
        require(fits, "a part of length ", length, " does not fit from ", start, " in an axis of size ", total)
        return length

    return _cut(x, axis, lengths.size, length_of)


def join_items(items: Tensor, axis: int, stacked: bool) -> Tensor:
    """The tensors of a list, joined along one of their axes or, if `stacked`, along a new one."""
    count = lists.length(items)
    require(sizes.less(0, count), "cannot concatenate an empty sequence")
    rank = ranks.unboxed(lists.item_or_box(items, 0)).ndim if lacks_rank(items.value.type) else None

    def part(counter: Size, state: list[Tensor]) -> Step:
        x = lists.item_or_box(items, counter)
        if rank is not None:
            x = ranks.within(ranks.unboxed(x), rank, rank, "an item of the sequence")
        return Step([], [views.unsqueeze(x, [0]) if stacked else views.move_axis(x, axis, 0)])

    return views.move_axis(loop(count, [], part).parts[0], 0, axis)
