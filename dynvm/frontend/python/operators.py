"""`operator`, which makes a user's class callable in a model and on NumPy arrays."""

from __future__ import annotations

import functools
from typing import Any, TypeVar, dataclass_transform

from dynvm.errors import DynvmError, ModelError, located
from dynvm.frontend.python.arrays import Array, as_tensor
from dynvm.frontend.python.integers import Int, as_size
from dynvm.frontend.python.tracing import Traced, traced, user_line
from dynvm.ops.builder import active_builder
from dynvm.ops.custom.building import apply_custom, with_attributes
from dynvm.ops.custom.definitions import add_methods, define
from dynvm.ops.custom.plain import run_plain

T = TypeVar("T")


@dataclass_transform()
def operator(cls: type[T]) -> type[T]:
    """Make an operator of a class with `shape`, and `compute` or `kernel`. Its annotated names are its attributes.

    An instance is called on arrays in a model. Outside one, on NumPy arrays, it runs as plain Python.
    """
    defined = traced(define)(cls)
    construct = defined.__init__

    @functools.wraps(construct)
    def checked(self: T, *args: object, **keywords: object) -> None:
        if any(isinstance(value, Array) for value in (*args, *keywords.values())):
            hint = f"give the inputs after the attributes, as in {cls.__name__}()(x); `x.item()` can be an attribute"
            raise ModelError(f"an attribute cannot be a run-time array\n  hint: {hint}")
        construct(self, *args, **keywords)

    add_methods(defined, __init__=traced(checked), __call__=_call)
    return defined


def _call(self: object, *inputs: Any, **keywords: object) -> object:
    """The inputs are whatever can be made an array."""

    def build() -> Array | tuple[Array, ...]:
        if keywords:
            raise ModelError(f"{type(self).__name__} takes its inputs by position, and its attributes when it is made")
        outputs = apply_custom(with_attributes(self, _lowered), [x if x is None else as_tensor(x) for x in inputs])
        return tuple(map(Array, outputs)) if isinstance(outputs, tuple) else Array(outputs)

    if keywords or active_builder() or any(isinstance(x, Traced) for x in (*inputs, *vars(self).values())):
        build.__name__ = type(self).__name__
        return traced(build)()
    try:
        return run_plain(self, *inputs)
    except DynvmError as error:
        error.args = (located(str(error), user_line()),)
        raise


def _lowered(value: object) -> object:
    """An attribute as a script sees it: a run-time integer is a size."""
    if isinstance(value, Int):
        return as_size(value)
    if isinstance(value, Traced):
        raise ModelError("an attribute cannot be a run-time array\n  hint: pass it as an input, or give `x.item()`")
    if isinstance(value, tuple | list) and type(value) in (tuple, list):  # A named tuple must keep its fields.
        items = tuple(map(_lowered, value))
        return value if all(new is old for new, old in zip(items, value)) else items
    return value
