"""Schedules: the loops that visit a tensor's elements. Each step checks that it is legal, then gives a new schedule."""

from __future__ import annotations

import attrs

from dynvm.errors import ScriptError
from dynvm.ir import sizes
from dynvm.ir.indexing import unravel
from dynvm.ir.loops import LoopKind
from dynvm.ir.sizes import Shape, Size, Symbol


@attrs.frozen
class Axis:
    var: Symbol
    extent: Size
    kind: LoopKind = "serial"

    @staticmethod
    def over(name: str, extent: Size) -> Axis:
        return Axis(Symbol(name, upper=extent - 1), extent)


@attrs.frozen
class Schedule:
    """`axes` are the loops, outermost first; `index` is the element that they visit. Steps take positions in `axes`."""

    axes: tuple[Axis, ...]
    index: Shape

    @staticmethod
    def row_major(shape: Shape) -> Schedule:
        """One serial loop for each axis whose size is not 1."""
        axes = {position: Axis.over(f"i{position}", extent) for position, extent in enumerate(shape) if extent != 1}
        return Schedule(tuple(axes.values()), tuple(axes[p].var if p in axes else 0 for p in range(len(shape))))

    def fuse(self, first: int, last: int) -> Schedule:
        """Make one loop of the loops from `first` to `last`."""
        old = self._plain(first, last, "fuse")
        extents = tuple(axis.extent for axis in old)
        fused = Axis.over("_".join(axis.var.name for axis in old), sizes.product(extents))
        return self._replace(first, old, (fused,), unravel(fused.var, extents))

    def split(self, position: int, factor: int) -> Schedule:
        """Make two loops of one. The inner runs `factor` times, or fewer at the end."""
        (old,) = self._plain(position, position, "split")
        if factor < 1:
            raise ScriptError(f"cannot split a loop by {factor}")
        outer = Axis.over(f"{old.var.name}_outer", sizes.ceildiv(old.extent, factor))
        exact = old.extent % factor == 0
        inner = Axis.over(old.var.name, factor if exact else sizes.minimum(factor, old.extent - outer.var * factor))
        return self._replace(position, (old,), (outer, inner), (outer.var * factor + inner.var,))

    def parallel(self, position: int) -> Schedule:
        if any(axis.kind == "parallel" for axis in self.axes):
            raise ScriptError("cannot make a second loop parallel: fuse them first")
        return self._mark(position, "parallel")

    def vectorize(self, position: int) -> Schedule:
        if position != len(self.axes) - 1:
            raise ScriptError("only the innermost loop can be vectorized")
        return self._mark(position, "vectorize")

    def _mark(self, position: int, kind: LoopKind) -> Schedule:
        (old,) = self._plain(position, position, kind)
        return self._replace(position, (old,), (attrs.evolve(old, kind=kind),), (old.var,))

    def _plain(self, first: int, last: int, step: str) -> tuple[Axis, ...]:
        if not 0 <= first <= last < len(self.axes):
            raise ScriptError(f"cannot {step} loops {first} to {last} of {len(self.axes)}")
        chosen = self.axes[first : last + 1]
        for axis in chosen:
            if axis.kind != "serial":
                raise ScriptError(f"cannot {step} the loop over {axis.var.name}: it is already {axis.kind}")
            if not sizes.symbols_of([axis.extent]).isdisjoint(other.var for other in chosen):
                raise ScriptError(f"cannot {step} the loop over {axis.var.name}: its length varies with an outer one")
        return chosen

    def _replace(self, at: int, old: tuple[Axis, ...], new: tuple[Axis, ...], values: Shape) -> Schedule:
        change = {axis.var: value for axis, value in zip(old, values)}
        later = (attrs.evolve(a, extent=sizes.substitute(a.extent, change)) for a in self.axes[at + len(old) :])
        return Schedule((*self.axes[:at], *new, *later), tuple(sizes.substitute(i, change) for i in self.index))
