"""Python's arrays, and the tables of `structures`, to the VM's objects and back. All of this runs with the GIL held."""

import sys

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import address_of, global_struct, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir import dtypes
from dynvm.ir.dtypes import int64
from dynvm.ir.sizes import MAX_DIM
from dynvm.ir.structs import Int32, Pointer
from dynvm.vm import libc, pool
from dynvm.vm import python_api as py
from dynvm.vm.cuda.inputs import describe_foreign, follow_array, mark_stream, room_to_describe
from dynvm.vm.objects import (
    borrow,
    fail_with,
    new_integer,
    new_list,
    new_storage,
    new_tensor,
    on_stack,
    release,
    shared,
)
from dynvm.vm.room import has_room
from dynvm.vm.state import (
    ANY_RANK,
    INTEGER,
    INTEGER_ROW,
    LIST,
    LIST_ROW,
    NO_TAG,
    OUT_OF_MEMORY,
    POOLED,
    RUNNING,
    TENSOR,
    Execution,
    InputPort,
    Integer,
    List,
    Object,
    Storage,
    TensorObject,
)

_FOREIGN_ORDER = ord(">" if sys.byteorder == "little" else "<")
_COPIED_BYTES = 4096  # a smaller output is copied, which is quicker than lending it storage
_SPARED_BYTES = 1 << 17  # that an output on a GPU may hold however small it is, since a copy there costs a launch


@script
def _is_array(call: Execution, given: py.PyArray) -> bool:
    return given.type in (reinterpret(py.PyObject, global_struct(py.PyArray_Type)), call.machine.device_array)


@native
def _has_shape(port: InputPort, shape: Pointer[int]) -> bool:
    fits = True
    for axis in range(port.rank):
        size, wanted = shape[axis], port.shape[axis]
        fits = fits and (size == wanted or (wanted < 0 and size <= MAX_DIM))
    return fits


@native
def takes_shape(port: InputPort, rank: int, shape: Pointer[int]) -> bool:
    if port.rank != ANY_RANK:
        return port.rank == rank and _has_shape(port, shape)
    fits = True
    for axis in range(rank):
        fits = fits and shape[axis] <= MAX_DIM
    return fits


@script
def _fits(array: py.PyArray, port: InputPort) -> bool:
    descriptor, plain = array.descriptor, py.C_CONTIGUOUS | py.ALIGNED
    fits = descriptor.scalar_type == port.scalar_type and descriptor.byte_order != _FOREIGN_ORDER
    return fits and array.flags & plain == plain and takes_shape(port, array.rank, array.shape)


@native
def _borrowed(call: Execution, on_device: bool, data: int, dtype: int, rank: int, shape: Pointer[int]) -> Object:
    machine = call.machine
    call.gives_device_arrays |= on_device
    storage = borrow(call, machine.device if on_device else machine.host, data)
    if not storage:
        return storage
    tensor = new_tensor(call, storage, 0, dtype, rank)
    release(call, storage)
    if tensor:
        libc.memcpy(tensor.shape, shape, 8 * rank)
    return tensor


@native
def from_array(call: Execution, given: py.PyArray, dtype: int) -> Object:
    on_device = given.type == call.machine.device_array
    if on_device:
        follow_array(call, given)
    return _borrowed(call, on_device, given.data, dtype, given.rank, given.shape)


@native
def _from_foreign(call: Execution, given: py.PyArray, port: InputPort) -> Object:
    found = room_to_describe()
    if describe_foreign(call, given, port, found) and _has_shape(port, found.shape):
        return _borrowed(call, True, found.data + found.byte_offset, port.dtype, port.rank, found.shape)
    return reinterpret(Object, 0)


@script
def _number(row: py.PyObject, at: int) -> int:
    return py.PyLong_AsLongLong(py.PyTuple_GetItem(row, at))


@native
def _from_row(call: Execution, row: py.PyObject, earlier: List) -> Object:
    kind = _number(row, 0)
    if kind == INTEGER_ROW:
        return new_integer(call, _number(row, 1))
    if kind != LIST_ROW:
        return from_array(call, py.PyTuple_GetItem(row, 1), kind)
    length = py.PyTuple_Size(row) - 2
    items = new_list(call, _number(row, 1), length)
    if items:
        items.length = length
        for position in range(length):
            items.items[position] = shared(earlier.items[_number(row, position + 2)])
    return items


@native
def from_python(call: Execution, given: py.PyArray, port: InputPort) -> Object:
    """What borrows the memory of an array, or of those in a table. Null if `given` is not what the port takes."""
    made: Object = reinterpret(Object, 0)
    if port.rank >= 0:
        if _is_array(call, given):
            return from_array(call, given, port.dtype) if _fits(given, port) else made
        return _from_foreign(call, given, port) if call.machine.device_array else made
    if given.type != call.machine.table:
        return made
    count = py.PyList_Size(given)
    rows = new_list(call, NO_TAG, count)
    while rows and rows.length < count:
        made = _from_row(call, py.PyList_GetItem(given, rows.length), rows)
        if not made:
            break
        rows.items[rows.length] = made
        rows.length += 1
    if made:
        made.references += 1
    if rows:
        release(call, rows)
    return made


@native
def _return_to_pool(capsule: py.PyObject) -> None:
    pool.give_back(reinterpret(Storage, py.PyCapsule_GetPointer(capsule, 0)))


@native
def _new_array(call: Execution, tensor: TensorObject, data: int) -> py.PyArray:
    """With the type and shape of `tensor`, and memory of its own if `data` is 0."""
    descriptor = call.machine.descriptors[tensor.dtype]
    kind = (
        call.machine.device_array
        if call.gives_device_arrays
        else reinterpret(py.PyObject, global_struct(py.PyArray_Type))
    )
    py.Py_IncRef(descriptor)
    return py.PyArray_NewFromDescr(kind, descriptor, tensor.rank, tensor.shape, 0, data, py.WRITEABLE if data else 0, 0)


@native
def to_array(call: Execution, tensor: TensorObject) -> py.PyObject:
    """An array that belongs to the caller and shares memory with nothing else, or null with a Python error set."""
    storage, size = tensor.storage, 0
    for dtype in dtypes.IN_TENSORS:
        size = dtype.itemsize if tensor.dtype == dtype.code else size
    for axis in range(tensor.rank):
        size *= tensor.shape[axis]
    machine, offset = call.machine, tensor.offset
    home = machine.device if call.gives_device_arrays else machine.host
    alone = storage.kind == POOLED and storage.references == 1 and tensor.references == 1
    snug = size >= _COPIED_BYTES and 2 * size >= storage.size
    if call.gives_device_arrays:
        snug = size > 0 and max(2 * size, _SPARED_BYTES) >= storage.size
    if alone and storage.device == home and snug:
        storage.references += 1
        if call.gives_device_arrays:
            machine.escapes[storage.site] = 1
    elif call.gives_device_arrays:
        storage, offset = new_storage(call, call.outputs, size), 0
        if not storage:
            return py.PyBool_FromLong(0)  # it is dropped, since the call has failed
        machine.device.copy(call, storage, 0, tensor.storage, tensor.offset, size)
    elif not has_room(call, size):
        fail_with(call, OUT_OF_MEMORY, size)
        return py.PyBool_FromLong(0)
    else:
        array = _new_array(call, tensor, 0)
        if array:
            here = on_stack(call, array.data)
            machine.device.copy(call, here, 0, storage, offset, size)
        return array
    capsule = py.PyCapsule_New(storage, 0, address_of(_return_to_pool))
    array = _new_array(call, tensor, storage.handle + offset) if capsule else reinterpret(py.PyArray, 0)
    if not array:
        py.Py_DecRef(capsule)
    elif py.PyArray_SetBaseObject(array, capsule) or (call.gives_device_arrays and not mark_stream(call, array)):
        py.Py_DecRef(array)
        return reinterpret(py.PyArray, 0)
    return array


@native
def _enqueue(call: Execution, queue: Pointer[Pointer[Object]], length: Pointer[int], thing: Object) -> int:
    """The row of `thing`, or -1 if the call has failed. A record or closure that has one keeps it."""
    items: List = reinterpret(List, thing)
    is_record, row = thing.kind == LIST and items.tag != NO_TAG, length[0]
    if is_record and items.link:
        return items.link - 1
    if row & (row - 1) == 0:
        larger = libc.realloc(queue[0], 16 * row + 8)
        if not larger:
            fail_with(call, OUT_OF_MEMORY, 16 * row)
            return -1
        queue[0] = reinterpret(Pointer[Object], larger)
    queue[0][row], length[0] = thing, row + 1
    if is_record:
        items.link = row + 1
    return row


@native
def _to_row(call: Execution, queue: Pointer[Pointer[Object]], length: Pointer[int], thing: Object) -> py.PyObject:
    if thing.kind == TENSOR:
        return to_array(call, reinterpret(TensorObject, thing))
    if thing.kind == INTEGER:
        return py.PyLong_FromLongLong(reinterpret(Integer, thing).value)
    items: List = reinterpret(List, thing)
    row = py.PyTuple_New(items.length + 1)
    for position in range(items.length + 1 if row else 0):
        number = py.PyLong_FromLongLong(
            _enqueue(call, queue, length, items.items[position - 1]) if position else items.tag
        )
        if not number:
            py.Py_DecRef(row)
            return number
        py.PyTuple_SetItem(row, position, number)
    return row


@native
def to_python(call: Execution, results: Pointer[Int32]) -> py.PyObject:
    """A list of arrays if those are all that these registers hold, or else their table, as a tuple.

    Null with a Python error set, or anything at all once the call has failed.
    """
    count, plain = results[0], True
    for position in range(count):
        plain = plain and call.s[results[position + 1]].kind == TENSOR
    if not plain:
        return _to_table(call, results)
    arrays = py.PyList_New(count)
    for position in range(count if arrays else 0):
        array = to_array(call, reinterpret(TensorObject, call.s[results[position + 1]]))
        if not array:
            py.Py_DecRef(arrays)
            return array
        py.PyList_SetItem(arrays, position, array)
    return arrays


@native
def _to_table(call: Execution, results: Pointer[Int32]) -> py.PyObject:
    """Its first row is a tuple of the results."""
    whole = new_list(call, NO_TAG, results[0])
    if not whole:
        return py.PyBool_FromLong(0)
    whole.length = results[0]
    for position in range(results[0]):
        whole.items[position] = call.s[results[position + 1]]  # not counted, so that arrays can still be lent
    length = pointer_into(allocate((2,), int64))
    queue: Pointer[Pointer[Object]] = reinterpret(Pointer[Pointer[Object]], length + 1)
    length[0], length[1], done = 0, 0, 0
    _enqueue(call, queue, length, whole)
    rows = py.PyList_New(0)
    while rows and done < length[0] and call.outcome.status == RUNNING:
        row = _to_row(call, queue, length, queue[0][done])
        if not row or py.PyList_Append(rows, row):
            py.Py_DecRef(rows)
            rows = reinterpret(py.PyObject, 0)
        py.Py_DecRef(row)
        done += 1
    libc.free(queue[0])
    libc.free(whole)
    table = py.PyList_AsTuple(rows) if rows else rows
    py.Py_DecRef(rows)
    return table
