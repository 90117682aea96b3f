"""Reading and writing `x[...]` with slices, integers, arrays and masks, as NumPy and PyTorch both mean it.

A front end first makes the index uniform, so that each of its parts addresses exactly one axis.
"""

import attrs

from dynvm.ir import sizes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import Shape, Size
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, apply, current, require, scalar
from dynvm.ops.conditions import same_shape
from dynvm.ops.creation import positions
from dynvm.ops.indexing import GatherND, ScatterND, take
from dynvm.ops.operands import stretched

COMBINE = {"set": lambda old, new: new, "add": ew.add, "mul": ew.multiply, "min": ew.minimum, "max": ew.maximum}


@attrs.frozen
class Subscript:
    """Each axis of `base` is in one of `spans`, `points` and `picks`."""

    base: Tensor
    spans: dict[int, tuple[Size, Size, Size]]  # start, step and count
    points: dict[int, Size]
    picks: dict[int, Tensor]
    block: Shape  # what the picks broadcast to
    place: int  # of the block, among the spans' axes in the result

    @property
    def shape(self) -> Shape:
        counts = tuple(count for *_, count in self.spans.values())
        return current().facts.simplify_shape(counts[: self.place] + self.block + counts[self.place :])

    def read(self) -> Tensor:
        cut = views.window(self.base, self.spans | {axis: (at, 1, 1) for axis, at in self.points.items()})
        kept = [axis for axis in range(cut.ndim) if axis not in self.points]
        cut = views.with_shape(cut, [cut.shape[axis] for axis in kept])
        picked, others = ([kept.index(axis) for axis in axes] for axes in (self.picks, self.spans))
        if not picked:
            return cut
        if len(picked) == 1:
            (pick,) = self.picks.values()
            return take(views.move_axis(cut, picked[0], self.place), pick, self.place)
        addresses = _addresses(list(self.picks.values()), self.block)
        cut = apply(GatherND(len(picked)), views.transpose(cut, picked + others), addresses)
        block, rest = range(len(self.block)), range(len(self.block), cut.ndim)
        return views.transpose(cut, [*rest[: self.place], *block, *rest[self.place :]])

    def write(self, value: Tensor, combine: str = "set") -> Tensor:
        """`base` with `value` combined into what `read` gives. Repeated indices take effect in order."""
        base, shape = self.base, self.shape
        while value.ndim > len(shape):
            require(sizes.equal(value.shape[0], 1), "cannot broadcast ", value.shape, " to ", shape)
            value = views.squeeze(value, [0])
        value, depth = stretched(value, shape), base.ndim
        while depth and self.spans.get(depth - 1) == (0, 1, base.shape[depth - 1]):  # whole rows need no addresses
            depth -= 1
        if depth == 0:
            return COMBINE[combine](base, value)
        lead, after = shape[: len(shape) - (base.ndim - depth)], self.place + len(self.block)
        coordinates = {axis: scalar(at) for axis, at in self.points.items()}
        for axis, pick in self.picks.items():
            coordinates[axis] = views.with_shape(pick, pick.shape + (1,) * (len(lead) - after))
        for at, (axis, (start, step, _)) in enumerate(self.spans.items()):
            if axis < depth:
                counting = positions(lead, at if at < self.place else at + len(self.block))
                coordinates[axis] = ew.add(ew.multiply(counting, scalar(step)), scalar(start))
        addresses = _addresses([coordinates[at] for at in range(depth)], lead)
        return apply(ScatterND(depth, combine), base, addresses, value)


def check_mask(mask: Tensor, covered: Shape) -> None:
    same = same_shape(mask.shape, covered)
    require(same, "a mask of shape ", mask.shape, " cannot select from axes of sizes ", covered)


def _addresses(coordinates: list[Tensor], shape: Shape) -> Tensor:
    """The coordinates, broadcast to `shape` and stacked along a last axis."""
    columns = [views.with_shape(views.expand(ew.cast(each, int64), shape), (*shape, 1)) for each in coordinates]
    return views.concat(columns, -1)
