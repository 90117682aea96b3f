"""The entry from Python: a builtin function that takes the feed and runs the program with the GIL released.

It accepts only a dict of exactly the inputs, each a plain contiguous array of the right type and shape, or a table
for what is no tensor. For anything else it gives False, and `feeds` then mends or explains it. Otherwise it gives the
list of outputs, their table if some are no tensors, or a `Failure` as bytes.
"""

from typing import Any

from dynvm.hybrid.native import native, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.structs import Pointer, size_of
from dynvm.vm import libc, pool
from dynvm.vm import python_api as py
from dynvm.vm.conversion import from_python, to_python
from dynvm.vm.dispatch import execute
from dynvm.vm.float_mode import restore_float_mode, use_default_float_mode
from dynvm.vm.frames import drop_frame, new_frame, resume
from dynvm.vm.host import offer_services
from dynvm.vm.objects import borrow, release
from dynvm.vm.state import (
    INTERRUPTED,
    NO_STREAM,
    RETURNED,
    RUNNING,
    Execution,
    Failure,
    Frame,
    NativeEntry,
    Object,
    Storage,
)
from dynvm.vm.stopping import interrupt, now


@script
def _carve(block: Any, sizes: tuple[int, ...]) -> Any:
    """Consecutive pieces of `block`."""
    pieces: Any = ()
    for size in sizes:
        pieces += (block,)
        block += size
    return pieces


@native
def enter(bound: py.PyObject, feed: py.PyObject) -> py.PyObject:
    entry: NativeEntry = reinterpret(NativeEntry, py.PyLong_AsVoidPtr(bound))
    machine, count = entry.machine, entry.routine.params
    device = machine.device
    if py.PyDict_Size(feed) != count:
        return py.PyBool_FromLong(0)
    sizes = (size_of(Execution), size_of(Failure), 8 * machine.most_arguments, 8 * count)
    block = libc.malloc(sum(sizes))
    if not block:
        return py.PyErr_NoMemory()
    call: Execution = reinterpret(Execution, block)
    _, call.outcome, call.arguments, room = _carve(block, sizes)
    held: Pointer[py.PyArray] = reinterpret(Pointer[py.PyArray], room)
    call.machine, call.bytes_used, call.outcome.status, call.outcome.pc = machine, 0, RUNNING, 0
    call.outcome.member, call.unchecked_bytes, call.terminate = 0, 0, entry.terminate
    call.jumps, call.last_polled, call.gives_device_arrays = 0, 0, 0
    call.status, call.unheard = reinterpret(Storage, 0), 0
    call.working, call.outputs, call.stream, call.must_wait, call.lane = device, device, NO_STREAM, 0, 0
    call.deadline = now() + entry.timeout if entry.timeout else 0
    offer_services(call)
    frame = new_frame(call, entry.routine, reinterpret(Frame, 0))
    if not frame:
        libc.free(block)
        return py.PyErr_NoMemory()
    resume(call, frame, entry.routine.start)
    call.s[0] = borrow(call, device, machine.weights)

    taken = 0
    while taken < count:
        port = entry.inputs[taken]
        given = py.PyDict_GetItem(feed, port.name)
        call.s[taken + 1] = from_python(call, given, port) if given else reinterpret(Object, 0)
        if not call.s[taken + 1]:
            break
        py.Py_IncRef(given)  # another thread may empty the feed meanwhile
        held[taken] = given
        taken += 1

    if taken < count and call.outcome.status == RUNNING:
        result = py.PyBool_FromLong(0)
    else:
        call.thread = py.PyEval_SaveThread()
        use_default_float_mode(call)
        if device.defers:
            device.begin(call)
        execute(call)
        py.PyEval_RestoreThread(call.thread)
        result = _result(call)
        restore_float_mode(call)

    while call.frame:
        call.frame = drop_frame(call, call.frame)
    if call.status:
        release(call, call.status)
    for position in range(taken):
        py.Py_DecRef(held[position])
    if device.defers:
        device.end(call)
    else:
        pool.age(device)
    if call.outcome.status == INTERRUPTED:
        py.PyErr_Restore(call.exception[0], call.exception[1], call.exception[2])
    libc.free(block)
    return result


@script
def _result(call: Execution) -> py.PyObject:
    if call.outcome.status == INTERRUPTED:
        return reinterpret(py.PyObject, 0)
    if call.outcome.status == RETURNED:
        call.outcome.status = RUNNING  # copying from a device can still fail
        outputs = to_python(call, call.results)
        if not outputs:
            interrupt(call)
        if call.machine.device.defers:
            call.thread = py.PyEval_SaveThread()
            call.machine.device.finish(call)
            py.PyEval_RestoreThread(call.thread)
        if not outputs or call.outcome.status == RUNNING:
            return outputs
        py.Py_DecRef(outputs)
    return py.PyBytes_FromStringAndSize(call.outcome, size_of(Failure))
