"""Notices that a call has to stop: for its timeout, for Ctrl-C, or because another thread has asked.

The VM looks between kernels and between a kernel's tasks, so a look must cost only a few nanoseconds.
"""

import sys
import time

from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import atomic_load, native, pointer_into
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int64
from dynvm.vm import libc
from dynvm.vm import python_api as py
from dynvm.vm.float_mode import restore_float_mode, use_default_float_mode
from dynvm.vm.objects import fail_with
from dynvm.vm.state import INTERRUPTED, RUNNING, TERMINATED, TIMED_OUT, Execution

_POLL_NANOSECONDS = 100_000_000  # Taking the GIL from a busy thread takes a twentieth of this.
_COARSE_CLOCK = 6 if sys.platform == "linux" else time.CLOCK_MONOTONIC  # Python does not name CLOCK_MONOTONIC_COARSE.


@script
def now(clock: int = time.CLOCK_MONOTONIC) -> int:
    parts = allocate((2,), int64)
    libc.clock_gettime(clock, pointer_into(parts))
    return parts[0] * 1_000_000_000 + parts[1]


@native
def must_stop(call: Execution) -> int:
    """1 if the call has failed, or fails now for one of those reasons, and else 0. Any of its threads may ask."""
    if call.terminate and atomic_load(call.terminate):
        fail_with(call, TERMINATED)
    elif call.deadline and now() > call.deadline:
        fail_with(call, TIMED_OUT)
    elif call.outcome.status == RUNNING and libc.pthread_self() == call.machine.host.main_thread:
        moment = now(_COARSE_CLOCK)
        if call.last_polled == 0:
            call.last_polled = moment
        elif moment - call.last_polled > _POLL_NANOSECONDS:
            _run_signal_handlers(call)
    return call.outcome.status != RUNNING


@script
def interrupt(call: Execution) -> None:
    """Fail with Python's exception, in place of any other failure.

    It is set aside until the call returns, since tidying up may run Python code, such as the emulated driver's.
    """
    py.PyErr_Fetch(call.exception, call.exception + 1, call.exception + 2)
    call.outcome.status = INTERRUPTED


@native
def _run_signal_handlers(call: Execution) -> None:
    restore_float_mode(call)
    py.PyEval_RestoreThread(call.thread)
    if py.PyErr_CheckSignals():
        interrupt(call)
    call.thread, call.last_polled = py.PyEval_SaveThread(), now(_COARSE_CLOCK)
    use_default_float_mode(call)
