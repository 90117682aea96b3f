"""The threads behind `run_async`."""

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Callback = Callable[[list[Any], Any, str], object]


def start(run: Callable[[], list[Any]], callback: Callback, user_data: object) -> None:
    """The process does not exit before the callback has been made."""
    _threads(os.getpid()).submit(_answer, run, callback, user_data)


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has its own."""
    return ThreadPoolExecutor(thread_name_prefix="dynvm.ort")


def _answer(run: Callable[[], list[Any]], callback: Callback, user_data: object) -> None:
    try:
        outputs, problem = run(), ""
    except Exception as error:
        outputs, problem = [], str(error) or type(error).__name__
    try:
        callback(outputs, user_data, problem)
    except Exception:
        sys.excepthook(*sys.exc_info())  # Nobody looks at the future, where it would be lost.
