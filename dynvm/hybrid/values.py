"""The kinds of value that a script meets while it is evaluated."""

from typing import TypeGuard

import numpy as np

from dynvm.hybrid.tensors import ScriptTensor
from dynvm.ir.exprs import Expr, Integer, Scalar, as_expr
from dynvm.ir.sizes import SizeExpr, is_size


def is_dynamic(value: object) -> TypeGuard[SizeExpr | Expr]:
    """Whether it is a number that only the run knows."""
    return isinstance(value, (SizeExpr, Expr))


def is_number(value: object) -> TypeGuard[Scalar]:
    return is_dynamic(value) or isinstance(value, (int, float))


def is_integer(value: object) -> TypeGuard[Integer]:
    return is_size(value) or (isinstance(value, Expr) and not value.dtype.is_float)


def is_tensor(value: object) -> TypeGuard[ScriptTensor]:
    return isinstance(value, ScriptTensor)


def holds_run_time_values(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(holds_run_time_values, value))
    return is_dynamic(value) or is_tensor(value)


def described(value: object) -> str:
    """A value that is out of place, for a message."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        return "a tensor"
    if is_dynamic(value):
        return f"a number of type {as_expr(value).dtype}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if type(value) is object:
        return "something that differs in form from path to path"
    return repr(value) if value is None or isinstance(value, (int, float, str)) else f"a {type(value).__name__}"
