"""Tagged records, as users declare them."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any, dataclass_transform


class _RecordClass(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """This is what lets `match` and `isinstance` take a record whose variant is known only at run time."""
        ask = getattr(type(instance), "_is_variant_of", None)
        return ask(instance, cls) if ask else super().__instancecheck__(instance)


@dataclass_transform(frozen_default=True)
class Record(metaclass=_RecordClass):
    """A subclass is a type of record, and its own subclasses, if any, are its variants. Each is a frozen dataclass."""

    _scope: dict[str, Any]  # the local names that its annotations may use

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        cls._scope = local_names(sys._getframe(1))


def local_names(frame: Any) -> dict[str, Any]:
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def family_of(cls: type) -> type:
    """The type of record of which `cls` is a variant, or which it is."""
    return cls.__mro__[cls.__mro__.index(Record) - 1]


def variants_of(cls: Any) -> list[type]:
    """Of two with one name, as a notebook leaves them, the later."""
    found = [leaf for subclass in cls.__subclasses__() for leaf in variants_of(subclass)] or [cls]
    return list({variant.__name__: variant for variant in found}.values())
