"""Checks what was read from a file against the annotations of the classes that hold it."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

from dynvm.ir.frozen import Frozen


def fits(value: object, annotation: object) -> bool:
    return _test(annotation)(value)


@functools.cache
def _test(annotation: object) -> Callable[[Any], bool]:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return lambda value: any(fits(value, choice) for choice in args)
    if origin is dict:
        return lambda value: all(fits(key, args[0]) and fits(item, args[1]) for key, item in value.items())
    if origin is tuple and args in ((int, ...), (str, ...)):
        return lambda value: type(value) is tuple and set(map(type, value)) <= {args[0]}
    if origin is tuple and args[-1] is ...:
        return lambda value: type(value) is tuple and all(map(_test(args[0]), value))
    if origin is tuple:
        return lambda value: type(value) is tuple and len(value) == len(args) and all(map(fits, value, args))
    if isinstance(annotation, type) and issubclass(annotation, Frozen) and annotation.__eq__ is not object.__eq__:
        tests = {name: _test(field) for name, field in inspect.get_annotations(annotation, eval_str=True).items()}
        return lambda value: type(value) is annotation and all(test(getattr(value, n)) for n, test in tests.items())
    return lambda value: type(value) is annotation
