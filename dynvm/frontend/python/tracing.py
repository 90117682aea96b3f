"""What every call from a user's model shares: its source line, the builder that it adds to, and who may use its result.

A call outside any model is a *stage*: it gets a builder of its own, and its results remember the nodes that made them.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, ClassVar, NoReturn, TypeVar, cast

import attrs
import numpy as np

from dynvm import errors
from dynvm.errors import DynvmError, ModelError, UnsupportedError, located
from dynvm.ir.graph import Node
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.builder import Builder, active_builder

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])

# What each declared dim stands for in the function being traced. While it is unset, dims stand for themselves.
bindings: contextvars.ContextVar[Mapping[Symbol, Size]] = contextvars.ContextVar("bindings")
LIBRARY: dict[str, Callable[..., Any]] = {}  # by name, which is NumPy's wherever NumPy has the function
_NOT_THE_USERS = (*(os.path.dirname(module.__file__ or "") + os.sep for module in (errors, np)), "<attrs ")


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def user_line() -> str:
    """The innermost place on the stack that is outside dynvm and NumPy, as "model.py, line 12: y = x + w"."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (
        frame.f_code.co_filename.startswith(_NOT_THE_USERS) or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    if frame is None:
        return ""
    path = frame.f_code.co_filename
    text = linecache.getline(path, frame.f_lineno, frame.f_globals).strip()
    return f"{os.path.basename(path)}, line {frame.f_lineno}" + (f": {text}" if text else "")


@attrs.frozen(eq=False)
class MadeBy:
    """The call, outside any model, that gave an array. `nodes` compute it from the values of `operands`."""

    title: str
    operands: tuple[Any, ...]
    nodes: tuple[Node, ...]
    origin: str
    again: Callable[[], Any] | None = None  # repeats the call in the active builder, and gives the same result


class StageBuilder(Builder):
    """For one call outside any model. It notes the arrays that the call reads."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[int, Any] = {}


def traced(function: F) -> F:
    """Make the user's line the origin of the nodes that `function` builds, and the place of its errors."""

    @functools.wraps(function)
    def call(*args: object, **keywords: object) -> object:
        outer = active_builder()
        origin = user_line()
        builder = outer or StageBuilder()
        before = builder.origin
        try:
            with builder.active(origin):
                result = function(*args, **keywords)
        except DynvmError as error:
            error.args = (located(str(error), origin),)
            raise
        finally:
            builder.origin = before
        if builder is outer or not isinstance(builder, StageBuilder):
            return result
        title = function.__name__.strip("_")
        again = functools.partial(call, *args, **keywords)
        return _staged(result, MadeBy(title, tuple(builder.operands.values()), tuple(builder.nodes), origin, again))

    return cast(F, call)


def placed(function: F) -> F:
    """Make the user's line the place of the errors of `function`, which builds no nodes itself."""

    @functools.wraps(function)
    def call(*args: object, **keywords: object) -> object:
        try:
            return function(*args, **keywords)
        except DynvmError as error:
            error.args = (located(str(error), user_line()),)
            raise

    return cast(F, call)


def _staged(result: object, made_by: MadeBy) -> object:
    if type(result) is tuple or type(result) is list:
        again = made_by.again
        assert again is not None
        picks = (functools.partial(lambda at: again()[at], at) for at in range(len(result)))
        return type(result)(_staged(part, attrs.evolve(made_by, again=pick)) for part, pick in zip(result, picks))
    return result.staged(made_by) if isinstance(result, Traced) else result


def library(function: F) -> F:
    """Trace `function`, and let it serve the method, operator and NumPy function of its name."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: object, **keywords: object) -> object:
        try:
            signature.bind(*args, **keywords)
        except TypeError as fault:
            names = ", ".join(signature.parameters)
            raise ModelError(f"cannot call {function.__name__}({names}): {fault}") from None
        return function(*args, **keywords)

    LIBRARY[function.__name__] = traced(checked)
    return cast(F, LIBRARY[function.__name__])


def refusal(problem: str, hint: str, kind: type[DynvmError] = ModelError) -> DynvmError:
    """An error at the user's line, for code that is not `traced`."""
    return kind(located(f"{problem}\n  hint: {hint}", user_line()))


_NUMPY_NAMES = {"absolute": "abs", "amax": "max", "amin": "min", "around": "round"}
_WEIGHTS_HINT = "index a NumPy array as dv.asarray(w)[index], and call the functions of dynvm.lang instead of NumPy's"


class Traced:
    """A value that is known only at run time. It may be used in its `scope`, and in the blocks inside that."""

    what: ClassVar[str]
    weak = False  # whether it takes the dtype of the other operand, as a Python number does

    def __init__(self) -> None:
        self.scope: Builder | None = active_builder()

    def staged(self, made_by: MadeBy) -> Traced:
        """This value, as the result of a call outside any model."""
        raise NotImplementedError

    def check_scope(self) -> None:
        builder = active_builder()
        while builder is not self.scope and builder is not None:
            builder = builder.parent
        if builder is not self.scope:
            raise refusal(
                f"this {self.what} belongs to a branch, loop or function that has ended",
                "return it from there, instead of keeping it in an outer variable",
            )

    def __array__(self, *args: object, **keywords: object) -> NoReturn:
        raise refusal(f"NumPy cannot use this {self.what}: its value is not known until run time", _WEIGHTS_HINT)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **keywords: object) -> object:
        if "out" in keywords:
            raise refusal("a NumPy array cannot hold a run-time result", "write `a = a + b` instead of `a += b`")
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _stand_in(name)(*args, **keywords)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: Iterable[object], keywords: Mapping[str, object]
    ) -> object:
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__, function(0))
        return _stand_in(f"{function.__module__}.{function.__name__}".removeprefix("numpy."))(*args, **keywords)

    def __float__(self) -> float:
        raise refusal(
            f"this {self.what} cannot become a Python float: its value is not known until run time",
            "compute with it as it is, using dv.sqrt and the like instead of the math module",
        )

    def __round__(self, places: int | None = None) -> NoReturn:
        raise refusal(f"Python cannot round this {self.what}: its value is not known until run time", "use dv.round")


def _stand_in(name: str) -> Callable[..., object]:
    if (function := LIBRARY.get(_NUMPY_NAMES.get(name, name))) is None:
        hint = "compose it from the functions of dynvm.lang, or define an operator"
        raise refusal(f"numpy.{name} cannot take run-time values", hint, UnsupportedError)
    return function


def operator_method(name: str, swap: bool = False) -> Callable[..., Any]:
    """The method behind one of Python's operators. Among Python's numbers, the result is weak too."""

    def method(*operands: Any) -> Any:
        # Any other operand is refused by the function. Left to Python, `x == None` would quietly be False.
        if any(getattr(x, "__array_ufunc__", True) is None for x in operands):
            return NotImplemented
        weak = all(type(x) in (bool, int, float) or (isinstance(x, Traced) and x.weak) for x in operands)
        if weak and not name.startswith(("bitwise", "invert")):  # to Python, True + True is 2
            operands = tuple(x.astype(int) if getattr(x, "dtype", None) == "bool" else x for x in operands)
        result = LIBRARY[name](*(operands[::-1] if swap else operands))
        result.weak = weak
        return result

    return method
