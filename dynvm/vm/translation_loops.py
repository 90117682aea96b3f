"""The inner loops of `translation`, as builtin functions. Each gives null if it fails, with a Python error set."""

from dynvm.hybrid.intrinsics import cast
from dynvm.hybrid.native import native, reinterpret
from dynvm.ir.dtypes import float64
from dynvm.ir.structs import Float32, Int32, Pointer
from dynvm.vm import python_api as py


@native
def _code_of(known: py.PyObject, unknown: py.PyObject, text: py.PyObject) -> int:
    """It is -1 if there is no memory for a new one."""
    found: py.PyObject = py.PyDict_GetItem(known, text)
    if not found:
        found = py.PyDict_GetItem(unknown, text)
    if found:
        return py.PyLong_AsLongLong(found)
    code = py.PyDict_Size(known) + py.PyDict_Size(unknown)
    number = py.PyLong_FromLongLong(code)
    if not number or py.PyDict_SetItem(unknown, text, number):
        code = -1
    py.Py_DecRef(number)
    return code


@native
def fill_codes(known: py.PyObject, arguments: py.PyObject) -> py.PyObject:
    """The arguments are a list, the dict of the call's unknown strings, and an array with room for each item's code."""
    items, unknown = py.PyTuple_GetItem(arguments, 0), py.PyTuple_GetItem(arguments, 1)
    codes: Pointer[Int32] = reinterpret(Pointer[Int32], py.PyTuple_GetItem(arguments, 2).data)
    for position in range(py.PyList_Size(items)):
        text = py.PyObject_Str(py.PyList_GetItem(items, position))
        code = _code_of(known, unknown, text) if text else -1
        py.Py_DecRef(text)
        if code < 0:
            return reinterpret(py.PyObject, 0)
        codes[position] = code
    return py.PyBool_FromLong(1)


@native
def _zip_row(template: py.PyObject, keys: py.PyObject, values: Pointer[Float32]) -> py.PyObject:
    """Copying a dict that has the keys already is quicker than growing one, and keeps their order there."""
    row = py.PyDict_Copy(template)
    for column in range(py.PyTuple_Size(keys) if row else 0):
        number = py.PyFloat_FromDouble(cast(values[column], float64))
        if not number or py.PyDict_SetItem(row, py.PyTuple_GetItem(keys, column), number):
            py.Py_DecRef(number)
            py.Py_DecRef(row)
            return reinterpret(py.PyObject, 0)
        py.Py_DecRef(number)
    return row


@native
def zip_rows(bound: py.PyObject, matrix: py.PyArray) -> py.PyObject:
    """`bound` is the template and the tuple of keys. The matrix is contiguous float32, with a column for each key."""
    template, keys = py.PyTuple_GetItem(bound, 0), py.PyTuple_GetItem(bound, 1)
    values: Pointer[Float32] = reinterpret(Pointer[Float32], matrix.data)
    rows = py.PyList_New(matrix.shape[0])
    for position in range(matrix.shape[0] if rows else 0):
        row = _zip_row(template, keys, values + position * matrix.shape[1])
        if not row:
            py.Py_DecRef(rows)
            return row
        py.PyList_SetItem(rows, position, row)
    return rows
