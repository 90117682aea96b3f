"""Refuses, by name, the parts of ONNX Runtime's interface that dynvm lacks."""

from typing import Any

from dynvm.errors import UnsupportedError


class MissingError(UnsupportedError, AttributeError):
    """An `AttributeError` too, so that `hasattr` tells a program what it may use."""

    def __str__(self) -> str:
        hint = "docs/switching.md lists what is; inputs and outputs go through InferenceSession.run"
        return f"{self.args[0]} is not supported by dynvm.ort\n  hint: {hint}"


class Partial:
    """The base of a class that has only some of the members of its namesake."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        raise MissingError(f"{type(self).__name__}.{name}")


class _Absent(type):
    """The type of a class that programs name in annotations and in `isinstance`, but cannot use."""

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        raise MissingError(cls.__name__)

    def __getattr__(cls, name: str) -> Any:
        raise MissingError(f"{cls.__name__}.{name}")


class IOBinding(metaclass=_Absent):
    """Only a name, for annotations: using it is an `UnsupportedError`."""


class OrtValue(metaclass=_Absent):
    """Only a name, for annotations: using it is an `UnsupportedError`."""
