"""The types of tensor elements, and of the pointers through which the loop IR reaches them.

The *narrow* types are only stored. The loop IR sees their bits as an unsigned integer, a whole byte if they have
fewer, and operators compute in a wider type. A `string` is only stored too, as its code (`ir/vocabulary.py`).
"""

import functools
import math
from typing import Any, Protocol, TypeAlias

import numpy as np

from dynvm.ir.frozen import Frozen


class DType(Frozen, eq=False):
    """There is one instance per type, so `is` compares them."""

    name: str
    kind: str  # "bool", "int", "uint", "float", "string" or "pointer"
    bits: int
    code: int = 0  # the number in saved files, which is ONNX's
    target: Any = None  # what a pointer points at

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @functools.cached_property
    def numpy(self) -> np.dtype:
        if self is string:
            return np.dtype([("code", np.int32)])  # a record, so that NumPy does not take it for a number either
        if self.is_narrow and self is not float16:
            import ml_dtypes  # which is slow to import

            return np.dtype(getattr(ml_dtypes, self.name))
        return np.dtype(self.name)

    @functools.cached_property
    def is_narrow(self) -> bool:
        return self.bits < (32 if self.is_float else 8) and self.kind != "bool"

    @property
    def is_half(self) -> bool:
        return self.is_float and self.bits == 16

    @property
    def storage(self) -> "DType":
        """The type of an element in the loop IR."""
        if self is string:
            return int32
        return self if not self.is_narrow else uint16 if self.bits == 16 else uint8

    @property
    def wide(self) -> "DType":
        """The type that operators compute in, which holds every value of this one."""
        return {"float": float32, "int": int8, "uint": uint8}[self.kind] if self.is_narrow else self

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @functools.cached_property
    def lowest(self) -> Any:
        if self.is_float:
            return -math.inf
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @functools.cached_property
    def highest(self) -> Any:
        return math.inf if self.is_float else self.lowest + (1 << self.bits) - 1

    def convert(self, value: float) -> Any:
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

ALL = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64)  # that the loop IR has
NARROW = (
    float16 := DType("float16", "float", 16, 10),
    bfloat16 := DType("bfloat16", "float", 16, 16),
    float8_e4m3fn := DType("float8_e4m3fn", "float", 8, 17),
    float8_e4m3fnuz := DType("float8_e4m3fnuz", "float", 8, 18),
    float8_e5m2 := DType("float8_e5m2", "float", 8, 19),
    float8_e5m2fnuz := DType("float8_e5m2fnuz", "float", 8, 20),
    float8_e8m0fnu := DType("float8_e8m0fnu", "float", 8, 24),
    float6_e2m3fn := DType("float6_e2m3fn", "float", 6, 27),
    float6_e3m2fn := DType("float6_e3m2fn", "float", 6, 28),
    float4_e2m1fn := DType("float4_e2m1fn", "float", 4, 23),
    DType("int4", "int", 4, 22),
    DType("uint4", "uint", 4, 21),
    DType("int2", "int", 2, 26),
    DType("uint2", "uint", 2, 25),
)
string = DType("string", "string", 32, 8)
IN_TENSORS = (*ALL, *NARROW, string)
BY_NAME = {dtype.name: dtype for dtype in IN_TENSORS}
NUMERIC = {dtype.name: dtype for dtype in ALL + NARROW}  # those of models and operators that are written in Python
IN_SCRIPTS = {dtype.name: dtype for dtype in ALL}
BY_CODE = {dtype.code: dtype for dtype in IN_TENSORS}


@functools.cache
def pointer_to(target: object) -> DType:
    """The type of a pointer to elements of a `DType`, to a `Struct`, or to a function of some `Signature`."""
    return DType(f"{getattr(target, '__name__', target)}*", "pointer", 64, target=target)


def stored_as(dtype: DType) -> DType:
    """The type of an element in memory, where a bool takes a byte."""
    return uint8 if dtype is bool_ else dtype


DTypeLike: TypeAlias = "DType | np.dtype | type | str"


def dtype_of(spelled: DTypeLike) -> DType:
    """The `DType` for itself, its name, or NumPy's dtype. Scripts use this, so it knows no narrow type by name."""
    return spelled if isinstance(spelled, DType) else IN_SCRIPTS[np.dtype(spelled).name]


def dtype_held_by(array: np.ndarray) -> DType:
    return string if array.dtype == string.numpy else NUMERIC[array.dtype.name]


class HasDType(Protocol):
    """A tensor in any of its forms, or the type of one."""

    @property
    def dtype(self) -> DType: ...
