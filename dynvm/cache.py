"""The cache of compiled code on disk, and atomic writing of files.

The cache only ever saves time: an entry that is damaged, or a folder that cannot be written, counts as a miss.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

_DIGEST_BYTES = 16
_OURS = re.compile(r"[0-9a-f]{30}|\.[0-9a-f]{16}\.partial")
MOST_BYTES = 1 << 30  # each of the 256 subfolders keeps its share, so that a write has little to look through


def folder() -> Path:
    if chosen := os.environ.get("DYNVM_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("dynvm")


def digest(*parts: str | bytes) -> str:
    """A key that changes with any of `parts`."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def path_of(key: str) -> Path:
    return folder() / key[:2] / key[2:]


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The entry under `key`, made by `build` if there is none."""
    path = path_of(key)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == xxhash.xxh3_128_digest(entry[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return entry[_DIGEST_BYTES:]
    data = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, [xxhash.xxh3_128_digest(data), data], durable=False)
        _trim(path.parent)
    return data


def _trim(subfolder: Path) -> None:
    """Drop the entries that were used longest ago. Files that are not ours stay."""
    ours = [(entry.stat(), entry.path) for entry in os.scandir(subfolder) if _OURS.fullmatch(entry.name)]
    total = 0
    for status, path in sorted(ours, key=lambda pair: -pair[0].st_mtime_ns):
        if total and total + status.st_size > MOST_BYTES // 256:
            os.unlink(path)
        total += status.st_size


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
