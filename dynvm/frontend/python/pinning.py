"""A dim stands for a different size in each function, so a value that names one is pinned before it leaves."""

from __future__ import annotations

import copy
import functools
import operator
import types
from typing import Any

from dynvm.frontend.python.integers import Dim, Int, as_size, from_size
from dynvm.frontend.python.records import Record
from dynvm.frontend.python.tracing import bindings, setting
from dynvm.ir import sizes


def pinned(value: Any) -> Any:
    """`value` with what its dims mean here. It is the same object if it has none."""
    if not (known := bindings.get(None)):
        return value
    if isinstance(value, Int):
        dims = {symbol for symbol in sizes.symbols_of([value.size]) if isinstance(symbol, Dim)}
        return from_size(as_size(value), value.is_bool) if dims and dims <= known.keys() else value
    if isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:

        @functools.wraps(value)
        def call(*args: object, **keywords: object) -> object:
            args, keywords = pinned((args, keywords))
            with setting(bindings, known):
                return pinned(value(*args, **keywords))

        return call
    if isinstance(value, slice):
        return slice(*pinned((value.start, value.stop, value.step)))
    if isinstance(value, functools.partial):
        return functools.partial(pinned(value.func), *pinned(value.args), **pinned(value.keywords))
    if isinstance(value, tuple | list):
        items = list(map(pinned, value))
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", type(value))(items)
    if isinstance(value, dict) or issubclass(type(value), Record):
        fields = value if isinstance(value, dict) else vars(value)
        if changed := {key: new for key, old in fields.items() if (new := pinned(old)) is not old}:
            value = copy.copy(value)
            (value if isinstance(value, dict) else vars(value)).update(changed)
    return value
