"""Makes methods into C functions that give a `CUresult`."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import POINTER, c_int, c_void_p
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import attrs

from dynvm.gpu.emulator.contexts import ContextStack
from dynvm.gpu.emulator.errors import DriverError, Result

# What a C caller passes for a result. Its target has whichever C type the function was exported with.
if TYPE_CHECKING:
    Pointer: TypeAlias = ctypes._Pointer[Any]
else:
    Pointer = ctypes._Pointer

_Method = TypeVar("_Method", bound=Callable[..., int | None])


@attrs.frozen
class _Export:
    method: Callable[..., int | None]
    parameters: tuple[type, ...]
    needs: str  # "nothing", "init" or "context"


_EXPORTS: dict[str, _Export] = {}


def export(name: str, *parameters: type, needs: str = "context") -> Callable[[_Method], _Method]:
    """The method succeeds unless it raises, or gives a status of its own."""

    def register(method: _Method) -> _Method:
        _EXPORTS[name] = _Export(method, parameters, needs)
        return method

    return register


def require(holds: object, problem: str, result: Result = Result.CUDA_ERROR_INVALID_VALUE) -> None:
    if not holds:
        raise DriverError(result, problem)


def give(out: Pointer, value: object) -> None:
    require(out, "the pointer for the result is null")
    out[0] = value


class Library:
    """Its functions stay valid as long as this object does, and run one at a time."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finaliser may free memory in the middle of another call
        self._callbacks: dict[str, ctypes._CFunctionType] = {}
        self._is_initialised = False
        self._contexts = ContextStack()
        self._problems: dict[int, str] = {}  # the latest for each result
        self._strings: dict[str, ctypes.Array[ctypes.c_char]] = {}  # callers may keep what `cuGetErrorString` gave them

    def address(self, name: str) -> int:
        """Where the C function of this name is."""
        with self._lock:
            if name not in self._callbacks:
                signature = ctypes.CFUNCTYPE(c_int, *_EXPORTS[name].parameters)
                self._callbacks[name] = signature(functools.partial(self._call, name, _EXPORTS[name]))
            return ctypes.cast(self._callbacks[name], c_void_p).value or 0

    def _call(self, name: str, exported: _Export, *arguments: object) -> int:
        try:
            with self._lock:
                if exported.needs != "nothing":
                    require(self._is_initialised, "cuInit was not called", Result.CUDA_ERROR_NOT_INITIALIZED)
                if exported.needs == "context":
                    has_context = self._contexts.top() is not None
                    require(has_context, "this thread has no context", Result.CUDA_ERROR_INVALID_CONTEXT)
                return exported.method(self, *arguments) or Result.CUDA_SUCCESS
        except DriverError as error:
            result, problem = error.result, str(error)
        except BaseException as error:  # ctypes would print it and return an arbitrary result
            result, problem = Result.CUDA_ERROR_UNKNOWN, f"{name} was stopped by {error!r}"
        self._problems[result] = " ".join(problem.split())
        return result

    @export("cuGetErrorName", c_int, POINTER(c_void_p), needs="nothing")
    def _error_name(self, result: int, out: Pointer) -> None:
        self._give_string(out, result, lambda known: known.name)

    @export("cuGetErrorString", c_int, POINTER(c_void_p), needs="nothing")
    def _error_string(self, result: int, out: Pointer) -> None:
        self._give_string(out, result, lambda known: self._problems.get(known, known.name if known else "no error"))

    def _give_string(self, out: Pointer, result: int, word: Callable[[Result], str]) -> None:
        give(out, None)
        require(result in list(Result), f"{result} is no result that the emulator gives")
        text = word(Result(result))
        out[0] = ctypes.addressof(self._strings.setdefault(text, ctypes.create_string_buffer(text.encode())))
