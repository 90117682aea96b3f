"""Compiles kernels in other processes, beside this one. They only ever save time: what they fail at is done here."""

import collections
import contextlib
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO

from dynvm.bytecode.program import Kernel
from dynvm.compiler import progress
from dynvm.compiler.lowering import pickling
from dynvm.compiler.lowering.launches import LaunchSpec
from dynvm.compiler.lowering.prologues import compile_launch
from dynvm.compiler.target import Target
from dynvm.ir.sizes import Size, SizeExpr
from dynvm.system import processes

# A worker imports its target, and so all the kernels, while the parent is still busy with its passes.
_START = "import {}; from dynvm.compiler.lowering.workers import serve; serve()"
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
        self._processes: list[subprocess.Popen[bytes]] = []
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

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """Keep one worker busy, until nothing is waiting or it has stopped."""
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            _receive(process.stdout)  # Its first message says that it is ready.
            for number, spec in self._taken():
                with contextlib.suppress(pickle.PicklingError):
                    _send((spec, self._target), process.stdin)
                    match _receive(process.stdout):
                        case Kernel() as kernel, int() | SizeExpr() as blocks:
                            self._done[number] = kernel, blocks

    def close(self) -> None:
        self._waiting.clear()
        for process in self._processes:
            processes.stop(process)


def _send(item: object, pipe: IO[bytes]) -> None:
    """The pickle goes inside another, so that one which cannot be loaded is still taken off the pipe whole."""
    pickle.dump(pickling.dumps(item), pipe)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> object:
    """The next message, or None if it names a class that this process cannot import."""
    pickled = pickle.load(pipe)
    try:
        return pickling.loads(pickled)
    except (ImportError, AttributeError):
        return None


def serve() -> None:
    """Compile what the parent sends, until it stops. The reply is None for what cannot be loaded here."""
    _send(None, sys.stdout.buffer)
    while True:
        match _receive(sys.stdin.buffer):
            case LaunchSpec() as spec, Target() as target:
                _send(compile_launch(spec, target), sys.stdout.buffer)
            case _:
                _send(None, sys.stdout.buffer)
