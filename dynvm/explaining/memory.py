"""Bounds a run's peak of memory, by following its bytecode with a range in each register in place of a number.

It counts what `memory_limit` counts. Where the data decides a branch it follows both sides, and merges them where
they meet. It follows a loop trip by trip while that is cheap, and then looks for a state that covers every later trip.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from dynvm.bytecode import opcodes
from dynvm.bytecode.analysis import Analysis, LoopNote
from dynvm.bytecode.program import Entry, Program
from dynvm.explaining.ranges import (
    ARITHMETIC,
    MOST,
    VAST,
    AbstractObject,
    Interval,
    exactly,
    limits_on_operands,
    merged,
)
from dynvm.explaining.states import State, after_return
from dynvm.ir import dtypes, sizes
from dynvm.ir.size_text import parse_size
from dynvm.vm import pool
from dynvm.vm.state import MOST_SPARE_BYTES, NO_TAG

_MOST_STEPS = 1_000_000  # instructions, after which no loop is followed trip by trip
_FEW_TRIPS, _MANY_TRIPS = 64, 100_000  # followed if the data may end the loop: whatever its limit; if that is its limit
_MOST_ROUNDS = 40  # in search of a state that covers every trip
_MOST_DEPTH, _MOST_TAIL_CALLS = 150, 10_000
_LONGEST_LIST = 64  # whose items are told apart as it changes
_FRAME = 1 << 32  # sets the registers of one call apart from its caller's
_SCRATCH_HEADER = 64
_ITEM_SIZES = {dtype.code: dtype.itemsize for dtype in dtypes.BY_CODE.values()}
_BORROWED = AbstractObject((exactly(0),))


class UnboundedError(Exception):
    """Its text says what leaves the memory without a bound."""


def peak_bytes(
    program: Program,
    entry: Entry,
    found: Analysis,
    inputs: list[AbstractObject],
    known: Mapping[str, Interval],
    threads: int,
) -> tuple[int, str]:
    """The bound, and the node at which it is reached. `known` has a range for each variable."""
    walk = _Walk(program, found, known, threads)
    try:
        end = walk.call([(entry.routine, inputs)], State([], {}, {}), 0)
    except RecursionError:
        raise UnboundedError("the inputs are nested too deeply to follow") from None
    if end and program.target != "cpu":  # outputs that stay on the GPU may have to be copied there
        walk.reach(end, sum(map(walk.bytes_in, end.refs.values())))
    return walk.peak, walk.origins.get(walk.peak_pc, ("",))[-1]


def _rounded(size: Interval) -> int:
    """The most that the pool hands out for it."""
    if size.hi > VAST and size.why:
        raise UnboundedError(size.why)
    last = max(size.hi, pool.SMALLEST) - 1
    shift = last.bit_length() - 3
    return (last >> shift) + 1 << shift


class _Walk:
    def __init__(self, program: Program, found: Analysis, known: Mapping[str, Interval], threads: int) -> None:
        self.program, self.threads = program, threads
        self.code, self.origins = opcodes.decode(program.bytecode.code), dict(program.bytecode.origins)
        self.following = dict(zip(self.code, list(self.code)[1:]))
        self.counts = {count.pc: count for count in found.counts}
        self.given = {pc: known[name] for pc, name in found.reads}
        self.loops, self.ends = {loop.pc: loop for loop in found.loops}, {loop.end for loop in found.loops}
        self.formulas = [  # of the registers that only one instruction writes
            {
                each.operands[0]: each
                for pc in span
                if (each := self.code.get(pc)) and each.opcode in ARITHMETIC and len(each.operands) == 3
            }
            for span in program.bytecode.spans()
        ]
        # A GPU's kernels record a failed check in a block of their own.
        self.base = pool.SMALLEST * (program.target != "cpu")
        self.peak, self.peak_pc, self.pc, self.steps = self.base, -1, 0, 0
        self.scratch = functools.cache(self._scratch)

    def reach(self, state: State, more: int) -> None:
        if (total := self.base + sum(state.held.values()) + more) > self.peak:
            self.peak, self.peak_pc = total, self.pc

    def bytes_in(self, thing: AbstractObject) -> int:
        """To copy its tensors. Other objects are taken for tensors too, which only adds a little."""
        if thing.items:
            return sum(map(self.bytes_in, thing.items)) * (1 if thing.in_order else _rounded(thing.number(1)))
        return _rounded(functools.reduce(ARITHMETIC[opcodes.MULTIPLY], thing.numbers or [thing.number(0)]))

    # Calls

    def call(self, targets: list[tuple[int, list[AbstractObject]]], caller: State, base: int) -> State | None:
        """Run one of the routines on its arguments, whose storage is held from register `base + 1` on.

        The results are in the first registers of the state that this gives, and held likewise from `base` on.
        """
        waiting = [(number, args, caller.held) for number, args in targets]
        result, calls = None, 0
        while waiting:
            number, args, held = waiting.pop()
            routine, calls = self.program.bytecode.routines[number], calls + 1
            if base > _MOST_DEPTH * _FRAME or calls > _MOST_TAIL_CALLS or (base and self.steps > 2 * _MOST_STEPS):
                place = self.origins.get(self.pc, ("",))[-1]
                raise UnboundedError(f"the recursion of {routine.name} has no bound that can be found, at {place}")
            ints = [*map(exactly, routine.constants), *[None] * (routine.int_count - len(routine.constants))]
            start = State(ints, dict(enumerate([_BORROWED, *args])), dict(held))
            for state, instruction in self.run(number, start, base):
                is_return = instruction.opcode is opcodes.RETURN
                *closure, passed = instruction.operands
                registers, first = (*closure, *passed), base + (not is_return)
                things = [state.refs[register] for register in registers]
                left = State([], dict(enumerate(things)), after_return(state.held, base, registers, first))
                if not is_return:
                    waiting += [(*target, left.held) for target in self.targets(things)]
                elif result is None:
                    result = left
                else:
                    result.cover(left)
        return result

    def targets(self, args: list[AbstractObject]) -> list[tuple[int, list[AbstractObject]]]:
        """The routines that the closure, which is the first of `args`, may have."""
        tag, routines = args[0].number(0), self.program.bytecode.routines
        if not args[0].numbers:
            raise UnboundedError(f"a function is called that is not known: {tag.why}")
        numbers = range(max(tag.lo, 0), min(tag.hi + 1, len(routines)))
        return [(number, args) for number in numbers if routines[number].params == len(args)]

    # Control flow

    def run(self, number: int, state: State, base: int) -> list[tuple[State, opcodes.Instruction]]:
        """The states in which the routine leaves. Earlier positions go first, so paths are merged where they meet."""
        waiting, exits = {self.program.bytecode.routines[number].start: state}, []
        trips: dict[int, int] = {}  # these are by the loop's end
        covering: dict[int, tuple[State, int]] = {}

        def go(pc: int, state: State) -> None:
            if waiting.setdefault(pc, state) is not state:
                waiting[pc].cover(state)

        def repeat(loop: LoopNote, state: State) -> None:
            done, last = trips.get(loop.end, 0) + 1, state.ints[loop.last]
            trips[loop.end] = done
            if loop.end not in covering:
                ends_soon = done < _FEW_TRIPS or last.hi < _MANY_TRIPS or loop.end not in waiting
                if self.steps > _MOST_STEPS or not ends_soon:
                    covering[loop.end] = state.copy(), done
                return go(loop.pc, state)
            reason = last.why or (
                "its trips are too many to follow" if last.hi < VAST else "the data decides its trips"
            )
            why, (cover, since) = (
                f"the loop at {loop.origin} may grow with every trip, and {reason}",
                covering[loop.end],
            )
            if done - since > _MOST_ROUNDS:
                raise UnboundedError(why)
            if cover.cover(state, why):
                go(loop.pc, cover.copy())

        while waiting:
            state = waiting.pop(pc := min(waiting))
            if pc in self.ends:
                trips.pop(pc, None), covering.pop(pc, None)
            while True:
                instruction, self.pc = self.code[pc], pc
                opcode, operands = instruction.opcode, instruction.operands
                self.steps += 1
                if opcode in ARITHMETIC:
                    state.ints[operands[0]] = ARITHMETIC[opcode](*[state.ints[each] for each in operands[1:]])
                elif opcode is opcodes.JUMP:
                    repeat(self.loops[operands[0]], state) if operands[0] <= pc else go(operands[0], state)
                    break
                elif not opcode.falls_through:
                    exits.append((state, instruction))
                    break
                elif opcode in (opcodes.JUMP_UNLESS, opcodes.CHECK):
                    lo, hi, _ = state.ints[operands[0]]
                    if opcode is opcodes.JUMP_UNLESS and lo <= 0 <= hi:
                        other = state if lo == hi else state.copy()
                        if self.narrow(other, number, operands[0], 0, 0):
                            go(operands[1], other)
                    if lo == hi == 0 or (lo == 0 and not self.narrow(state, number, operands[0], 1, hi)):
                        break
                elif not self.step(state, base, opcode, operands):
                    break
                if (pc := self.following[pc]) in waiting:
                    go(pc, state)
                    break
        return exits

    def narrow(self, state: State, routine: int, register: int, lo: int, hi: int) -> bool:
        """Learn that a register lies in `lo..hi`, and what follows for its operands. False if it cannot."""
        pending = [(register, (lo, hi))]
        while pending:
            register, (lo, hi) = pending.pop()
            old = state.ints[register]
            if (new := Interval(max(lo, old.lo), min(hi, old.hi), old.why)) == old:
                continue
            if new.lo > new.hi:
                return False
            state.ints[register] = new if max(-new.lo, new.hi) > VAST else Interval(new.lo, new.hi)
            if formula := self.formulas[routine].get(register):
                _, a, b = formula.operands
                pending += zip((a, b), limits_on_operands(formula.opcode, new, state.ints[a], state.ints[b]))
        return True

    # The other instructions

    def step(self, state: State, base: int, opcode: Any, operands: Any) -> bool:
        """False if no run gets past it."""
        r, s = state.ints, state.refs

        def put(out: int, thing: AbstractObject, *sources: int, fresh: int = 0) -> None:
            if fresh:
                self.reach(state, fresh)
            s[out] = thing
            state.hold(base + out, [base + source for source in sources])
            if fresh:
                own = frozenset([base + out])
                state.held[own] = state.held.get(own, 0) + fresh

        def listed(tag: int, registers: tuple[int, ...]) -> AbstractObject:
            return AbstractObject((exactly(tag), exactly(len(registers))), tuple(s[each] for each in registers))

        match opcode, *operands:
            case opcodes.ALLOCATE, out, size:
                most = _rounded(r[size])
                put(out, AbstractObject((Interval(_rounded(exactly(r[size].lo)), most),)), fresh=most)
            case opcodes.RELEASE, target:
                s.pop(target, None)
                state.hold(base + target)
            case opcodes.INVOKE, kernel, _, arguments:
                self.reach(state, self.scratch(kernel, tuple(r[each] for each in arguments)))
            case opcodes.SHARE, out, source:
                put(out, s[source], source)
            case opcodes.READ, out, *_:
                r[out] = self.given.get(self.pc) or self.read(r)
            case opcodes.SETTING, out, number:
                r[out] = Interval(0, 1 if number == opcodes.HAS_BLAS else MOST_SPARE_BYTES)
            case opcodes.DRAW, out, _:
                r[out] = Interval(0, sizes.MAX_VALUE, "a size is drawn at random")
            case opcodes.RESERVE, target, _, size:
                room, wanted = s[target].number(0), r[size]
                if wanted.hi > room.lo:
                    most = _rounded(wanted._replace(hi=max(wanted.hi, 2 * min(room.hi, wanted.hi))))
                    least = _rounded(exactly(max(wanted.lo, 2 * room.lo))) if wanted.lo > room.hi else room.lo
                    most = max(most, room.hi)
                    put(target, AbstractObject((Interval(min(least, most), most),)), fresh=most)
            case opcodes.ROOM, out, _, length:
                r[out] = r[length]
            case opcodes.GROW, out, room, _, _, (runs, row_bytes, _, wanted, _, _):
                r[room] = r[wanted]
                most = _rounded(functools.reduce(ARITHMETIC[opcodes.MULTIPLY], (r[runs], r[row_bytes], r[wanted])))
                put(out, _BORROWED, fresh=most)
            case opcodes.BRING, out, at, source, _, size, _:  # it either shares or copies
                r[at] = Interval(0, MOST)
                put(out, _BORROWED, source, fresh=_rounded(r[size]))
            case opcodes.MAKE_TENSOR, out, source, _, dtype, shape:
                put(out, AbstractObject((exactly(_ITEM_SIZES[dtype]), *(r[each] for each in shape))), source)
            case opcodes.LOCATE, out, at, tensor:
                r[at] = Interval(0, MOST)
                put(out, _BORROWED, tensor)
            case opcodes.SIZE, out, tensor, axis:
                r[out] = s[tensor].number(1 + axis)
            case opcodes.RANK, out, tensor:
                r[out] = exactly(len(s[tensor].numbers) - 1) if s[tensor].numbers else s[tensor].number(0)
            case opcodes.MAKE_LIST, out, items:
                put(out, listed(NO_TAG, items), *items)
            case opcodes.MAKE_RECORD | opcodes.MAKE_CLOSURE, out, tag, items:
                put(out, listed(tag, items), *items)
            case opcodes.LENGTH, out, items:
                r[out] = s[items].number(1)
            case opcodes.TAG | opcodes.UNWRAP, out, source:
                r[out] = s[source].number(0, -MOST)
            case opcodes.WRAP, out, value:
                put(out, AbstractObject((r[value],)))
            case opcodes.ITEM, out, items, at:  # which storage is the item's is not known, so it holds all the list's
                if s[items].numbers and not s[items].items:
                    return False
                put(out, s[items].item(r[at]), items)
            case opcodes.INSERT | opcodes.REMOVE, items, at, *added:
                put(items, _spliced(s[items], r[at], tuple(s[each] for each in added)), items, *added)
            case opcodes.CALL, outs, closure, args:
                inner, passed = base + _FRAME, (closure, *args)
                for position, register in enumerate(passed, 1):
                    state.hold(inner + position, [base + register])
                if not (end := self.call(self.targets([s[each] for each in passed]), state, inner)):
                    return False
                state.held = end.held
                for position, out in enumerate(outs):
                    put(out, end.refs.get(position, _BORROWED), _FRAME + position)
                state.held = after_return(state.held, inner, (), inner)
            case _:
                for kind, out in opcodes.Instruction(opcode, operands).flat():
                    if kind.access != "read":
                        assert kind is opcodes.IntOut, f"the memory of {opcode.name} is not accounted for"
                        r[out] = Interval(-MOST, MOST, f"nothing bounds the result of {opcode.name}")
        return True

    def read(self, ints: list[Interval]) -> Interval:
        count = self.counts[self.pc]
        if count.bound is None:
            return Interval(
                count.lo, sizes.MAX_VALUE, f"nothing bounds the size that is read from data at {count.origin}"
            )
        most = _most(count.bound, {name: ints[register] for name, register in count.registers})
        return Interval(count.lo, max(most.hi, count.lo), most.why)

    def _scratch(self, number: int, arguments: tuple[Interval, ...]) -> int:
        kernel, named, total = self.program.kernels[number], {f"n{at}": n for at, n in enumerate(arguments)}, 0
        for size, tasks in kernel.work.scratch:
            most = _most(size, named)
            if most.hi > pool.LARGEST and not most.why:
                most = most._replace(why=f"the data decides the scratch of {self.origins.get(self.pc, ('',))[-1]}")
            copies = max(min(_most(tasks, named).hi, self.threads), 1)
            total += copies * _rounded(most._replace(hi=most.hi + _SCRATCH_HEADER))
        return total


def _most(text: str, named: Mapping[str, Interval]) -> Interval:
    values = {name: lo if lo == hi else sizes.Symbol(name, lo, hi) for name, (lo, hi, _) in named.items()}
    lo, hi = sizes.bounds(parse_size(text, values))
    return Interval(lo, hi, next((each.why for each in named.values() if each.why), "") if hi > VAST else "")


def _spliced(old: AbstractObject, at: Interval, added: tuple[AbstractObject, ...]) -> AbstractObject:
    """The list with an item `added`, or else without one."""
    if not old.numbers:
        return old
    numbers = old.number(0), ARITHMETIC[opcodes.ADD](old.number(1), exactly(1 if added else -1))
    if old.in_order and at.lo == at.hi and len(old.items) < _LONGEST_LIST:
        return AbstractObject(numbers, old.items[: at.lo] + added + old.items[at.lo + (not added) :])
    return AbstractObject(numbers, merged(old.items + added), in_order=False)
