"""Error messages whose numbers may be known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from dynvm.ir.dtypes import DType
from dynvm.ir.frozen import Frozen

MAX_VALUES = 24  # how many run-time numbers one message can show


class Message(Frozen):
    """Text with holes: `pieces[0]`, `values[0]`, `pieces[1]`, and so on. Text is never read as a format."""

    pieces: tuple[str, ...]
    values: tuple[Any, ...] = ()  # sizes in a graph, expressions in a kernel

    @staticmethod
    def of(*parts: object) -> Message:
        """Join text, numbers, shapes, other messages and run-time values."""
        pieces = [""]
        values: list[object] = []
        for part in _flatten(parts):
            if isinstance(part, (str, int, float, DType)):
                pieces[-1] += str(part)
            elif len(values) == MAX_VALUES:
                pieces[-1] += "?"
            else:
                values.append(part)
                pieces.append("")
        return Message(tuple(pieces), tuple(values))

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.pieces[0], *(part for pair in zip(self.values, self.pieces[1:]) for part in pair))

    def map(self, change: Callable[[Any], Any]) -> Message:
        return Message.of(Message(self.pieces, tuple(map(change, self.values))))

    def __str__(self) -> str:
        return "".join(map(str, self.parts))


def _flatten(parts: Iterable[object]) -> Iterable[object]:
    for part in parts:
        if isinstance(part, Message):
            yield from part.parts
        elif isinstance(part, (tuple, list)):
            yield "["
            for position, item in enumerate(part):
                yield from _flatten([", " if position else "", item])
            yield "]"
        else:
            yield part
