"""What the compiler found out about each entry's sizes, as plain data. It is parsed only when asked for.

A size here is text for `ir.size_text.parse_size`, over the names of an entry's `variables` and `counts`. A condition
is a size that is 0 or 1. An `origin` is a place in the user's model, and a `pc` a position in the bytecode.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

import attrs

from dynvm.bytecode.program import Program
from dynvm.errors import FileError


@attrs.frozen
class Variable:
    """An integer that the caller chooses: an `axis` of an input, or one `element` of it, or else a list's length."""

    name: str
    label: str  # what the model calls it. Several may share one, and still need not be equal.
    input: str
    axis: int | None
    element: int | None  # in row-major order; 0 for an input that is an integer
    lo: int
    hi: int


@attrs.frozen
class Condition:
    """A check in the bytecode. `holds` is None if it is too long to write out."""

    holds: str | None
    message: str
    origin: str
    pc: int


@attrs.frozen
class IndexRange:
    """Elements of an input index an axis, so they must lie in `range(-size, size)`."""

    input: str
    size: str  # over the variables
    origin: str
    whole: bool  # False if that may go for only some elements, or only some runs


@attrs.frozen
class Count:
    """An integer that the READ at `pc` takes from a tensor. `bound` is the most that it can be, if anything says."""

    name: str
    origin: str
    pc: int
    lo: int
    bound: str | None
    registers: tuple[tuple[str, int], ...]  # where each name in `bound` is at that point
    is_size: bool  # False if it only decides branches, loops, checks or positions


@attrs.frozen
class Outcome:
    """A size that a branch, a loop or a call decides."""

    name: str
    origin: str
    bound: str | None


@attrs.frozen
class Branch:
    """The JUMP_UNLESS at `pc` chooses between the two sides of an `If`. Its operand is not 0 for the first."""

    origin: str
    pc: int
    condition: str | None


@attrs.frozen
class LoopNote:
    """Its iterations start at `pc`, and `end` follows it. The register `last` holds the highest counter allowed."""

    origin: str
    pc: int
    end: int
    last: int


@attrs.frozen
class Wait:
    """The host reads these integers from a GPU. If they are an input's, it waits only when that is on the GPU."""

    origin: str
    names: tuple[str, ...]
    of_input: bool
    pc: int
    only_if_large: bool = False  # whether they stay on the GPU where their bounds are cheap to allocate


@attrs.frozen
class Analysis:
    variables: tuple[Variable, ...]
    conditions: tuple[Condition, ...]  # those that every run must meet, and that speak only of variables
    checks: tuple[Condition, ...]  # all the others
    indices: tuple[IndexRange, ...]
    counts: tuple[Count, ...]
    outcomes: tuple[Outcome, ...]
    branches: tuple[Branch, ...]
    loops: tuple[LoopNote, ...]
    waits: tuple[Wait, ...]
    reads: tuple[tuple[int, str], ...]  # the position of each READ that gives a variable, and its name
    outputs: tuple[tuple[str | None, ...] | None, ...]  # the shapes of those that are plain tensors
    routines: tuple[int, ...]  # the entry's own, and those of its closures


_ROWS: dict[str, Any] = {
    **{"variables": Variable, "conditions": Condition, "checks": Condition, "indices": IndexRange},
    **{"counts": Count, "outcomes": Outcome, "branches": Branch, "loops": LoopNote, "waits": Wait},
}


def encode(analyses: Mapping[str, Analysis]) -> bytes:
    fields = functools.partial(attrs.asdict, recurse=False)
    return json.dumps(analyses, default=fields, separators=(",", ":")).encode()


def analysis_of(program: Program, entry: str | None = None) -> Analysis:
    """By default, that of the first entry."""
    try:
        return _decode(bytes(program.analysis))[entry or program.entries[0].name]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FileError(f"the executable is damaged: its analysis is malformed ({error!r})") from None


@functools.lru_cache(8)
def _decode(data: bytes) -> dict[str, Analysis]:
    def frozen(item: Any, row: Any = None) -> Any:
        if isinstance(item, dict):
            return row(**{key: frozen(value, _ROWS.get(key)) for key, value in item.items()})
        return tuple(frozen(each, row) for each in item) if isinstance(item, list) else item

    return {name: frozen(fields, Analysis) for name, fields in json.loads(data).items()}
