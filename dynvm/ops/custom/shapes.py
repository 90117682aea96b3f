"""A user's shape function, evaluated on symbols, and the form of what it returns."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from dynvm.errors import ScriptError
from dynvm.hybrid.evaluator import UNDEFINED, Exit
from dynvm.hybrid.intrinsics import AtMost
from dynvm.hybrid.user import UserCode, UserLowering
from dynvm.hybrid.values import described
from dynvm.ir import sizes
from dynvm.ir.graph import map_sizes
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Size
from dynvm.ops.builder import Tensor, current
from dynvm.shape_funcs.symbolic import NeedsDataError, Operand, Symbolic

_MOST_READ = 16  # elements of an operand; a longer one is data to scan, not a list of sizes


def shapes_in(result: Any) -> tuple[tuple[Any, ...], ...]:
    """The shape of each output, from what a shape function returns."""
    shapes = result if has_several(result) else (result,)
    if not all(isinstance(shape, tuple) for shape in shapes):
        wrong = next(shape for shape in shapes if not isinstance(shape, tuple))
        hint = "a vector has the shape `(n,)`, and several outputs have a tuple of shapes"
        raise TypeError(f"a shape function must return a tuple of sizes, not {described(wrong)}\n  hint: {hint}")
    for size in (bound_of(size) for shape in shapes for size in shape):
        UserLowering.integer(size.item() if isinstance(size, np.generic) else size, "a size")
    return shapes


def has_several(result: Any) -> bool:
    return isinstance(result, tuple) and bool(result) and isinstance(result[0], tuple)


def bound_of(size: Any) -> Any:
    return size.bound if isinstance(size, AtMost) else size


def counted(result: Any) -> list[AtMost]:
    """The sizes that the kernel must report: one for each call of `at_most`, in the order of their first use."""
    return list({id(size): size for shape in shapes_in(result) for size in shape if isinstance(size, AtMost)}.values())


def map_result(result: Any, change: Any) -> Any:
    """`result` with `change` applied to each size, and to each bound once."""
    bounds = {id(each): AtMost(change(each.bound)) for each in counted(result)}
    shapes = tuple(tuple(bounds.get(id(size)) or change(size) for size in shape) for shape in shapes_in(result))
    return shapes if has_several(result) else shapes[0]


def unfit_size(size: Any, axis: int) -> Message:
    return Message.of("the shape function gives a size of ", size, f" for axis {axis}")


class _OnSymbols(UserCode, Symbolic):
    def require(self, condition: Any, message: Message) -> None:
        super().require(condition, self.placed(message))

    def jump(self, how: str, value: Any = None) -> Exit:
        if how == "return" and self.frame.depth == 0:
            for shape in shapes_in(value):
                for axis, size in enumerate(map(bound_of, shape)):
                    fits = int(0 <= size <= sizes.MAX_DIM) if isinstance(size, int) else sizes.less_equal(0, size)
                    self.require(fits, unfit_size(size, axis))
        return super().jump(how, value)


def on_symbols(function: Any, inputs: list[Tensor | None]) -> tuple[Any, list[Size]]:
    """What `function` returns, or None if it has to scan the data; and the checks that its assertions became."""
    builder, evaluator = current(), _OnSymbols()

    def elements(x: Tensor) -> Any:
        # Not even constant floats: Python would compare them in another precision than the kernel does.
        if x.dtype.is_float or not isinstance(x.size, int) or x.size > _MOST_READ:
            raise NeedsDataError
        return builder.elements(x)

    try:
        result = evaluator.call(
            function, *(x and Operand(x.shape, x.dtype, functools.partial(elements, x)) for x in inputs)
        )
    except (NeedsDataError, ScriptError):  # compiled code can do more, and gives the same error if it cannot
        return None, []
    if _is_uneven(result):
        return None, []
    for condition, message in evaluator.checks:
        builder.require(condition, message)
    conditions = [condition for condition, _ in evaluator.checks]
    return map_result(result, lambda size: map_sizes(size * 1, builder.compact)), conditions


def _is_uneven(result: Any) -> bool:
    return any(map(_is_uneven, result)) if isinstance(result, tuple) else bound_of(result) is UNDEFINED
