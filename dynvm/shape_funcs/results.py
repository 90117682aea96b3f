"""What a shape function returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import attrs
import numpy as np

from dynvm.hybrid.intrinsics import AtMost
from dynvm.hybrid.lowering import Lowering
from dynvm.hybrid.values import described
from dynvm.ir.exprs import Integer
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Shape, Size

Extent: TypeAlias = Size | AtMost


@attrs.frozen(eq=False)
class OutputShapes:
    """The shape of each output. `several` is whether they were given as a tuple of shapes, even of only one."""

    shapes: tuple[tuple[Extent, ...], ...]
    several: bool

    @staticmethod
    def of(result: object) -> OutputShapes:
        """Take what a shape function has returned. A `TypeError` says what is wrong with its form."""
        given: tuple[object, ...] = (result,)
        several = False
        if isinstance(result, tuple) and result and isinstance(result[0], tuple):
            given = result
            several = True
        shapes = []
        for shape in given:
            if not isinstance(shape, tuple):
                problem = f"a shape function must return a tuple of sizes, not {described(shape)}"
                hint = "a vector has the shape `(n,)`, and several outputs have a tuple of shapes"
                raise TypeError(f"{problem}\n  hint: {hint}")
            shapes.append(shape)
        for shape in shapes:
            for size in map(_bound_of, shape):
                Lowering.integer(size.item() if isinstance(size, np.generic) else size, "a size")
        return OutputShapes(tuple(shapes), several)

    @property
    def bounds(self) -> tuple[Shape, ...]:
        """The shapes, with its bound in place of each `at_most`."""
        return tuple(tuple(map(_bound_of, shape)) for shape in self.shapes)

    @property
    def counts(self) -> list[AtMost]:
        """The sizes that the kernel must report: one for each call of `at_most`, in the order of their first use."""
        return list(dict.fromkeys(size for shape in self.shapes for size in shape if isinstance(size, AtMost)))

    @property
    def count_numbers(self) -> tuple[tuple[int | None, ...], ...]:
        """For each axis of each output, the position of its size among the `counts`, if it is one."""
        numbers: dict[Extent, int] = {count: number for number, count in enumerate(self.counts)}
        return tuple(tuple(numbers.get(size) for size in shape) for shape in self.shapes)

    def map(self, change: Callable[[Size], Size]) -> OutputShapes:
        """The shapes with `change` applied to each size, and to each bound once."""
        counts = {count: AtMost(change(count.bound)) for count in self.counts}
        shapes = tuple(
            tuple(counts[size] if isinstance(size, AtMost) else change(size) for size in shape) for shape in self.shapes
        )
        return OutputShapes(shapes, self.several)


def _bound_of(size: Extent) -> Size:
    return size.bound if isinstance(size, AtMost) else size


def unfit_size(size: Integer, axis: int) -> Message:
    return Message.of("the shape function gives a size of ", size, f" for axis {axis}")
