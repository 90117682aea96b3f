"""What the runtime assumes of NumPy, against NumPy's own header and objects."""

import re
from pathlib import Path

import numpy as np

from dynvm.ir.structs import ctype
from dynvm.vm import python_api as py
from dynvm.vm.runtime import NUMPY_SLOTS

HEADERS = Path(np.get_include()) / "numpy"


def test_the_slots_and_flags_are_those_of_the_headers():
    table, types = ((HEADERS / name).read_text() for name in ("__multiarray_api.h", "ndarraytypes.h"))
    for name, slot in NUMPY_SLOTS.items():
        assert int(re.search(rf"#define {name}\b.*?PyArray_API\[(\d+)\]", table, re.S)[1]) == slot
    for name in "C_CONTIGUOUS", "ALIGNED", "WRITEABLE":
        assert int(re.search(rf"#define NPY_ARRAY_{name}\s+(\w+)", types)[1], 16) == getattr(py, name)


def test_the_structs_read_what_python_sees():
    array = np.zeros((2, 3, 5), ">i2")[1:]
    seen = ctype(py.PyArray).from_address(id(array))
    assert (seen.type, seen.data, seen.rank, seen.flags) == (id(np.ndarray), array.ctypes.data, 3, array.flags.num)
    assert (seen.base, seen.descriptor) == (id(array.base), id(array.dtype))
    descriptor = ctype(py.Descriptor).from_address(id(array.dtype))
    assert (descriptor.scalar_type, chr(descriptor.byte_order)) == (id(np.int16), array.dtype.byteorder)
