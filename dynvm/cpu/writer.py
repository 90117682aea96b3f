"""Writes one LLVM function as text.

Pure instructions are numbered by value and hoisted out of loops as they are written. That leaves LLVM little to
optimise, so kernels can skip its optimiser, which is most of the time that it would take.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence

import attrs

from dynvm.ir.dtypes import DType, bool_, int64


@functools.cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    scalar = "ptr" if dtype.kind == "pointer" else {"float32": "float", "float64": "double"}.get(dtype.name)
    scalar = scalar or f"i{dtype.bits}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def shuffle_mask(lanes: Sequence[int]) -> str:
    """The last operand of a `shufflevector` that picks these lanes."""
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)  # It never changes, but a frozen class is much slower to make.
class Value:
    """An LLVM value. In a vectorized loop it is one of three kinds:

    uniform, a scalar that holds for every lane; linear, a `start` for lane 0 with a `stride` from lane to lane; or
    varying, a vector of `lanes` elements.
    """

    ref: str
    dtype: DType
    lanes: int = 1
    depth: int = 0  # of the region where it is computed
    known: float | None = None  # its value, if it is a constant
    start: Value | None = None
    stride: Value | None = None
    is_flag: bool = False  # whether it is known to be 0 or 1

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def known_int(self) -> int | None:
        """Its value, if it is a constant integer."""
        return self.known if isinstance(self.known, int) else None

    @property
    def is_uniform(self) -> bool:
        return self.lanes == 1 and self.stride is None

    @property
    def base(self) -> Value:
        return self.start or self

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.lanes)} {self.ref}"


def linear(start: Value, stride: Value) -> Value:
    return start if stride.known == 0 else Value(start.ref, start.dtype, depth=start.depth, start=start, stride=stride)


def constant(value: float, dtype: DType = int64) -> Value:
    return _integer_constant(value, dtype) if isinstance(value, int) else _constant(value, dtype)


def _constant(value: float, dtype: DType) -> Value:
    value = dtype.convert(value)
    if dtype.is_float:
        ref = "0x" + struct.pack(">d", value).hex()
    elif dtype.kind == "pointer":
        ref = f"inttoptr (i64 {value} to ptr)" if value else "null"
    else:
        ref = str(value).lower()
    return Value(ref, dtype, known=value)


_integer_constant = functools.lru_cache(1 << 12)(_constant)  # Of floats, a cache would confuse the two zeros.


@attrs.frozen(eq=False)
class Slot:
    """A mutable variable. LLVM turns it into registers."""

    ref: str
    dtype: DType
    lanes: int = 1


@attrs.define(eq=False)
class _Region:
    """A loop's body, which has a `preheader` to hoist into, or a branch."""

    preheader: list[str] | None = None
    numbered: dict[str, Value] = attrs.Factory(dict)
    is_open: bool = True  # whether its values can still be used


class Writer:
    def __init__(self) -> None:
        self._entry: list[str] = []
        self._lines: list[str | list[str]] = [self._entry]
        self._regions = [_Region()]
        self._numbers = itertools.count()
        self._remembered: dict[Hashable, tuple[Value, _Region]] = {}
        self.loops: list[tuple[str, str]] = []  # the labels for `continue` and `break`

    def text(self, header: str) -> str:
        lines = (line for item in self._lines for line in ([item] if isinstance(item, str) else item))
        # Unprobed, a frame of over a page could step across the stack's guard and into other memory.
        return f'{header} nounwind "probe-stack"="inline-asm" {{\n' + "\n".join(lines) + "\n}\n"

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def first(self, instruction: str) -> None:
        """Put an instruction at the start of the function."""
        self._entry.append(instruction)

    def effect(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        """An instruction that must stay where it is."""
        value = Value(self.fresh(), dtype, lanes, len(self._regions) - 1)
        self.do(f"{value.ref} = {instruction}")
        return value

    def pure(self, instruction: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """An instruction that is harmless to run early, and depends on nothing but `operands`."""
        regions = self._regions
        for region in regions:
            if instruction in region.numbered:
                return region.numbered[instruction]
        # It goes just before the outermost loop inside which none of its operands is computed, if there is one.
        depth = 0
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        while depth + 1 < len(regions) and regions[depth + 1].preheader is None:
            depth += 1
        value = regions[depth].numbered[instruction] = Value(self.fresh(), dtype, lanes, depth)
        preheader = regions[depth + 1].preheader if depth + 1 < len(regions) else None
        lines = self._lines if preheader is None else preheader
        lines.append(f"{value.ref} = {instruction}")
        return value

    def remember(self, key: Hashable, value: Value) -> Value:
        """Keep a result of `pure` instructions, for as long as they would be found again by their numbers."""
        depth = max(value.depth, value.stride.depth) if value.stride else value.depth
        if depth < len(self._regions):
            self._remembered[key] = value, self._regions[depth]
        return value

    def recall(self, key: Hashable) -> Value | None:
        found = self._remembered.get(key)
        return found[0] if found and found[1].is_open else None

    def forget_values(self) -> None:
        """Compute anew whatever is needed from here on."""
        self._remembered.clear()
        for region in self._regions:
            region.numbered.clear()

    def stack(self, kind: str, count: int = 1, align: int = 8) -> str:
        ref = self.fresh()
        self.first(f"{ref} = alloca [{count} x {kind}], align {align}")
        return ref

    def slot(self, dtype: DType, lanes: int = 1) -> Slot:
        ref = self.fresh()
        self.first(f"{ref} = alloca {type_of(dtype, lanes)}")
        return Slot(ref, dtype, lanes)

    def get(self, slot: Slot) -> Value:
        return self.effect(f"load {type_of(slot.dtype, slot.lanes)}, ptr {slot.ref}", slot.dtype, slot.lanes)

    def set(self, slot: Slot, value: Value) -> None:
        self.do(f"store {value}, ptr {slot.ref}")

    # Control flow

    def leave(self, terminator: str) -> None:
        """End the block. Whatever follows is unreachable."""
        self.do(f"{terminator}\n{self.fresh('dead')}:")

    @contextlib.contextmanager
    def _region(self, preheader: list[str] | None = None) -> Iterator[None]:
        self._regions.append(_Region(preheader))
        yield
        self._regions.pop().is_open = False

    def _mark(self) -> list[str]:
        """A place here, where instructions can be added later."""
        lines: list[str] = []
        self._lines.append(lines)
        return lines

    def branch(
        self,
        condition: Value,
        then: Callable[[], object],
        otherwise: Callable[[], object] | None = None,
        rare: bool = False,
    ) -> None:
        if condition.known is not None:
            taken = then if condition.known else otherwise
            if taken:
                with self._region():
                    taken()
            return
        yes, no, done = self.fresh("then"), self.fresh("else"), self.fresh("join")
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rare else ""
        self.do(f"br {condition}, label %{yes}, label %{no if otherwise else done}{weights}")
        for label, action in (yes, then), (no, otherwise):
            if action:
                self.do(f"{label}:")
                with self._region():
                    action()
                self.do(f"br label %{done}")
        self.do(f"{done}:")

    def forever(self, body: Callable[[], object]) -> None:
        again, done = self.fresh("loop"), self.fresh("done")
        preheader = self._mark()
        self.do(f"br label %{again}\n{again}:")
        self.loops.append((again, done))
        with self._region(preheader):
            body()
        self.loops.pop()
        self.do(f"br label %{again}\n{done}:")

    def count(self, start: Value, stop: Value, step: int, body: Callable[[Value], object]) -> None:
        """Run `body(i)` for `i` in `range(start, stop, step)`."""
        again, advance, done = self.fresh("loop"), self.fresh("next"), self.fresh("done")
        counter = self.slot(int64)
        self.set(counter, start)
        enter = self.effect(f"icmp slt {start}, {stop.ref}", bool_)
        preheader = self._mark()
        self.do(f"br {enter}, label %{again}, label %{done}\n{again}:")
        self.loops.append((advance, done))
        with self._region(preheader):
            body(index := self.get(counter))
            self.do(f"br label %{advance}\n{advance}:")
            self.set(counter, following := self.effect(f"add nsw {index}, {step}", int64))
            more = self.effect(f"icmp slt {following}, {stop.ref}", bool_)
        self.loops.pop()
        self.do(f"br {more}, label %{again}, label %{done}\n{done}:")
