"""The types of tensor elements, and of the pointers through which the loop IR reaches them."""

import functools
import math
from typing import Any

import attrs
import numpy as np


@attrs.frozen(eq=False, repr=False)
class DType:
    """There is one instance per type, so `is` compares them."""

    name: str
    kind: str  # "bool", "int", "uint", "float" or "pointer"
    bits: int
    code: int = 0  # the number in saved files, which is ONNX's
    target: Any = None  # what a pointer points at

    def __repr__(self) -> str:
        return self.name

    @property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def numpy(self) -> np.dtype:
        return np.dtype(self.name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def lowest(self) -> Any:
        if self.is_float:
            return -math.inf
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def highest(self) -> Any:
        return math.inf if self.is_float else self.lowest + (1 << self.bits) - 1

    def convert(self, value: Any) -> Any:
        """The Python number that `value` becomes in this type. Integers wrap."""
        if self.kind == "bool":
            return bool(value)
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(self.numpy.type(value))
        return (int(value) - self.lowest) % (1 << self.bits) + self.lowest


bool_ = DType("bool", "bool", 1, 9)
int8 = DType("int8", "int", 8, 3)
int16 = DType("int16", "int", 16, 5)
int32 = DType("int32", "int", 32, 6)
int64 = DType("int64", "int", 64, 7)
uint8 = DType("uint8", "uint", 8, 2)
uint16 = DType("uint16", "uint", 16, 4)
uint32 = DType("uint32", "uint", 32, 12)
uint64 = DType("uint64", "uint", 64, 13)
float32 = DType("float32", "float", 32, 1)
float64 = DType("float64", "float", 64, 11)

ALL = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_CODE = {dtype.code: dtype for dtype in ALL}


@functools.cache
def pointer_to(target: Any) -> DType:
    """The type of a pointer to elements of a `DType`, to a `Struct`, or to a function of some `Signature`."""
    return DType(f"{getattr(target, '__name__', target)}*", "pointer", 64, target=target)


def dtype_of(spelled: Any) -> DType:
    """The `DType` for itself, its name, or NumPy's dtype."""
    return spelled if isinstance(spelled, DType) else BY_NAME[np.dtype(spelled).name]
