"""Makes Python's collector of cycles run seldom during a compile.

A compile builds millions of objects that stay alive, and the collector would walk them all again and again.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

# The new objects after which it runs. So many take some tens of megabytes, which bounds the garbage that waits for it.
_THRESHOLD = 600_000
_in_charge = threading.Lock()


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """The setting is the whole process's, so only the first of several threads changes it and puts it back."""
    if not _in_charge.acquire(blocking=False):
        yield
        return
    youngest, *older = gc.get_threshold()
    try:
        if youngest:  # Zero means that the program has turned the collector off.
            gc.set_threshold(max(youngest, _THRESHOLD), *older)
        yield
    finally:
        gc.set_threshold(youngest, *older)
        _in_charge.release()


def collect_while_idle() -> None:
    """Look through the new objects now. Otherwise that falls due as the compile ends, and delays it."""
    if gc.isenabled() and gc.get_threshold()[0]:
        gc.collect(0)
