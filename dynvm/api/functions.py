"""`@dv.function`: a model in Python, which compiles itself when it is called on arrays."""

import sys
import types
from collections.abc import Callable

from dynvm.api import compile
from dynvm.errors import ModelError
from dynvm.frontend.python import functions
from dynvm.frontend.python.integers import described
from dynvm.frontend.python.records import local_names
from dynvm.frontend.python.tracing import bindings
from dynvm.vm.machine import VirtualMachine


class CompilingFunction(functions.Function):
    _machine: VirtualMachine | None = None

    def _run(self, /, *args: object, **keywords: object) -> object:
        if self._machine is None:
            self._machine = VirtualMachine(compile(self))
        return self._machine(*args, **keywords)


def function(python: Callable[..., object]) -> functions.Function:
    """Make a model of a function or method. Called on NumPy arrays, it compiles itself for the CPU and runs."""
    if not isinstance(python, types.FunctionType | types.MethodType):
        raise ModelError(f"@dv.function needs a function or a method, not {described(python)}")
    return CompilingFunction(python, local_names(sys._getframe(1)), bindings.get({}))
