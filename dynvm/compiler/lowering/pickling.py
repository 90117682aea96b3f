"""Pickles the IR, for the processes that compile kernels and for their cache.

Dtypes, sizes and the expressions of sizes are compared by identity, so the other process must find or build its own.
Anything else, the loop IR inside an operator included, is pickled as usual.
"""

import io
import pickle
from collections.abc import Callable
from types import FunctionType, NotImplementedType
from typing import TypeAlias

import numpy as np

from dynvm.compiler.lowering.kernel_specs import SizeParameter, parameter
from dynvm.ir import dtypes, sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.exprs import DataIndex, Expr, as_expr
from dynvm.ir.frozen import Frozen
from dynvm.ir.graph import Array
from dynvm.ir.sizes import Apply, Polynomial, Size, SizeExpr, Symbol

Rebuilding: TypeAlias = tuple[Callable[..., object], tuple[object, ...]]  # a function, and its arguments
_OWN_PACKAGES = ("dynvm", "builtins", "copyreg", "numpy")  # and those whose plain data it holds


def dumps(item: object, own_code_only: bool = False) -> bytes:
    """`item` for `loads`. It raises a `PicklingError` if some part cannot be sent.

    Classes and functions are pickled by name. With `own_code_only`, any that is not dynvm's raises that error too.
    """
    pickled, symbols = _pickled([], item, own_code_only)
    if symbols:
        # The age of symbols decides the order of terms, and so the code. They must be made again in the same order.
        pickled, _ = _pickled(sorted(symbols, key=sizes.order), item, own_code_only)
    return pickled


def loads(pickled: bytes) -> object:
    _, item = pickle.loads(pickled)
    return item


def _pickled(first: list[Symbol], item: object, own_code_only: bool) -> tuple[bytes, list[Symbol]]:
    """The pickle of both, and the symbols that loading it makes."""
    file = io.BytesIO()
    pickler = _Pickler(file, own_code_only)
    try:
        pickler.dump((first, item))
    except (AttributeError, TypeError, RecursionError) as fault:  # These come of local classes, and of deep formulas.
        raise pickle.PicklingError(str(fault)) from None
    return file.getvalue(), pickler.symbols


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, own_code_only: bool) -> None:
        super().__init__(file)
        self._own_code_only = own_code_only
        self.symbols: list[Symbol] = []

    def reducer_override(self, item: object) -> Rebuilding | NotImplementedType:
        match item:
            case SizeParameter():
                return parameter, (item.position, item.lo >= 0)
            case DataIndex():
                self.symbols.append(item)
                return DataIndex, (item.value, item.upper + 1)
            case Symbol():
                self.symbols.append(item)
                return Symbol, (item.name, item.lo, item.upper)
            case Apply():
                return _applied, (item.function, item.args)
            case Polynomial():
                return _polynomial, (item.terms,)
            case Expr() if item.size is not None:
                return as_expr, (item.size,)
            case DType(kind="pointer"):
                return dtypes.pointer_to, (item.target,)
            case DType():
                return _dtype_named, (item.name,)
            case Frozen():  # without its cached properties, which would make equal ones differ
                return type(item), tuple(item.as_dict().values())
            case Array():
                return _array, (item.type.dtype, item.data.shape, item.data.tobytes())
            case type() | FunctionType() if self._own_code_only and item.__module__.split(".")[0] not in _OWN_PACKAGES:
                raise pickle.PicklingError(f"{item.__qualname__} is not part of dynvm")
        return NotImplemented


def _applied(function: str, args: tuple[Size, ...]) -> Size:
    return sizes.FUNCTIONS[function](*args)


def _polynomial(terms: tuple[tuple[tuple[SizeExpr, ...], int], ...]) -> Size:
    return sum(factor * sizes.product(monomial) for monomial, factor in terms)


def _dtype_named(name: str) -> DType:
    return dtypes.BY_NAME[name]


def _array(dtype: DType, shape: tuple[int, ...], data: bytes) -> Array:
    return Array(np.frombuffer(data, dtype.numpy).reshape(shape))
