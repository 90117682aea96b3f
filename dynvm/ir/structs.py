"""C structs, declared once as annotated classes, for compiled code and for ctypes alike.

In an annotation `int` is int64, a `Struct` class is a pointer to one, `Pointer[T]` points at elements, `Any` is
`void *`, a `Callable` is a function pointer, and `Annotated[Pointer[T], n]` holds n elements in place.
"""

from __future__ import annotations

import collections.abc
import ctypes
import functools
import typing
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar

from dynvm.ir.dtypes import DType, bool_, float32, float64, int32, int64, pointer_to, uint8
from dynvm.ir.frozen import Frozen

T = TypeVar("T")
Int32: TypeAlias = Annotated[int, int32]
Byte: TypeAlias = Annotated[int, uint8]
Float32: TypeAlias = Annotated[float, float32]
Float64: TypeAlias = Annotated[float, float64]
_C_TYPES: dict[DType, type[ctypes._SimpleCData[Any]]] = {
    bool_: ctypes.c_bool,
    uint8: ctypes.c_uint8,
    int32: ctypes.c_int32,
    int64: ctypes.c_int64,
    float32: ctypes.c_float,
    float64: ctypes.c_double,
}


class Struct:
    """The base of struct declarations. A subclass's fields follow those of its base."""


class Pointer(Generic[T]):
    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __add__(self, count: int) -> Pointer[T]: ...


class Signature(Frozen):
    params: tuple[DType, ...]
    result: DType


class Field(Frozen):
    offset: int
    dtype: DType
    count: int | None  # of elements held in place


def native_type(annotation: Any) -> DType:
    """The loop IR type for an annotation. A function that returns nothing returns an int64 that is ignored."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return args[1]
    if origin is Pointer:
        return pointer_to(native_type(args[0]))
    if origin is collections.abc.Callable:
        return pointer_to(Signature(tuple(map(native_type, args[0])), native_type(args[1])))
    if annotation is Any:
        return pointer_to(uint8)
    if annotation in (int, bool, None, type(None)):
        return bool_ if annotation is bool else int64
    assert issubclass(annotation, Struct), f"{annotation} has no native type"
    return pointer_to(annotation)


@functools.cache
def layout(struct: type) -> dict[str, Field]:
    fields, end = {}, 0
    for name, annotation in typing.get_type_hints(struct, include_extras=True).items():
        count, args = None, typing.get_args(annotation)
        if typing.get_origin(annotation) is Annotated and isinstance(args[1], int):
            count, annotation = args[1], typing.get_args(args[0])[0]
        dtype = native_type(annotation)
        offset = end + -end % dtype.itemsize
        fields[name] = Field(offset, dtype, count)
        end = offset + dtype.itemsize * (1 if count is None else count)
    return fields


@functools.cache
def ctype(struct: type) -> Any:
    """The same struct for ctypes, with every pointer as a plain address."""

    def member(field: Field) -> Any:
        element = ctypes.c_uint64 if field.dtype.kind == "pointer" else _C_TYPES[field.dtype]
        return element if field.count is None else element * field.count

    members = [(name, member(field)) for name, field in layout(struct).items()]
    return type(struct.__name__, (ctypes.Structure,), {"_fields_": members})


def size_of(struct: type) -> int:
    return ctypes.sizeof(ctype(struct))
