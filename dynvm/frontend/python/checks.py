"""Assertions in a model."""

from __future__ import annotations

from dynvm.errors import ModelError, ShapeError
from dynvm.frontend.python.arrays import Array, ArrayLike
from dynvm.frontend.python.integers import Int, as_size
from dynvm.frontend.python.library import reductions
from dynvm.frontend.python.tracing import library
from dynvm.ir import sizes
from dynvm.ops.builder import require


class FailedCheckError(ShapeError):
    """A check that can never hold. In a branch, it only rules out the inputs that would reach it."""


@library
def check(condition: ArrayLike, *message: object) -> None:
    """Stop with a `ShapeError` unless `condition` holds, for every element if it is an array.

    The message is joined from text, integers and shapes. What a check says about sizes is relied on after it.
    """
    holds = condition if isinstance(condition, (int, Int)) else reductions.all(condition)
    truth = sizes.truth(as_size(holds))
    parts = list(map(_shown, message or ["a check failed"]))
    try:
        require(truth, *parts)
    except ShapeError as error:
        raise FailedCheckError(str(error)) from None


def _shown(part: object) -> object:
    if isinstance(part, (tuple, list)):
        return tuple(map(_shown, part))
    if isinstance(part, Array) and (part.dtype.is_float or part.ndim):
        raise ModelError(f"a message can show run-time integers and shapes, but not {part}")
    return as_size(part) if isinstance(part, (Int, Array)) else str(part)
