"""How a model's flat inputs and outputs make up the arguments and the result of a Python call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from dynvm.ir.frozen import Frozen

Key: TypeAlias = str | int


class Nesting(Frozen):
    """A tree. A "leaf" stands for the input or output that `value` names, and a "constant" for `value` itself.

    A "tuple", "list" or "dict" has `items`. A dict has `keys` too, as does a tuple whose fields have names.
    """

    kind: str
    value: bool | int | float | str | None = None
    keys: tuple[Key, ...] = ()
    items: tuple[Nesting, ...] = ()

    def leaves(self, path: tuple[Key, ...] = ()) -> Iterator[tuple[tuple[Key, ...], Nesting]]:
        """Each leaf and constant in order, after the keys or positions that lead to it."""
        if self.kind in ("leaf", "constant"):
            yield path, self
        for key, item in zip(self.keys or range(len(self.items)), self.items):
            yield from item.leaves((*path, key))

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Nesting:
        return Nesting(fields["kind"], fields["value"], fields["keys"], tuple(map(Nesting.from_json, fields["items"])))


class CallNesting(Frozen):
    arguments: Nesting  # a dict, with the parameters in order
    result: Nesting
