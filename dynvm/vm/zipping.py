"""A builtin function that turns a matrix into a list of dicts. Python itself takes several times as long."""

from dynvm.hybrid.intrinsics import cast
from dynvm.hybrid.native import native, reinterpret
from dynvm.ir.dtypes import float64
from dynvm.ir.structs import Float32, Pointer
from dynvm.vm import python_api as py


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
