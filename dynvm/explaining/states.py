"""What the registers may hold at one place in the bytecode, and which storage they keep in use."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from dynvm.explaining.ranges import AbstractObject, join, join_objects


@attrs.define
class State:
    """`held` has, for each set of registers, the most bytes that stay in use until all of those have let go."""

    ints: list[Any]
    refs: dict[int, AbstractObject]
    held: dict[frozenset[int], int]

    def copy(self) -> State:
        return State(list(self.ints), dict(self.refs), dict(self.held))

    def hold(self, holder: int, sources: Iterable[int] = ()) -> None:
        """Let `holder` keep alive what `sources` do, and nothing else."""
        held: dict[frozenset[int], int] = {}
        for holders, size in self.held.items():
            if not holders.isdisjoint(sources):
                holders |= {holder}
            elif holder in holders:
                holders -= {holder}
            if holders:
                held[holders] = held.get(holders, 0) + size
        self.held = held

    def cover(self, other: State, widen: str = "") -> bool:
        """Grow to cover `other` too. Tells whether that changed anything."""
        changed = False
        for number, (a, b) in enumerate(zip(self.ints, other.ints)):
            if a is not b and b is not None:
                self.ints[number] = b if a is None else join(a, b, widen)
                changed |= self.ints[number] is not a
        for number, thing in other.refs.items():
            old = self.refs.get(number)
            self.refs[number] = thing if old is None else join_objects(old, thing, widen)
            changed |= self.refs[number] is not old
        for holders, size in other.held.items():
            if size > self.held.get(holders, 0):
                self.held[holders], changed = size, True
        return changed


def after_return(
    held: Mapping[frozenset[int], int], base: int, kept: tuple[int, ...], to: int
) -> dict[frozenset[int], int]:
    """After the frame at `base` is dropped, and its registers `kept` are moved to those from `to` on."""
    left: dict[frozenset[int], int] = {}
    for holders, size in held.items():
        moved = (to + position for position, register in enumerate(kept) if base + register in holders)
        if holders := frozenset([*(holder for holder in holders if holder < base), *moved]):
            left[holders] = left.get(holders, 0) + size
    return left
