"""The loops that visit one tensor's elements, and the steps that rearrange them.

Each step checks that it is legal, then gives a new nest. No loop's extent depends on another loop, so any two can be
swapped or fused: a split that does not divide leaves a *limit*, which lowering turns into a shorter loop or a test.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from dynvm.errors import ScheduleError
from dynvm.ir import sizes
from dynvm.ir.indexing import unravel
from dynvm.ir.loops import LoopKind
from dynvm.ir.sizes import Shape, Size, Symbol

MOST_UNROLLED = 256  # copies of one statement
_LARGEST_STEP = 1 << 32  # so that no index overflows
_DONE = {
    **{"parallel": "parallel", "vectorize": "vectorized", "unroll": "unrolled"},
    **{"block": "bound to blocks", "thread": "bound to threads"},
}


@attrs.frozen
class Axis:
    var: Symbol
    extent: Size
    reduces: bool = False
    kind: LoopKind = "serial"

    @staticmethod
    def over(name: str, extent: Size, reduces: bool = False) -> Axis:
        return Axis(Symbol(name, upper=extent - 1), extent, reduces)

    def __str__(self) -> str:
        return self.var.name


@attrs.frozen
class Nest:
    """`axes` are the loops, outermost first, and steps take positions among them.

    `index` is the element that they visit, followed by the index of its reduction. They visit it only where all of
    `limits` are positive.
    """

    axes: tuple[Axis, ...]
    index: Shape
    limits: Shape = ()

    @staticmethod
    def of(axes: Sequence[Axis]) -> Nest:
        return Nest(tuple(axes), tuple(axis.var for axis in axes))

    @staticmethod
    def row_major(shape: Shape) -> Nest:
        """One serial loop for each axis whose size is not 1."""
        axes = {position: Axis.over(f"i{position}", extent) for position, extent in enumerate(shape) if extent != 1}
        return Nest(tuple(axes.values()), tuple(axes[p].var if p in axes else 0 for p in range(len(shape))))

    @property
    def first_reduction(self) -> int:
        """The position of the outermost reduction loop, or else the number of loops."""
        return next((at for at, axis in enumerate(self.axes) if axis.reduces), len(self.axes))

    @property
    def tile(self) -> tuple[Axis, ...]:
        """The loops over elements that are inside a reduction loop. Their partial results are kept in memory."""
        return tuple(axis for axis in self.axes[self.first_reduction :] if not axis.reduces)

    def of_kind(self, kind: LoopKind) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind == kind]

    # Steps

    def fuse(self, first: int, last: int) -> Nest:
        """Make one loop of the loops from `first` to `last`."""
        old = self._plain(first, last)
        if len({axis.reduces for axis in old}) > 1:
            raise ScheduleError("a reduction loop cannot be one loop with a loop over elements")
        extents = tuple(axis.extent for axis in old)
        fused = Axis.over("_".join(map(str, old)), sizes.product(extents), old[0].reduces)
        return self._replace(first, old, (fused,), unravel(fused.var, extents))

    def split(self, position: int, factor: int, is_outer: bool = False) -> Nest:
        """Make two loops of one. `factor` is the extent of the inner one, unless it `is_outer`."""
        (old,) = self._plain(position, position)
        if not 1 <= factor <= _LARGEST_STEP:
            raise ScheduleError(f"the factor must be from 1 to 2**32, not {factor}")
        other = sizes.ceildiv(old.extent, factor)
        outer = Axis.over(f"{old}_outer", factor if is_outer else other, old.reduces)
        inner = Axis.over(f"{old}_inner", other if is_outer else factor, old.reduces)
        value = outer.var * inner.extent + inner.var
        nest = self._replace(position, (old,), (outer, inner), (value,))
        if any(abs(step) > _LARGEST_STEP for at in nest.index for step in sizes.terms_of(at).values()):
            raise ScheduleError("the factors of its splits multiply to more than 2**32")
        return nest if old.extent % factor == 0 else attrs.evolve(nest, limits=(*nest.limits, old.extent - value))

    def reorder(self, *positions: int) -> Nest:
        """Put these loops in this order, in the places that they have between them."""
        moved = dict(zip(sorted(positions), positions))
        return attrs.evolve(self, axes=tuple(self.axes[moved.get(at, at)] for at in range(len(self.axes))))._checked()

    def parallel(self, position: int) -> Nest:
        return self.mark(position, "parallel")

    def vectorize(self, position: int) -> Nest:
        return self.mark(position, "vectorize")

    def mark(self, position: int, kind: LoopKind) -> Nest:
        """Say how a loop runs: unrolled, in parallel, in vectors, or on a GPU's blocks or threads."""
        (old,) = self._plain(position, position)
        axes = (*self.axes[:position], attrs.evolve(old, kind=kind), *self.axes[position + 1 :])
        return attrs.evolve(self, axes=axes)._checked()

    def renewed(self) -> Nest:
        """The same loops, without the indices that are always 0, and with newer symbols further in.

        Sums of sizes add their older symbols first, which leaves partial sums that can be hoisted.
        """
        axes = [attrs.evolve(axis, var=Symbol(str(axis), upper=axis.extent - 1)) for axis in self.axes]
        values = tuple(0 if axis.extent == 1 else axis.var for axis in axes)
        return self._replace(0, self.axes, tuple(axes), values)

    def _plain(self, first: int, last: int) -> tuple[Axis, ...]:
        assert 0 <= first <= last < len(self.axes)
        for axis in self.axes[first : last + 1]:
            if axis.kind != "serial":
                raise ScheduleError(f"{axis} is already {_DONE[axis.kind]}")
        return self.axes[first : last + 1]

    def _replace(self, at: int, old: tuple[Axis, ...], new: tuple[Axis, ...], values: Shape) -> Nest:
        change = {axis.var: value for axis, value in zip(old, values)}
        index, limits = (tuple(sizes.substitute(size, change) for size in part) for part in (self.index, self.limits))
        return Nest((*self.axes[:at], *new, *self.axes[at + len(old) :]), index, limits)

    def _checked(self) -> Nest:
        for position, axis in enumerate(self.axes):
            if axis.kind != "serial" and (problem := self._problem(axis, self.axes[position + 1 :])):
                raise ScheduleError(problem)
        copies = math.prod(sizes.bounds(axis.extent)[1] for axis in self.of_kind("unroll"))
        if copies > MOST_UNROLLED:
            raise ScheduleError(f"that makes {copies} copies of the loop's body, and the most is {MOST_UNROLLED}")
        return self

    def _problem(self, axis: Axis, inside: tuple[Axis, ...]) -> str | None:
        twin = next((other for other in self.of_kind(axis.kind) if other is not axis), None)
        match axis.kind:
            case "parallel" | "block" if axis.reduces:
                return f"{axis} is a reduction loop, whose iterations all update one element"
            case "parallel" | "vectorize" if twin:
                return f"{axis} and {twin} cannot both be {_DONE[axis.kind]}\n  hint: fuse them first"
            case "vectorize":
                for other in inside:
                    # Lanes over elements may each run a reduction. Lanes of a reduction cannot each store.
                    is_harmless = other.reduces > axis.reduces or (other.extent == 1 and other.reduces == axis.reduces)
                    if other.kind not in ("serial", "unroll") or not is_harmless:
                        hint = "vectorize the innermost loop, or one that holds only plain reduction loops"
                        return f"the vectorized loop {axis} would have {other} inside it\n  hint: {hint}"
            case "unroll" if not isinstance(axis.extent, int):
                hint = "split it by a factor, and unroll the inner loop"
                return f"an unrolled loop needs a fixed extent, but {axis} runs {axis.extent} times\n  hint: {hint}"
            case "thread" if axis.reduces and twin:
                return f"the threads share the reduction over {axis}, so {twin} cannot be bound to them too"
            case "thread" if axis.reduces and self.tile:
                return f"the threads share the reduction over {axis}, so {self.tile[0]} cannot be inside that reduction"
        return None
