"""What may be in the VM's registers, over all the runs that have the given sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dynvm.bytecode import opcodes

MOST = 1 << 63  # arithmetic beyond this fails the run
VAST = 1 << 31  # a range that reaches further keeps the reason why
_DEEPEST = 6  # objects nested deeper than this are not told apart


class Interval(NamedTuple):
    lo: int
    hi: int
    why: str = ""  # what leaves it without a useful bound, if anything does


def exactly(value: int) -> Interval:
    return Interval(value, value)


def _made(lo: int, hi: int, *sources: Interval) -> Interval:
    why = next((each.why for each in sources if each.why), "") if hi > VAST or lo < -VAST else ""
    return Interval(min(max(lo, -MOST), MOST), max(min(hi, MOST), -MOST), why)


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi
    return _made(min(corners), max(corners), a, b)


def _divide(a: Interval, b: Interval) -> Interval:
    divisors = [d for d in (b.lo, b.hi, -1, 0, 1) if b.lo <= d <= b.hi]
    corners = [n // d if d else 0 for n in (a.lo, a.hi) for d in divisors]
    return _made(min(corners), max(corners), a)


def _select(condition: Interval, a: Interval, b: Interval) -> Interval:
    return b if condition[:2] == (0, 0) else join(a, b) if condition.lo <= 0 <= condition.hi else a


ARITHMETIC: dict[opcodes.Opcode, Callable[..., Interval]] = {
    opcodes.MOVE: lambda a: a,
    opcodes.ADD: lambda a, b: _made(a.lo + b.lo, a.hi + b.hi, a, b),
    opcodes.MULTIPLY: _multiply,
    opcodes.DIVIDE: _divide,
    opcodes.MIN: lambda a, b: _made(min(a.lo, b.lo), min(a.hi, b.hi), a, b),
    opcodes.MAX: lambda a, b: _made(max(a.lo, b.lo), max(a.hi, b.hi), a, b),
    opcodes.EQUAL: lambda a, b: Interval(int(a.lo == a.hi == b.lo == b.hi), int(a.lo <= b.hi and b.lo <= a.hi)),
    opcodes.LESS_EQUAL: lambda a, b: Interval(int(a.hi <= b.lo), int(a.lo <= b.hi)),
    opcodes.SELECT: _select,
}


def limits_on_operands(opcode: opcodes.Opcode, result: Interval, a: Interval, b: Interval) -> list[tuple[int, int]]:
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


def join(a: Interval, b: Interval, widen: str = "") -> Interval:
    """A range that covers both: `a` itself if that does. With a reason to `widen`, ends move all the way."""
    if a.lo <= b.lo and b.hi <= a.hi:
        return a
    if widen:
        lo = a.lo if a.lo <= b.lo else 0 if b.lo >= 0 else -MOST
        return Interval(lo, a.hi if b.hi <= a.hi else 1 if b.hi <= 1 else MOST, a.why or b.why or widen)
    return _made(min(a.lo, b.lo), max(a.hi, b.hi), a, b)


class AbstractObject(NamedTuple):
    """An object, or storage. Of one that has no `numbers`, nothing is known, for the reason `why`.

    Storage has its capacity, an integer its value, a tensor its item size and shape, and a list its tag and length.
    """

    numbers: tuple[Interval, ...] = ()
    items: tuple[AbstractObject, ...] = ()
    in_order: bool = True  # if not, the one item covers all that there are
    why: str = ""

    def number(self, position: int, lo: int = 0) -> Interval:
        if not self.numbers:
            return Interval(lo, MOST, self.why)
        return self.numbers[position] if position < len(self.numbers) else exactly(0)

    def item(self, at: Interval | None = None) -> AbstractObject:
        """What covers the items at these positions, or all of them."""
        chosen = self.items[max(at.lo, 0) : max(at.hi + 1, 0)] if at and self.in_order else self.items
        return merged(chosen)[0] if chosen else AbstractObject(why=self.why)


def merged(things: tuple[AbstractObject, ...], widen: str = "", depth: int = 0) -> tuple[AbstractObject, ...]:
    """One thing that covers all of them, if there are any."""
    found = things[:1]
    for other in things[1:]:
        found = (join_objects(found[0], other, widen, depth),)
    return found


def join_objects(a: AbstractObject, b: AbstractObject, widen: str = "", depth: int = 0) -> AbstractObject:
    """As `join`."""
    if a is b or not a.numbers:
        return a
    if len(a.numbers) != len(b.numbers) or depth > _DEEPEST:
        return AbstractObject(why=b.why or widen or "values of several kinds or ranks share one place")
    numbers = tuple(join(x, y, widen) for x, y in zip(a.numbers, b.numbers))
    in_order = a.in_order and b.in_order and len(a.items) == len(b.items)
    if in_order:
        items = tuple(join_objects(x, y, widen, depth + 1) for x, y in zip(a.items, b.items))
    else:
        items = merged(a.items + b.items, widen, depth + 1)
    same = numbers == a.numbers and in_order == a.in_order and list(map(id, items)) == list(map(id, a.items))
    return a if same else AbstractObject(numbers, items, in_order)
