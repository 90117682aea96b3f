"""What a command shows: its result on stdout, and meanwhile its progress on stderr."""

import contextlib
import json
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

import click

from dynvm.errors import FileError

_PATIENCE, _TICK = 0.5, 0.2  # seconds before progress is first shown, and between redrawings
_BAR = 20


def tell(text: object, facts: object, as_json: bool) -> None:
    try:
        click.echo(json.dumps(facts, indent=2) if as_json else text)
    except BrokenPipeError:
        raise
    except OSError as error:
        sys.stdout = None  # or Python would try the rest again as it exits
        raise FileError(f"cannot write to stdout: {error.strerror}") from None


@contextlib.contextmanager
def progress_line(first_stage: str) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a stage, the steps done and their total. On a terminal, one line shows them, and is wiped."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda stage, done, total: None
        return
    start, finished, state = time.monotonic(), threading.Event(), [first_stage]

    def draw() -> None:
        if (seconds := time.monotonic() - start) >= _PATIENCE:
            _replace_line(f"{seconds:3.0f} s  {state[0]}")

    def update(stage: str, done: int, total: int) -> None:
        bar = f"[{'#' * (_BAR * done // total):-<{_BAR}}] {done}/{total}" if total else done or ""
        state[0] = f"{stage} {bar}"
        draw()

    def tick() -> None:  # a single step can be long
        while not finished.wait(_TICK):
            draw()

    (ticker := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield update
    finally:
        finished.set()
        ticker.join()
        _replace_line("")


@contextlib.contextmanager
def compile_progress() -> Iterator[Callable[[str, int, int], None]]:
    from dynvm.compiler.progress import reported_to

    with progress_line("reading the model") as update, reported_to(update):
        yield update


def _replace_line(text: str) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(f"\r{text[: shutil.get_terminal_size().columns - 1]}\x1b[K")
        sys.stderr.flush()
