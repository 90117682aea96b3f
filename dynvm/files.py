"""Writes files so that a failure loses nothing."""

import os
from collections.abc import Iterable
from pathlib import Path

from dynvm.errors import FileError


def save(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a file that the user asked for."""
    try:
        write_atomically(path, pieces)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview], durable: bool = True) -> None:
    """Replace `path` in one step, so that a reader or a crash sees the old file or the new one, whole."""
    if path.exists() and not path.is_file():  # a device or a pipe must be written to, never replaced
        with open(path, "wb") as file:
            file.writelines(pieces)
        return
    path = Path(os.path.realpath(path))  # a link stays a link
    partial = path.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with open(partial, "xb") as file:
            for piece in pieces:
                file.write(piece)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
