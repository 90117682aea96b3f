"""A user's shape function, evaluated on symbols."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dynvm.errors import ScriptError
from dynvm.hybrid.evaluator import UNDEFINED, Exit
from dynvm.hybrid.intrinsics import AtMost
from dynvm.hybrid.user import UserCode
from dynvm.ir import sizes
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Shape, Size
from dynvm.ops.builder import Tensor, current
from dynvm.ops.custom.definitions import Method
from dynvm.shape_funcs.results import OutputShapes, unfit_size
from dynvm.shape_funcs.symbolic import NeedsDataError, Operand, Symbolic

_MOST_READ = 16  # elements of an operand; a longer one is data to scan, not a list of sizes


class _OnSymbols(UserCode, Symbolic):
    def require(self, condition: Size, message: Message) -> None:
        super().require(condition, self.placed(message))

    def jump(self, how: str, value: object = None) -> Exit:
        if how == "return" and self.frame.depth == 0:
            for shape in OutputShapes.of(value).bounds:
                for axis, size in enumerate(shape):
                    fits = int(0 <= size <= sizes.MAX_DIM) if isinstance(size, int) else sizes.less_equal(0, size)
                    self.require(fits, unfit_size(size, axis))
        return super().jump(how, value)


def on_symbols(method: Method, inputs: Sequence[Tensor | None]) -> tuple[OutputShapes | None, list[Size]]:
    """What `method` returns, or None if it has to scan the data; and the checks that its assertions became."""
    builder = current()

    def elements(x: Tensor) -> Shape:
        # Not even constant floats: Python would compare them in another precision than the kernel does.
        if x.dtype.is_float or not isinstance(x.size, int) or x.size > _MOST_READ:
            raise NeedsDataError
        return builder.elements(x)

    evaluator = _OnSymbols()
    operands = [x and Operand(x.shape, x.dtype, functools.partial(elements, x)) for x in inputs]
    try:
        result = evaluator.call(method.bound, *operands)
    except (NeedsDataError, ScriptError):  # Compiled code can do more, and gives the same error if it cannot.
        return None, []
    if _differs_between_paths(result):
        return None, []
    for condition, message in evaluator.checks:
        builder.require(condition, message)
    conditions = [condition for condition, _ in evaluator.checks]
    # Multiplying by 1 turns a bool into an integer.
    return OutputShapes.of(result).map(lambda size: builder.compact(size * 1)), conditions


def _differs_between_paths(result: object) -> bool:
    if isinstance(result, tuple):
        return any(map(_differs_between_paths, result))
    return (result.bound if isinstance(result, AtMost) else result) is UNDEFINED
