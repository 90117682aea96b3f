"""Starts Python processes that work beside this one. They only ever save time, so one that cannot start is no error.

They are started with `subprocess`, since `multiprocessing` would run a user's unguarded script again, and forking
while another thread compiles can hang. Threads would not help, as llvmlite has one lock.
"""

import contextlib
import os
import subprocess
import sys


def start(code: str) -> subprocess.Popen[bytes] | None:
    """A process that runs `code` with this one's packages, and has pipes for its input and output."""
    if os.path.basename(sys.executable or "").startswith("python") and not getattr(sys, "frozen", False):
        command = [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; {code}", *map(str, sys.path)]
        quiet, pipe = os.environ | {"OPENBLAS_NUM_THREADS": "1"}, subprocess.PIPE
        with contextlib.suppress(OSError):
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=quiet)
    return None


def stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()
