"""The parts of Python's stable C API and of NumPy's C API (version 2) that the entry uses."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dynvm.hybrid.native import external
from dynvm.ir.structs import Byte, Int32, Pointer, Struct

C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400


class PyObject(Struct):
    references: int
    type: Any


class Descriptor(PyObject):
    scalar_type: Any
    kind: Byte
    character: Byte
    byte_order: Byte


class Array(PyObject):
    data: Any
    rank: Int32
    shape: Pointer[int]
    strides: Pointer[int]
    base: Any
    descriptor: Descriptor
    flags: Int32


class PyArray_Type(Struct):
    pass


@external
def Py_IncRef(thing: Any) -> None: ...
@external
def Py_DecRef(thing: Any) -> None: ...
@external
def PyErr_NoMemory() -> Any: ...
@external
def PyErr_Clear() -> None: ...
@external
def PyObject_GetAttr(thing: Any, name: Any) -> Any: ...
@external
def PyObject_CallNoArgs(function: Any) -> Any: ...
@external
def PyObject_IsTrue(thing: Any) -> Int32: ...
@external
def PyObject_SetAttr(thing: Any, name: Any, value: Any) -> Int32: ...
@external
def PyErr_CheckSignals() -> Int32: ...
@external
def PyBool_FromLong(value: int) -> Any: ...
@external
def PyLong_AsVoidPtr(number: Any) -> Any: ...
@external
def PyBytes_FromStringAndSize(data: Any, size: int) -> Any: ...
@external
def PyDict_Size(mapping: Any) -> int: ...
@external
def PyDict_GetItem(mapping: Any, key: Any) -> Array: ...
@external
def PyTuple_Size(items: Any) -> int: ...
@external
def PyTuple_GetItem(items: Any, index: int) -> Array: ...
@external
def PyTuple_New(size: int) -> Any: ...
@external
def PyTuple_SetItem(items: Any, index: int, item: Any) -> Int32: ...
@external
def PyLong_AsLongLong(number: Any) -> int: ...
@external
def PyLong_FromLongLong(value: int) -> Any: ...
@external
def PyList_Size(items: Any) -> int: ...
@external
def PyList_GetItem(items: Any, index: int) -> Any: ...
@external
def PyList_Append(items: Any, item: Any) -> Int32: ...
@external
def PyList_AsTuple(items: Any) -> Any: ...
@external
def PyList_New(size: int) -> Any: ...
@external
def PyList_SetItem(items: Any, index: int, item: Any) -> Int32: ...
@external
def PyCapsule_New(pointer: Any, name: Any, destructor: Callable[[Any], None]) -> Any: ...
@external
def PyCapsule_GetPointer(capsule: Any, name: Any) -> Any: ...
@external
def PyEval_SaveThread() -> Any: ...
@external
def PyEval_RestoreThread(state: Any) -> None: ...
@external
def PyArray_NewFromDescr(
    kind: Any, descriptor: Any, rank: Int32, shape: Pointer[int], strides: Any, data: Any, flags: Int32, parent: Any
) -> Array: ...
@external
def PyArray_SetBaseObject(array: Array, base: Any) -> Int32: ...
