"""The parts of Python's stable C API and of NumPy's C API (version 2) that the entry uses.

`Any` is `void *`, and also stands where a null pointer is passed as 0.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dynvm.hybrid.native import external
from dynvm.ir.structs import Byte, Float64, Int32, Pointer, Struct

C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400


class PyObject(Struct):
    references: int
    type: PyObject


class Descriptor(PyObject):
    scalar_type: PyObject
    kind: Byte
    character: Byte
    byte_order: Byte


class PyArray(PyObject):
    data: Any
    rank: Int32
    shape: Pointer[int]
    strides: Pointer[int]
    base: PyObject
    descriptor: Descriptor
    flags: Int32


class PyArray_Type(Struct):
    pass


@external
def Py_IncRef(thing: PyObject) -> None: ...
@external
def Py_DecRef(thing: PyObject) -> None: ...
@external
def PyErr_NoMemory() -> PyObject: ...
@external
def PyErr_Fetch(kind: Pointer[PyObject], value: Pointer[PyObject], traceback: Pointer[PyObject]) -> None: ...
@external
def PyErr_Restore(kind: PyObject, value: PyObject, traceback: PyObject) -> None: ...
@external
def PyErr_Clear() -> None: ...
@external
def PyObject_GetAttr(thing: PyObject, name: PyObject) -> PyObject: ...
@external
def PyObject_CallNoArgs(function: PyObject) -> PyObject: ...
@external
def PyObject_Str(thing: PyObject) -> PyObject: ...
@external
def PyObject_IsTrue(thing: PyObject) -> Int32: ...
@external
def PyObject_SetAttr(thing: PyObject, name: PyObject, value: PyObject) -> Int32: ...
@external
def PyErr_CheckSignals() -> Int32: ...
@external
def PyBool_FromLong(value: int) -> PyObject: ...
@external
def PyLong_AsVoidPtr(number: PyObject) -> Any: ...
@external
def PyBytes_FromStringAndSize(data: Any, size: int) -> PyObject: ...
@external
def PyDict_Size(mapping: PyObject) -> int: ...
@external
def PyDict_GetItem(mapping: PyObject, key: PyObject) -> PyArray: ...
@external
def PyDict_SetItem(mapping: PyObject, key: PyObject, value: PyObject) -> Int32: ...
@external
def PyDict_Copy(mapping: PyObject) -> PyObject: ...
@external
def PyFloat_FromDouble(value: Float64) -> PyObject: ...
@external
def PyTuple_Size(items: PyObject) -> int: ...
@external
def PyTuple_GetItem(items: PyObject, index: int) -> PyArray: ...
@external
def PyTuple_New(size: int) -> PyObject: ...
@external
def PyTuple_SetItem(items: PyObject, index: int, item: PyObject) -> Int32: ...
@external
def PyLong_AsLongLong(number: PyObject) -> int: ...
@external
def PyLong_FromLongLong(value: int) -> PyObject: ...
@external
def PyList_Size(items: PyObject) -> int: ...
@external
def PyList_GetItem(items: PyObject, index: int) -> PyObject: ...
@external
def PyList_Append(items: PyObject, item: PyObject) -> Int32: ...
@external
def PyList_AsTuple(items: PyObject) -> PyObject: ...
@external
def PyList_New(size: int) -> PyObject: ...
@external
def PyList_SetItem(items: PyObject, index: int, item: PyObject) -> Int32: ...
@external
def PyCapsule_New(pointer: Any, name: Any, destructor: Callable[[PyObject], None]) -> PyObject: ...
@external
def PyCapsule_GetPointer(capsule: PyObject, name: Any) -> Any: ...
@external
def PyEval_SaveThread() -> Any: ...
@external
def PyEval_RestoreThread(state: Any) -> None: ...
@external
def PyArray_NewFromDescr(
    kind: PyObject,
    descriptor: PyObject,
    rank: Int32,
    shape: Pointer[int],
    strides: Any,
    data: Any,
    flags: Int32,
    parent: Any,
) -> PyArray: ...
@external
def PyArray_SetBaseObject(array: PyArray, base: PyObject) -> Int32: ...
