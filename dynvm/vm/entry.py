"""The entry from Python: a builtin function that takes the feed and runs the program with the GIL released.

It accepts only a dict of exactly the inputs, each a plain contiguous array of the right type and shape, and gives
False for anything else, which `feeds` then mends or explains. It gives a list of arrays, or a `Failure` as bytes.
"""

import sys
from typing import Any

from dynvm.hybrid.native import address_of, global_struct, native, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir import dtypes
from dynvm.ir.sizes import MAX_DIM
from dynvm.ir.structs import Pointer, size_of
from dynvm.vm import libc, pool
from dynvm.vm import python_api as py
from dynvm.vm.dispatch import execute
from dynvm.vm.handlers import tensor_in
from dynvm.vm.host import offer_services
from dynvm.vm.objects import borrow, new_tensor, put
from dynvm.vm.state import POOLED, RETURNED, RUNNING, Call, Failure, Machine, Port, Storage, Tensor

_FOREIGN_ORDER = ord(">" if sys.byteorder == "little" else "<")
_COPIED_BYTES = 4096  # a smaller output is copied, which is quicker than lending it storage


@native
def _fits(array: py.Array, port: Port) -> bool:
    if not array or array.type != reinterpret(Any, global_struct(py.PyArray_Type)) or array.rank != port.rank:
        return False
    descriptor, plain = array.descriptor, py.C_CONTIGUOUS | py.ALIGNED
    fits = descriptor.scalar_type == port.scalar_type and descriptor.byte_order != _FOREIGN_ORDER
    for axis in range(port.rank):
        size, wanted = array.shape[axis], port.shape[axis]
        fits = fits and (size == wanted or (wanted < 0 and size <= MAX_DIM))
    return fits and array.flags & plain == plain


@native
def _return_to_pool(capsule: Any) -> None:
    pool.give_back(reinterpret(Storage, py.PyCapsule_GetPointer(capsule, 0)))


@native
def _to_array(call: Call, tensor: Tensor) -> py.Array:
    """An array that belongs to the caller and shares memory with nothing else, or null with a Python error set."""
    storage, size = tensor.storage, 0
    for dtype in dtypes.ALL:
        size = dtype.itemsize if tensor.dtype == dtype.code else size
    for axis in range(tensor.rank):
        size *= tensor.shape[axis]
    alone = storage.kind == POOLED and storage.references == 1 and tensor.references == 1
    lend = alone and size >= _COPIED_BYTES and 2 * size >= storage.size
    descriptor, kind = call.machine.descriptors[tensor.dtype], global_struct(py.PyArray_Type)
    py.Py_IncRef(descriptor)
    data, flags = (storage.handle + tensor.offset, py.WRITEABLE) if lend else (0, 0)
    array = py.PyArray_NewFromDescr(kind, descriptor, tensor.rank, tensor.shape, 0, data, flags, 0)
    if array and lend:
        capsule = py.PyCapsule_New(storage, 0, address_of(_return_to_pool))
        if capsule:
            storage.references += 1
        if not capsule or py.PyArray_SetBaseObject(array, capsule):
            py.Py_DecRef(array)
            return reinterpret(py.Array, 0)
    elif array:
        libc.memcpy(array.data, storage.handle + tensor.offset, size)
    return array


@script
def _outputs(call: Call) -> Any:
    results = call.results
    arrays = py.PyList_New(results[0])
    for position in range(results[0] if arrays else 0):
        array = _to_array(call, tensor_in(call, results[position + 1]))
        if not array:
            py.Py_DecRef(arrays)
            arrays = reinterpret(Any, 0)
            break
        py.PyList_SetItem(arrays, position, array)
    return arrays


@script
def _carve(block: Any, sizes: tuple[int, ...]) -> Any:
    """Consecutive pieces of `block`."""
    pieces: Any = ()
    for size in sizes:
        pieces += (block,)
        block += size
    return pieces


@native
def enter(bound: Any, feed: Any) -> Any:
    machine: Machine = reinterpret(Machine, py.PyLong_AsVoidPtr(bound))
    count = machine.input_count
    if py.PyDict_Size(feed) != count:
        return py.PyBool_FromLong(0)
    words = (machine.ref_count, machine.int_count, machine.most_arguments, count)
    sizes = (size_of(Call), size_of(Failure), (count + 1) * size_of(Storage), *(8 * n for n in words))
    block = libc.malloc(sizes[0] + sizes[1] + sizes[2] + 8 * (words[0] + words[1] + words[2] + words[3]))
    if not block:
        return py.PyErr_NoMemory()
    call: Call = reinterpret(Call, block)
    _, call.outcome, borrowed, call.s, call.r, call.arguments, held = _carve(block, sizes)
    arrays: Pointer[py.Array] = reinterpret(Pointer[py.Array], held)
    call.machine, call.pc, call.bytes_used, call.outcome.status = machine, 0, 0, RUNNING
    offer_services(call)
    libc.memset(call.s, 0, 8 * machine.ref_count)
    libc.memcpy(call.r, machine.constants, 8 * machine.constant_count)
    call.s[0] = borrow(reinterpret(Storage, borrowed), machine.weights)

    taken = 0
    while taken < count:
        port = machine.inputs[taken]
        array = py.PyDict_GetItem(feed, port.name)
        if not _fits(array, port):
            break
        py.Py_IncRef(array)  # another thread may empty the feed meanwhile
        arrays[taken] = array
        taken += 1
        storage = borrow(reinterpret(Storage, borrowed + taken * size_of(Storage)), array.data)
        call.s[taken] = tensor = new_tensor(call, storage, 0, port.dtype, port.rank)
        if tensor:
            libc.memcpy(tensor.shape, array.shape, 8 * port.rank)

    if taken < count:
        result = py.PyBool_FromLong(0)
    else:
        thread = py.PyEval_SaveThread()
        execute(call)
        py.PyEval_RestoreThread(thread)
        returned = call.outcome.status == RETURNED
        result = _outputs(call) if returned else py.PyBytes_FromStringAndSize(call.outcome, size_of(Failure))

    for register in range(machine.ref_count):
        put(call, register, 0)
    for position in range(taken):
        py.Py_DecRef(arrays[position])
    pool.age(machine.device)
    libc.free(block)
    return result
