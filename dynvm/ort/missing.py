"""Refuses, by name, the parts of ONNX Runtime's interface that dynvm lacks."""

from typing import Any

from dynvm.errors import UnsupportedError


class MissingError(UnsupportedError, AttributeError):
    """An `AttributeError` too, so that `hasattr` tells a program what it may use."""

    def __str__(self) -> str:
        return f"{self.args[0]} is not supported by dynvm.ort\n  hint: docs/switching.md lists what is"


class Partial:
    """The base of a class that has only some of the members of its namesake."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        raise MissingError(f"{type(self).__name__}.{name}")
