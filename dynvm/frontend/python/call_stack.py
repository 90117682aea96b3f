"""What the trace of a model knows of its functions: which are being traced, and which were found to recur."""

from __future__ import annotations

import contextvars
import types
from collections.abc import Callable

import attrs

from dynvm.ir.objects import FunctionType
from dynvm.ops.builder import Tensor


@attrs.define
class Calls:
    """`closure_of` traces a function that is kept as a value, of the type given or else of the one that it declares.

    Whoever starts the trace supplies it, since packing a function means tracing its body, which packs values in turn.
    """

    closure_of: Callable[[Callable[..., object], FunctionType | None], Tensor]
    recursive: set[types.CodeType] = attrs.Factory(set)
    # The functions being traced. A routine has its closure, and a function that is traced in place has None.
    open: dict[Callable[..., object], Tensor | None] = attrs.Factory(dict)
    nested: list[Callable[..., object]] = attrs.Factory(list)  # those traced in place, once for each call


calls: contextvars.ContextVar[Calls | None] = contextvars.ContextVar("calls", default=None)


def current_calls() -> Calls:
    state = calls.get()
    assert state is not None, "no model is being traced"
    return state
