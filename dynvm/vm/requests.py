"""A builtin function for all that Python asks of a stream's state but a step: to set it, to copy it and to read it."""

from typing import Any

from dynvm.hybrid.native import native, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.structs import Pointer
from dynvm.vm import python_api as py
from dynvm.vm.calls import delivered, end_call, free_call, new_call
from dynvm.vm.conversion import from_array, to_array
from dynvm.vm.holding import copied, copy_runs, elements, length_of, new_like, put_rows_back, row_bytes_of
from dynvm.vm.objects import release
from dynvm.vm.state import READ_STATE, RUNNING, SET_STATE, Execution, NativeEntry, Request, Slot, TensorObject


@native
def serve(bound: py.PyObject, address: py.PyObject) -> py.PyObject:
    """Do the `Request` at this address. This gives a list, which has the arrays that were read, or a `Failure`."""
    call = new_call(reinterpret(NativeEntry, py.PyLong_AsVoidPtr(bound)))
    if not call:
        return py.PyErr_NoMemory()
    request: Request = reinterpret(Request, py.PyLong_AsVoidPtr(address))
    outputs: py.PyObject = reinterpret(py.PyObject, 0)
    if call.state:
        if request.kind == SET_STATE:
            _borrow_arrays(call, request.arrays)
        call.thread = py.PyEval_SaveThread()
        _prepare_successors(call, request)
        py.PyEval_RestoreThread(call.thread)
    if call.outcome.status == RUNNING:
        outputs = delivered(call, _take_arrays(call) if request.kind == READ_STATE else py.PyList_New(0))
    elif call.state:
        call.machine.device.synchronise(call)
    result = end_call(call, outputs)
    free_call(call)
    return result


@script
def _borrow_arrays(call: Execution, arrays: Any) -> None:
    for number in range(call.state.count):
        slot = call.state.slots[number]
        slot.successor = reinterpret(
            TensorObject, from_array(call, py.PyTuple_GetItem(arrays, number), slot.port.dtype)
        )


@native
def _prepare_successors(call: Execution, request: Request) -> None:
    device = call.machine.device
    if device.defers:
        device.begin(call)
    if call.outcome.status == RUNNING:
        put_rows_back(call, request.source)
    for number in range(call.state.count):
        if call.outcome.status != RUNNING:
            return
        slot, source = call.state.slots[number], request.source.slots[number]
        if request.kind == SET_STATE:
            given = slot.successor
            slot.next_room = length_of(slot, given)
            slot.successor = copied(call, slot, given, slot.next_room, slot.next_room)
            release(call, given)
        elif request.kind == READ_STATE:
            slot.successor = copied(call, slot, slot.tensor, slot.room, length_of(slot, slot.tensor))
        elif request.axes[number] >= 0:
            slot.successor, slot.next_room = _picked(call, source, request.axes[number], request), source.room
        elif source != slot:
            slot.successor, slot.next_room = copied(call, slot, source.tensor, source.room, source.room), source.room
    if not device.defers:
        device.synchronise(call)


@native
def _picked(call: Execution, slot: Slot, axis: int, request: Request) -> TensorObject:
    """The request's entries along an axis, which is not the one that grows. Null if the call has failed."""
    source = slot.tensor
    # For each index on the axes before that one, an entry is some runs.
    outer, runs = elements(source, 0, axis), 1
    size = pace = elements(source, axis + 1, source.rank) * slot.itemsize
    if axis < slot.axis:
        row = row_bytes_of(slot, source)
        runs, size, pace = elements(source, axis + 1, slot.axis), length_of(slot, source) * row, slot.room * row
    elif slot.axis >= 0:
        outer = elements(source, 0, slot.axis) * slot.room * elements(source, slot.axis + 1, axis)

    entry, count = runs * pace, request.count
    target = new_like(call, slot, source, outer * count * entry)
    if target:
        target.shape[axis] = count
        picks: Pointer[int] = request.picks
        for before in range(outer if size else 0):
            for place in range(count):
                at, start = (before * count + place) * entry, (before * source.shape[axis] + picks[place]) * entry
                copy_runs(call, target.storage, at, pace, source.storage, start, pace, runs, size)
    return target


@native
def _take_arrays(call: Execution) -> py.PyObject:
    """The successors as a list of arrays, so that they do not succeed. Null with a Python error set."""
    arrays = py.PyList_New(0)
    for number in range(call.state.count if arrays else 0):
        slot = call.state.slots[number]
        array = to_array(call, slot.successor)
        release(call, slot.successor)
        slot.successor = reinterpret(TensorObject, 0)
        has_failed = not array or py.PyList_Append(arrays, array) != 0
        py.Py_DecRef(array)
        if has_failed:
            py.Py_DecRef(arrays)
            return reinterpret(py.PyObject, 0)
    return arrays
