"""Compiles kernels in other processes, beside this one. They only ever save time: what they fail at is done here."""

import collections
import contextlib
import io
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from dynvm.bytecode.program import Kernel
from dynvm.compiler import progress
from dynvm.compiler.lowering.kernel_specs import parameter
from dynvm.compiler.lowering.launches import LaunchSpec
from dynvm.compiler.lowering.prologues import compile_launch
from dynvm.compiler.target import Target
from dynvm.ir import dtypes, sizes
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Array
from dynvm.ir.sizes import Size
from dynvm.system import processes

# A worker imports its target, and so all the kernels, while the parent is still busy with its passes.
_START = "import {}; from dynvm.compiler.lowering.workers import serve; serve()"
# The packages whose classes and functions may be sent.
_SENT = ("dynvm.ops", "dynvm.targets", "dynvm.compiler", "dynvm.ir", "dynvm.cpu", "dynvm.gpu", "dynvm.bytecode")
_SLOW = 0.15  # seconds, which a kernel takes only if it was not in the cache
_KERNELS_PER_LATE_WORKER = 6  # It takes about as long to start as to compile that many for CUDA.

Compiled = tuple[Kernel, Size]


class Workers:
    """`early` processes start at once, and get ready during the passes. Up to `late` start if kernels prove slow."""

    def __init__(self, target: Target, early: int = 0, late: int = 0) -> None:
        self._target = target
        self._waiting: collections.deque[tuple[int, LaunchSpec]] = collections.deque()
        self._done: dict[int, Compiled] = {}
        self._late = late
        self._processes: list[Any] = []
        self._feeders: list[threading.Thread] = []
        self._start(early)

    def _start(self, count: int) -> None:
        code = _START.format(type(self._target).__module__)
        self._processes += [process for _ in range(count) if (process := processes.start(code))]

    def _feed_all(self) -> None:
        for process in self._processes[len(self._feeders) :]:
            self._feeders.append(threading.Thread(target=self._feed, args=(process,), daemon=True))
            self._feeders[-1].start()

    def compile_all(self, specs: list[LaunchSpec]) -> list[Compiled]:
        self._waiting.extend(enumerate(specs))
        self._feed_all()
        for number, spec in self._taken():
            progress.report("compiling kernels", len(self._done), len(specs))
            began = time.perf_counter()
            self._done[number] = compile_launch(spec, self._target)
            if self._late and time.perf_counter() - began > _SLOW:
                self._start(min(self._late, len(self._waiting) // _KERNELS_PER_LATE_WORKER))
                self._late = 0
                self._feed_all()
        if len(self._done) < len(specs):
            for feeder in self._feeders:
                feeder.join()
        return [self._done.get(number) or compile_launch(spec, self._target) for number, spec in enumerate(specs)]

    def _taken(self) -> Iterator[tuple[int, LaunchSpec]]:
        with contextlib.suppress(IndexError):
            while True:
                yield self._waiting.popleft()

    def _feed(self, process: Any) -> None:
        with contextlib.suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            _Unpickler(process.stdout).load()  # it is ready
            for number, spec in self._taken():
                with contextlib.suppress(pickle.PicklingError):
                    _send((spec, self._target), process.stdin)
                    self._done[number] = _Unpickler(process.stdout).load()

    def close(self) -> None:
        self._waiting.clear()
        for process in self._processes:
            processes.stop(process)


def _send(item: Any, pipe: Any) -> None:
    """Nothing is written unless all of it can be pickled."""
    _Pickler(message := io.BytesIO()).dump(item)
    pipe.write(message.getvalue())
    pipe.flush()


class _Pickler(pickle.Pickler):
    """Sizes and dtypes are compared by identity, so they are sent by name. Users' own operators are not sent."""

    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, sizes.Symbol):
            return "parameter", int(item.name[1:]), item.lo >= 0
        if isinstance(item, sizes.Apply):
            return "apply", item.function, item.args
        if isinstance(item, sizes.SizeExpr):
            return "polynomial", tuple(sizes.terms_of(item).items())
        if isinstance(item, dtypes.DType):
            return "dtype", item.name
        if isinstance(item, Array):
            return "array", item.type.dtype.name, item.data.shape, item.data.tobytes()
        if isinstance(item, Expr) or (callable(item) and not getattr(item, "__module__", "").startswith(_SENT)):
            raise pickle.PicklingError
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, sent: Any) -> Any:
        match sent:
            case "parameter", position, natural:
                return parameter(position, natural)
            case "apply", function, args:
                return sizes.FUNCTIONS[function](*args)
            case "polynomial", terms:
                return sum(factor * sizes.product(monomial) for monomial, factor in terms)
            case "array", dtype, shape, data:
                return Array(np.frombuffer(data, dtype).reshape(shape))
        return dtypes.BY_NAME[sent[1]]


def serve() -> None:
    """Compile what the parent sends, until it stops."""
    reply = None
    while True:
        _send(reply, sys.stdout.buffer)
        reply = compile_launch(*_Unpickler(sys.stdin.buffer).load())
