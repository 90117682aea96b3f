"""Tells whoever listens, in this thread, how far a compile has come."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from dynvm.system.progress_line import Listener, progress_line

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def reported_to(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(stage: str, done: int = 0, total: int = 0) -> None:
    if listener := _listener.get():
        listener(stage, done, total)


@contextlib.contextmanager
def shown(patience: float = 0.5) -> Iterator[None]:
    """Show progress on a terminal after `patience` seconds, unless someone is listening already."""
    if _listener.get():
        yield
        return
    with progress_line("reading the model", patience) as update, reported_to(update):
        yield
