"""Frozen data classes for the modules that loading and running a file imports. All other modules use `attrs`.

`attrs` and `dataclasses` generate and compile each class's methods at import, which for these few dozen classes takes
longer than all the rest of a small model's start. These methods are shared, and read the list of fields as they run.
"""

import operator
from collections.abc import Callable, Collection
from typing import ClassVar, NoReturn, Self, dataclass_transform


@dataclass_transform(frozen_default=True)
class Frozen:
    """A subclass declares its fields as annotations, with any defaults as their values.

    With `eq=False`, instances are compared by identity. `repr` leaves out the fields that are `hidden`.
    """

    __match_args__: ClassVar[tuple[str, ...]]
    _defaults: ClassVar[dict[str, object]]
    _hidden: ClassVar[Collection[str]]
    _values_of: ClassVar[Callable[[object], object]]

    def __init_subclass__(cls, eq: bool = True, hidden: Collection[str] = ()) -> None:
        assert cls.__base__ is Frozen, "fields are not inherited"
        names = tuple(cls.__annotations__)
        cls._defaults = {name: vars(cls)[name] for name in names if name in vars(cls)}
        cls._hidden = hidden
        cls._values_of = operator.attrgetter(*names)
        special = {"__match_args__": names} | ({} if eq else {"__eq__": object.__eq__, "__hash__": object.__hash__})
        for name, value in special.items():
            setattr(cls, name, value)

    def __init__(self, /, *args: object, **kwargs: object) -> None:
        names, given = self.__match_args__, vars(self)
        given.update(zip(names, args))
        if len(args) == len(names) and not kwargs:
            return
        rest = names[len(args) :]
        offered = self._defaults | kwargs
        if len(args) > len(names) or kwargs.keys() - rest or rest - offered.keys():
            raise TypeError(f"{type(self).__name__} takes {names}, not {len(args)} arguments and {tuple(kwargs)}")
        given.update({name: offered[name] for name in rest})

    def as_dict(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__match_args__}

    def replace(self, /, **changes: object) -> Self:
        return type(self)(**self.as_dict() | changes)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return type(self)._values_of(self) == type(self)._values_of(other)

    def __hash__(self) -> int:
        return hash(type(self)._values_of(self))

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in self.as_dict().items() if name not in self._hidden]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is frozen")
