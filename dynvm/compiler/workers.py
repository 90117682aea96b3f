"""Compiles kernels in other processes, beside this one. They only ever save time: what they fail at is done here."""

import collections
import contextlib
import io
import pickle
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from dynvm import processes
from dynvm.bytecode.program import Kernel
from dynvm.compiler import progress
from dynvm.compiler.recipes import Recipe, compile_recipe, parameter
from dynvm.cpu.target import Target
from dynvm.ir import dtypes, sizes
from dynvm.ir.exprs import Expr
from dynvm.ir.graph import Array

_START = "from dynvm.compiler.workers import serve; serve()"
_SENT = ("dynvm.ops", "dynvm.tuning", "dynvm.compiler", "dynvm.ir", "dynvm.cpu")  # whose classes and functions may be


class Workers:
    def __init__(self, count: int) -> None:
        self._waiting: collections.deque[tuple[int, Recipe, Target]] = collections.deque()
        self._done: dict[int, Kernel] = {}
        self._processes = [process for _ in range(count) if (process := processes.start(_START))]

    def compile_all(self, recipes: list[Recipe], target: Target) -> list[Kernel]:
        self._waiting.extend((number, recipe, target) for number, recipe in enumerate(recipes))
        feeders = [threading.Thread(target=self._feed, args=(each,), daemon=True) for each in self._processes]
        for feeder in feeders:
            feeder.start()
        for number, recipe, _ in self._taken():
            progress.report("compiling kernels", len(self._done), len(recipes))
            self._done[number] = compile_recipe(recipe, target)[0]
        if len(self._done) < len(recipes):
            for feeder in feeders:
                feeder.join()
        return [self._done.get(number) or compile_recipe(recipe, target)[0] for number, recipe in enumerate(recipes)]

    def _taken(self) -> Iterator[tuple[int, Recipe, Target]]:
        with contextlib.suppress(IndexError):
            while True:
                yield self._waiting.popleft()

    def _feed(self, process: Any) -> None:
        with contextlib.suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            pickle.load(process.stdout)  # it is ready
            for number, *job in self._taken():
                with contextlib.suppress(pickle.PicklingError):
                    _Pickler(message := io.BytesIO()).dump(job)
                    process.stdin.write(message.getvalue())
                    process.stdin.flush()
                    self._done[number] = pickle.load(process.stdout)

    def close(self) -> None:
        self._waiting.clear()
        for process in self._processes:
            processes.stop(process)


class _Pickler(pickle.Pickler):
    """Sizes and dtypes are compared by identity, so they are sent by name. Users' own operators are not sent."""

    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, sizes.Symbol):
            return "parameter", int(item.name[1:]), item.lo >= 0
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
            case "polynomial", terms:
                return sum(factor * sizes.product(monomial) for monomial, factor in terms)
            case "array", dtype, shape, data:
                return Array(np.frombuffer(data, dtype).reshape(shape))
        return dtypes.BY_NAME[sent[1]]


def serve() -> None:
    """Compile what the parent sends, until it stops."""
    import dynvm.compiler.pipeline  # noqa: F401 (every operator, while the parent is still busy with its passes)

    reply = None
    while True:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        reply = compile_recipe(*_Unpickler(sys.stdin.buffer).load())[0]
