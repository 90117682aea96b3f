"""Tagged records, as users declare them."""

from __future__ import annotations

import dataclasses
import sys
from types import FrameType
from typing import dataclass_transform


class UndecidedRecord:
    """A record whose variant may be known only at run time. It has no public names, which would hide its fields."""

    def _is_variant_of(self, cls: type) -> bool:
        raise NotImplementedError


class _RecordClass(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """This is what lets `match` and `isinstance` take a record whose variant is known only at run time."""
        if isinstance(instance, UndecidedRecord):
            return instance._is_variant_of(cls)
        return super().__instancecheck__(instance)


@dataclass_transform(frozen_default=True)
class Record(metaclass=_RecordClass):
    """A subclass is a type of record, and its own subclasses, if any, are its variants. Each is a frozen dataclass."""

    _scope: dict[str, object]  # the local names that its annotations may use

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        cls._scope = local_names(sys._getframe(1))


def local_names(frame: FrameType) -> dict[str, object]:
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def family_of(cls: type[Record]) -> type[Record]:
    """The type of record of which `cls` is a variant, or which it is."""
    return cls.__mro__[cls.__mro__.index(Record) - 1]


def variants_of(cls: type[Record]) -> list[type[Record]]:
    """Of two with one name, as a notebook leaves them, the later."""
    found = [leaf for subclass in cls.__subclasses__() for leaf in variants_of(subclass)] or [cls]
    return list({variant.__name__: variant for variant in found}.values())
