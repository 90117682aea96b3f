"""Compiles kernels in other processes, beside this one. They only ever save time: what they fail at is done here.

A kernel is first *drafted*, in Python, and then *assembled*, by LLVM. All processes take specs from one queue, in
order of cost. This one leaves assembling to the workers unless they fall far behind, which spares it LLVM's memory.
"""

import collections
import contextlib
import functools
import pickle
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from dynvm.compiler import progress
from dynvm.compiler.lowering import head_start, pickling
from dynvm.compiler.lowering.kernel_specs import lowering_cost
from dynvm.compiler.lowering.launches import LaunchSpec
from dynvm.compiler.lowering.prologues import Compiled, assemble_launch, compile_launch, draft_launch
from dynvm.compiler.lowering.serving import receive, send
from dynvm.compiler.target import Target
from dynvm.system import processes
from dynvm.system.collector import collect_while_idle

_SLOW = 0.15  # seconds, which a kernel takes only if it was not in the cache
_KERNELS_PER_LATE_WORKER = 6  # It takes about as long to start as to compile that many for CUDA.
# A feeder waits for Python's lock before it can answer its worker, so it sends ahead.
_MOST_SENT = 8
# Drafts of this many bytes take about five times as long to assemble as LLVM takes to load.
_LONG_BACKLOG = 500_000

# Kernels that the workers have begun. Calling it joins in that work, and gives them in the order of their specs.
Pending: TypeAlias = Callable[[], list[Compiled]]


class _Job:
    """One kernel on its way."""

    def __init__(self, spec: LaunchSpec, target: Target) -> None:
        self.spec = spec
        self.target = target
        self.draft: Compiled | None = None
        self.result: Compiled | None = None

    def request(self) -> bytes:
        if self.draft:
            return pickling.dumps((self.draft, self.target, self.spec.is_cold))
        return pickling.dumps((self.spec, self.target))

    def finish_here(self) -> Compiled:
        if self.draft:
            return assemble_launch(self.draft, self.target, self.spec.is_cold)
        return compile_launch(self.spec, self.target)


class _Worker(NamedTuple):
    process: subprocess.Popen[bytes]
    sent: collections.deque[_Job]  # the jobs that it has yet to answer


class Workers:
    def __init__(
        self, target: Target, started: Iterable[subprocess.Popen[bytes]] = (), early: int = 0, late: int = 0
    ) -> None:
        self._target_module = type(target).__module__
        self._changed = threading.Condition()  # It guards all that follows, and each worker's jobs.
        self._waiting: collections.deque[_Job] = collections.deque()
        self._drafted: collections.deque[_Job] = collections.deque()
        self._ready: list[_Worker] = []
        self._is_closed = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._awaited = list(started)  # These have had time to start, so they are nearly ready if they are not yet.
        for process in list(self._awaited):
            self._adopt(process)
        self._start(early - len(self._processes))
        self._late = max(early + late - len(self._processes), 0)

    def _start(self, count: int) -> None:
        for _ in range(count):
            if process := head_start.start_worker(self._target_module):
                self._adopt(process)

    def _adopt(self, process: subprocess.Popen[bytes]) -> None:
        self._processes.append(process)
        threading.Thread(target=self._feed, args=(_Worker(process, collections.deque()),), daemon=True).start()

    def submit(self, specs: list[LaunchSpec], target: Target) -> Pending:
        jobs = [_Job(spec, target) for spec in specs]
        with self._changed:
            self._waiting.extend(sorted(jobs, key=lambda job: -lowering_cost(job.spec.kernel)))
            self._changed.notify_all()
        return functools.partial(self._finish, jobs)

    def _finish(self, jobs: list[_Job]) -> list[Compiled]:
        while job := self._take():
            progress.report("compiling kernels", sum(job.result is not None for job in jobs), len(jobs))
            began = time.perf_counter()
            self._work_on(job)
            if self._late and time.perf_counter() - began > _SLOW:
                self._start(min(self._late, len(self._waiting) // _KERNELS_PER_LATE_WORKER))
                self._late = 0
        backlog = sum(len(job.draft.kernel.machine_code) for job in jobs if job.draft and not job.result)
        if backlog > _LONG_BACKLOG:
            self._assemble_from_the_back()
        if any(job.draft and not job.result and not job.spec.is_cold for job in jobs):
            collect_while_idle()
        with self._changed:
            self._changed.wait_for(lambda: all(job.result for job in jobs) or self._are_idle())
            self._drafted.clear()
        return [job.result or job.finish_here() for job in jobs]

    def _take(self) -> _Job | None:
        with self._changed:
            return self._waiting.popleft() if self._waiting else None

    def _work_on(self, job: _Job) -> None:
        if not self._processes or not job.target.assembles_apart:
            job.result = job.finish_here()
            return
        job.draft = draft_launch(job.spec, job.target)
        with self._changed:
            self._drafted.append(job)
            self._changed.notify_all()

    def _assemble_from_the_back(self) -> None:
        """Take the drafts that the workers would reach last, until each is at the only one that it has left."""
        while True:
            with self._changed:
                queued = [job for worker in self._ready for job in list(worker.sent)[1:] if not job.result]
                if not self._drafted and not queued:
                    return
                job = self._drafted.pop() if self._drafted else queued[-1]
            job.result = job.finish_here()

    def _are_idle(self) -> bool:
        """Whether the workers have done all that they will."""
        if self._drafted and (self._ready or self._awaited):
            return False
        return not any(worker.sent for worker in self._ready)

    def _feed(self, worker: _Worker) -> None:
        """Keep one worker busy, until it stops."""
        stdin, stdout = worker.process.stdin, worker.process.stdout
        assert stdin and stdout
        try:
            with contextlib.suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
                receive(stdout)
                with self._changed:
                    self._ready.append(worker)
                while not self._is_closed:
                    for request in self._requests_for(worker):
                        send(request, stdin)
                    if worker.sent:
                        self._record(worker, pickling.loads(receive(stdout)))
        finally:
            with self._changed:
                self._ready = [other for other in self._ready if other is not worker]
                self._awaited = [process for process in self._awaited if process is not worker.process]
                self._changed.notify_all()

    def _requests_for(self, worker: _Worker) -> list[bytes]:
        """Give it the drafts, or specs if it is about to run out. This waits if it would have nothing at all."""
        with self._changed:
            self._changed.wait_for(lambda: worker.sent or self._drafted or self._waiting or self._is_closed)
            jobs: list[_Job] = []
            while self._drafted and len(worker.sent) + len(jobs) < _MOST_SENT:
                jobs.append(self._drafted.popleft())
            jobs += self._specs_for(held=[*worker.sent, *jobs])
            requests = []
            for job in jobs:
                with contextlib.suppress(pickle.PicklingError):
                    requests.append(job.request())
                    worker.sent.append(job)
            self._changed.notify_all()
        return requests

    def _specs_for(self, held: list[_Job]) -> list[_Job]:
        """The specs to give a worker that already has the jobs `held`."""
        if not self._waiting:
            return []
        if len(self._processes) == 1 and self._waiting[0].target.assembles_apart:
            # A lone worker has all the assembling to do. The cheapest kernels take it the least drafting besides.
            return [self._waiting.pop() for _ in range(min(2 - len(held), len(self._waiting)))]
        is_running_out = not held or (len(held) == 1 and held[0].draft)
        return [self._waiting.popleft()] if is_running_out else []

    def _record(self, worker: _Worker, answer: object) -> None:
        with self._changed:
            job = worker.sent.popleft()
            if isinstance(answer, Compiled):
                job.result = answer
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._waiting.clear()
            self._drafted.clear()
            self._changed.notify_all()
        for process in self._processes:
            processes.stop(process)


_current: ContextVar[Workers | None] = ContextVar("workers", default=None)


@contextlib.contextmanager
def working(target: Target, early: int, late: int) -> Iterator[None]:
    """Give workers to every `submit` in this block, so that they serve constant folding too.

    `early` processes start at once, and get ready during the passes. Up to `late` start if kernels prove slow.
    """
    with contextlib.closing(Workers(target, head_start.take_started_workers(), early, late)) as workers:
        token = _current.set(workers)
        try:
            yield
        finally:
            _current.reset(token)


def submit(specs: list[LaunchSpec], target: Target) -> Pending:
    return (_current.get() or Workers(target)).submit(specs, target)
