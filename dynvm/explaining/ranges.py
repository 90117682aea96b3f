"""What may be in the VM's registers, over all the runs that have the given sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dynvm.bytecode import opcodes

MOST = 1 << 63  # arithmetic beyond this fails the run
VAST = 1 << 31  # a range that reaches further keeps the reason why
_DEEPEST = 6  # objects nested deeper than this are not told apart


class Range(NamedTuple):
    lo: int
    hi: int
    why: str = ""  # what leaves it without a useful bound, if anything does


def exactly(value: int) -> Range:
    return Range(value, value)


def _made(lo: int, hi: int, *sources: Range) -> Range:
    why = next((each.why for each in sources if each.why), "") if hi > VAST or lo < -VAST else ""
    return Range(min(max(lo, -MOST), MOST), max(min(hi, MOST), -MOST), why)


def _multiply(a: Range, b: Range) -> Range:
    corners = a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi
    return _made(min(corners), max(corners), a, b)


def _divide(a: Range, b: Range) -> Range:
    divisors = [d for d in (b.lo, b.hi, -1, 0, 1) if b.lo <= d <= b.hi]
    corners = [n // d if d else 0 for n in (a.lo, a.hi) for d in divisors]
    return _made(min(corners), max(corners), a)


def _select(condition: Range, a: Range, b: Range) -> Range:
    return b if condition[:2] == (0, 0) else join(a, b) if condition.lo <= 0 <= condition.hi else a


ARITHMETIC: dict[opcodes.Opcode, Callable[..., Range]] = {
    opcodes.MOVE: lambda a: a,
    opcodes.ADD: lambda a, b: _made(a.lo + b.lo, a.hi + b.hi, a, b),
    opcodes.MULTIPLY: _multiply,
    opcodes.DIVIDE: _divide,
    opcodes.MIN: lambda a, b: _made(min(a.lo, b.lo), min(a.hi, b.hi), a, b),
    opcodes.MAX: lambda a, b: _made(max(a.lo, b.lo), max(a.hi, b.hi), a, b),
    opcodes.EQUAL: lambda a, b: Range(int(a.lo == a.hi == b.lo == b.hi), int(a.lo <= b.hi and b.lo <= a.hi)),
    opcodes.LESS_EQUAL: lambda a, b: Range(int(a.hi <= b.lo), int(a.lo <= b.hi)),
    opcodes.SELECT: _select,
}


def limits_on_operands(opcode: opcodes.Opcode, result: Range, a: Range, b: Range) -> list[tuple[int, int]]:
    """Where the two operands must lie, for the operation to give something in `result`. Empty if that tells nothing."""
    lo, hi, _ = result
    match opcode:
        case opcodes.LESS_EQUAL if lo == hi:
            return [(-MOST, b.hi), (a.lo, MOST)] if lo else [(b.lo + 1, MOST), (-MOST, a.hi - 1)]
        case opcodes.EQUAL if lo == 1:
            return [b[:2], a[:2]]
        case opcodes.EQUAL if hi == 0 and b.lo == b.hi:
            return [(a.lo + (a.lo == b.lo), a.hi - (a.hi == b.lo))]
        case opcodes.MIN:
            return [(lo, hi if b.lo > hi else MOST), (lo, hi if a.lo > hi else MOST)]
        case opcodes.MAX:
            return [(lo if b.hi < lo else -MOST, hi), (lo if a.hi < lo else -MOST, hi)]
        case opcodes.ADD:
            return [(lo - b.hi, hi - b.lo), (lo - a.hi, hi - a.lo)]
        case opcodes.MULTIPLY if b.lo == b.hi != 0:
            low, high = (lo, hi) if b.lo > 0 else (hi, lo)
            return [(-(-low // b.lo), high // b.lo)]
    return []


def join(a: Range, b: Range, widen: str = "") -> Range:
    """A range that covers both: `a` itself if that does. With a reason to `widen`, ends move all the way."""
    if a.lo <= b.lo and b.hi <= a.hi:
        return a
    if widen:
        lo = a.lo if a.lo <= b.lo else 0 if b.lo >= 0 else -MOST
        return Range(lo, a.hi if b.hi <= a.hi else 1 if b.hi <= 1 else MOST, a.why or b.why or widen)
    return _made(min(a.lo, b.lo), max(a.hi, b.hi), a, b)


class Thing(NamedTuple):
    """An object, or storage. Of one that has no `numbers`, nothing is known, for the reason `why`.

    Storage has its capacity, an integer its value, a tensor its item size and shape, and a list its tag and length.
    """

    numbers: tuple[Range, ...] = ()
    items: tuple[Thing, ...] = ()
    in_order: bool = True  # if not, the one item covers all that there are
    why: str = ""

    def number(self, position: int, lo: int = 0) -> Range:
        if not self.numbers:
            return Range(lo, MOST, self.why)
        return self.numbers[position] if position < len(self.numbers) else exactly(0)

    def item(self, at: Range | None = None) -> Thing:
        """What covers the items at these positions, or all of them."""
        chosen = self.items[max(at.lo, 0) : max(at.hi + 1, 0)] if at and self.in_order else self.items
        return merged(chosen)[0] if chosen else Thing(why=self.why)


def merged(things: tuple[Thing, ...], widen: str = "", depth: int = 0) -> tuple[Thing, ...]:
    """One thing that covers all of them, if there are any."""
    found = things[:1]
    for other in things[1:]:
        found = (join_things(found[0], other, widen, depth),)
    return found


def join_things(a: Thing, b: Thing, widen: str = "", depth: int = 0) -> Thing:
    """As `join`."""
    if a is b or not a.numbers:
        return a
    if len(a.numbers) != len(b.numbers) or depth > _DEEPEST:
        return Thing(why=b.why or widen or "values of several kinds or ranks share one place")
    numbers = tuple(join(x, y, widen) for x, y in zip(a.numbers, b.numbers))
    in_order = a.in_order and b.in_order and len(a.items) == len(b.items)
    if in_order:
        items = tuple(join_things(x, y, widen, depth + 1) for x, y in zip(a.items, b.items))
    else:
        items = merged(a.items + b.items, widen, depth + 1)
    same = numbers == a.numbers and in_order == a.in_order and list(map(id, items)) == list(map(id, a.items))
    return a if same else Thing(numbers, items, in_order)
