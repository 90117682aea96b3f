"""Python objects to the VM's, and back. All of this runs with the GIL held."""

import sys
from typing import Any

from dynvm.hybrid.native import address_of, global_struct, native, reinterpret
from dynvm.ir import dtypes
from dynvm.ir.sizes import MAX_DIM
from dynvm.ir.structs import Pointer
from dynvm.vm import libc, pool
from dynvm.vm import python_api as py
from dynvm.vm.objects import borrow, new_list, new_storage, new_tensor, on_stack, release
from dynvm.vm.state import POOLED, TENSOR, Call, List, Object, Port, Storage, Tensor

_FOREIGN_ORDER = ord(">" if sys.byteorder == "little" else "<")
_COPIED_BYTES = 4096  # a smaller output is copied, which is quicker than lending it storage


@native
def _fits(call: Call, array: py.Array, port: Port) -> bool:
    known = array.type in (reinterpret(Any, global_struct(py.PyArray_Type)), call.machine.device_array)
    if not known or 0 <= port.rank != array.rank:
        return False
    descriptor, plain = array.descriptor, py.C_CONTIGUOUS | py.ALIGNED
    fits = descriptor.scalar_type == port.scalar_type and descriptor.byte_order != _FOREIGN_ORDER
    for axis in range(array.rank):
        size, wanted = array.shape[axis], port.shape[axis] if port.rank >= 0 else -1
        fits = fits and (size == wanted or (wanted < 0 and size <= MAX_DIM))
    return fits and array.flags & plain == plain


@native
def from_python(call: Call, given: py.Array, port: Port, depth: int) -> Object:
    """What borrows the memory of an array, or of tuples of arrays `depth` deep. Null if `given` is anything else."""
    nothing: Object = reinterpret(Object, 0)
    if depth == 0:
        machine = call.machine
        on_device = given.type == machine.device_array
        call.gives_device_arrays |= on_device
        if not _fits(call, given, port):
            return nothing
        storage = borrow(call, machine.device if on_device else machine.host, given.data)
        if not storage:
            return nothing
        tensor = new_tensor(call, storage, 0, port.dtype, given.rank)
        release(call, storage)
        if tensor:
            libc.memcpy(tensor.shape, given.shape, 8 * given.rank)
        return tensor
    if given.type != reinterpret(Any, global_struct(py.PyTuple_Type)):
        return nothing
    length, optional = py.PyTuple_Size(given), port.optional and depth == port.depth
    items = reinterpret(List, 0) if optional and length > 1 else new_list(call, optional, length)
    for position in range(length if items else 0):
        item = from_python(call, py.PyTuple_GetItem(given, position), port, depth - 1)
        if not item:
            release(call, items)
            return nothing
        items.items[position], items.length = item, position + 1
    return items


@native
def _return_to_pool(capsule: Any) -> None:
    pool.give_back(reinterpret(Storage, py.PyCapsule_GetPointer(capsule, 0)))


@native
def _new_array(call: Call, tensor: Tensor, data: int) -> py.Array:
    """With the type and shape of `tensor`, and memory of its own if `data` is 0."""
    descriptor = call.machine.descriptors[tensor.dtype]
    kind = call.machine.device_array if call.gives_device_arrays else reinterpret(Any, global_struct(py.PyArray_Type))
    py.Py_IncRef(descriptor)
    return py.PyArray_NewFromDescr(kind, descriptor, tensor.rank, tensor.shape, 0, data, py.WRITEABLE if data else 0, 0)


@native
def _to_array(call: Call, tensor: Tensor) -> py.Array:
    """An array that belongs to the caller and shares memory with nothing else, or null with a Python error set."""
    storage, size = tensor.storage, 0
    for dtype in dtypes.ALL:
        size = dtype.itemsize if tensor.dtype == dtype.code else size
    for axis in range(tensor.rank):
        size *= tensor.shape[axis]
    machine, offset = call.machine, tensor.offset
    home = machine.device if call.gives_device_arrays else machine.host
    alone = storage.kind == POOLED and storage.references == 1 and tensor.references == 1
    if alone and storage.device == home and size >= _COPIED_BYTES and 2 * size >= storage.size:
        storage.references += 1
    elif call.gives_device_arrays:
        storage, offset = new_storage(call, home, size), 0
        if not storage:
            return py.PyBool_FromLong(0)  # it is dropped, since the call has failed
        machine.device.copy(call, storage, 0, tensor.storage, tensor.offset, size)
        machine.device.synchronise(call)
    else:
        array = _new_array(call, tensor, 0)
        if array:
            here = on_stack(call, array.data)
            machine.device.copy(call, here, 0, storage, offset, size)
        return array
    capsule = py.PyCapsule_New(storage, 0, address_of(_return_to_pool))
    array = _new_array(call, tensor, storage.handle + offset) if capsule else reinterpret(py.Array, 0)
    if not array:
        py.Py_DecRef(capsule)
    elif py.PyArray_SetBaseObject(array, capsule):
        py.Py_DecRef(array)
        return reinterpret(py.Array, 0)
    return array


@native
def to_python(call: Call, thing: Object) -> Any:
    """An array, a list or None; or null with a Python error set."""
    if thing.kind == TENSOR:
        return _to_array(call, reinterpret(Tensor, thing))
    items: List = reinterpret(List, thing)
    if not items.optional:
        return list_to_python(call, items.items, items.length)
    if items.length:
        return to_python(call, items.items[0])
    py.Py_IncRef(global_struct(py._Py_NoneStruct))
    return global_struct(py._Py_NoneStruct)


@native
def list_to_python(call: Call, things: Pointer[Object], count: int) -> Any:
    converted = py.PyList_New(count)
    for position in range(count if converted else 0):
        item = to_python(call, things[position])
        if not item:
            py.Py_DecRef(converted)
            return item
        py.PyList_SetItem(converted, position, item)
    return converted
