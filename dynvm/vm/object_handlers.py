"""What the opcodes for lists, records, integers, closures and calls do."""

from typing import Any

from dynvm.bytecode import opcodes
from dynvm.hybrid.native import native, reinterpret
from dynvm.hybrid.script import script
from dynvm.vm import libc
from dynvm.vm.frames import drop_frame, holds, new_frame, resume, sound
from dynvm.vm.handlers import Operands, count_jump, handles
from dynvm.vm.objects import new_integer, new_list, put, release, shared, with_room
from dynvm.vm.state import INTEGER, LIST, NO_TAG, RETURNED, RUNNING, Execution, Frame, Integer, List


@script
def list_in(call: Execution, register: int) -> List:
    return reinterpret(List, call.s[register])


@script
def _has_place(call: Execution, register: int, position: int, beyond: int = 0) -> bool:
    """Whether it holds a list with this position, or one up to `beyond` past its last. If not, the call has failed."""
    return holds(call, register, LIST) and sound(call, 0 <= position < list_in(call, register).length + beyond)


@native
def _make(call: Execution, out: int, tag: int, items: Operands) -> None:
    made = new_list(call, tag, items[0])
    if made:
        made.length = items[0]
        for position in range(items[0]):
            made.items[position] = shared(call.s[items[position + 1]])
    put(call, out, made)


@native
def _own_list(call: Execution, register: int) -> List:
    """Give the register a list that is its alone and has room for one more item. Null if the call has failed."""
    old = list_in(call, register)
    if old.references > 1 or old.length == old.capacity:
        put(call, register, with_room(call, old))
    return list_in(call, register)


@handles(opcodes.MAKE_LIST)
def make_list(call: Execution, out: int, items: Operands) -> None:
    _make(call, out, NO_TAG, items)


@handles(opcodes.MAKE_RECORD)
def make_record(call: Execution, out: int, tag: int, items: Operands) -> None:
    _make(call, out, tag, items)


@handles(opcodes.MAKE_CLOSURE)
def make_closure(call: Execution, out: int, routine: int, items: Operands) -> None:
    _make(call, out, routine, items)


@handles(opcodes.LENGTH)
def length(call: Execution, out: int, items: int) -> None:
    if holds(call, items, LIST):
        call.r[out] = list_in(call, items).length


@handles(opcodes.TAG)
def tag(call: Execution, out: int, record: int) -> None:
    if holds(call, record, LIST):
        call.r[out] = list_in(call, record).tag


@handles(opcodes.ITEM)
def item(call: Execution, out: int, items: int, at: int) -> None:
    if _has_place(call, items, call.r[at]):
        put(call, out, shared(list_in(call, items).items[call.r[at]]))


@handles(opcodes.INSERT)
def insert(call: Execution, items: int, at: int, item: int) -> None:
    if not _has_place(call, items, call.r[at], 1):
        return
    own, position = _own_list(call, items), call.r[at]
    if own:
        libc.memmove(own.items + (position + 1), own.items + position, 8 * (own.length - position))
        own.items[position] = shared(call.s[item])
        own.length += 1


@handles(opcodes.REMOVE)
def remove(call: Execution, items: int, at: int) -> None:
    if not _has_place(call, items, call.r[at]):
        return
    own, position = _own_list(call, items), call.r[at]
    if own:
        release(call, own.items[position])
        own.length -= 1
        libc.memmove(own.items + position, own.items + (position + 1), 8 * (own.length - position))


@handles(opcodes.WRAP)
def wrap(call: Execution, out: int, a: int) -> None:
    put(call, out, new_integer(call, call.r[a]))


@handles(opcodes.UNWRAP)
def unwrap(call: Execution, out: int, integer: int) -> None:
    if holds(call, integer, INTEGER):
        call.r[out] = reinterpret(Integer, call.s[integer]).value


@native
def _start(call: Execution, parent: Frame, closure: int, args: Operands, results: int) -> bool:
    """Go on in a new frame for a closure. Tells whether that worked."""
    if not holds(call, closure, LIST) or not sound(call, 0 <= list_in(call, closure).tag < call.machine.routine_count):
        return False
    routine = call.machine.routines[list_in(call, closure).tag]
    if not sound(call, routine.params == args[0] + 1 and routine.results == results):
        return False
    frame = new_frame(call, routine, parent)
    if not frame:
        return False
    frame.s[0], frame.s[1] = shared(call.s[0]), shared(call.s[closure])
    for position in range(args[0]):
        frame.s[position + 2] = shared(call.s[args[position + 1]])
    resume(call, frame, routine.start)
    count_jump(call)
    return True


@handles(opcodes.CALL)
def call_(call: Execution, out: Operands, closure: int, args: Operands) -> None:
    call.frame.pc, call.frame.out = call.pc, out
    _start(call, call.frame, closure, args, out[0])


@handles(opcodes.TAIL_CALL)
def tail_call(call: Execution, closure: int, args: Operands) -> None:
    old = call.frame
    if _start(call, old.parent, closure, args, old.routine.results):
        drop_frame(call, old)


@handles(opcodes.RETURN)
def return_(call: Execution, results: Operands) -> None:
    frame: Any = call.frame
    if frame.parent:
        resume(call, frame.parent, frame.parent.pc)
        for position in range(1, results[0] + 1):
            put(call, call.frame.out[position], shared(frame.s[results[position]]))
        drop_frame(call, frame)
    else:
        if not call.machine.device.defers:  # One that does waits later, once the outputs are on their way.
            call.machine.device.synchronise(call)
        call.results = results
        if call.outcome.status == RUNNING:
            call.outcome.status = RETURNED
