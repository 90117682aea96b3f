"""The VM's own call stack. Frames live on the heap, so the depth of a recursion does not depend on the C stack."""

from typing import Any

from dynvm.hybrid.native import native, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.structs import size_of
from dynvm.vm import libc
from dynvm.vm.objects import fail_with, release
from dynvm.vm.state import MISCALLED, MOST_FRAMES, OUT_OF_MEMORY, TOO_DEEP, Execution, Frame, NativeRoutine


@native
def new_frame(call: Execution, routine: NativeRoutine, parent: Frame) -> Frame:
    """With its constants, and no references yet. Null if the call has failed."""
    depth = parent.depth + 1 if parent else 0
    if depth > MOST_FRAMES:
        fail_with(call, TOO_DEEP)
        return reinterpret(Frame, 0)
    size = size_of(Frame) + 8 * (routine.ref_count + routine.int_count)
    frame: Frame = reinterpret(Frame, libc.malloc(size))
    if not frame:
        fail_with(call, OUT_OF_MEMORY, size)
        return frame
    frame.parent, frame.routine, frame.depth = parent, routine, depth
    libc.memset(frame.s, 0, 8 * routine.ref_count)
    libc.memcpy(frame.s + routine.ref_count, routine.constants, 8 * routine.constant_count)
    return frame


@script
def resume(call: Execution, frame: Any, pc: int) -> None:
    call.frame, call.s, call.r, call.pc = frame, frame.s, frame.s + frame.routine.ref_count, pc


@script
def sound(call: Execution, condition: bool) -> bool:
    """Fail the call unless `condition` holds, as it does in all that the compiler writes."""
    if not condition:
        fail_with(call, MISCALLED)
    return condition


@script
def holds(call: Execution, register: int, kind: int) -> bool:
    """The verifier cannot know the kind of an object that came out of a list or through a call."""
    return sound(call, call.s[register].kind == kind)


@native
def drop_frame(call: Execution, frame: Frame) -> Frame:
    """Release all that it holds, and give its parent."""
    parent = frame.parent
    for register in range(frame.routine.ref_count):
        if frame.s[register]:
            release(call, frame.s[register])
    libc.free(frame)
    return parent
