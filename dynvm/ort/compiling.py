"""Compiles a model, or takes it from the cache. A hit imports neither `onnx` nor the compiler.

The key is a hash of all that decides the executable: the model, its external data, dynvm's code, the target, the
processor and the pinned sizes. Paths and times play no part.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from dynvm import api
from dynvm.bytecode.executable import Executable, load
from dynvm.cpu.detection import host
from dynvm.cpu.machine_code import TOOLCHAIN
from dynvm.errors import ModelError
from dynvm.ort.descriptions import Description
from dynvm.system import cache
from dynvm.system.cache import own_code
from dynvm.system.files import file_beside

_Result = TypeVar("_Result")


def compiled(source: Path | bytes, target: str, dims: Mapping[str, int]) -> tuple[Executable, Description]:
    content = _content(source)

    def unchanged(result: _Result) -> _Result:
        _need_unchanged(source, _content(source) == content)
        return result

    def compile() -> Executable:
        from dynvm.ort.describing import dims_of_inputs

        return unchanged(api.compile(source, target, dims=dims_of_inputs(source, dims)))

    def describe() -> bytes:
        from dynvm.ort.describing import describe

        return unchanged(describe(source, executable).to_bytes())

    key = cache.digest("model", content, own_code(), TOOLCHAIN, target, repr(host()), repr(sorted(dims.items())))
    # The cache replaces its files and never writes into them, so processes can share one mapping.
    executable = cache.cached_model(key, compile, functools.partial(load, shared=True), Executable.save)
    return executable, Description.from_bytes(cache.cached(cache.digest("description", key), describe))


def _content(source: Path | bytes) -> str:
    """A hash of the model and of its external data."""
    if isinstance(source, bytes):
        return cache.digest(source)
    if not (own := cache.file_digest(source)):
        raise ModelError(f"cannot read {source}: it is missing, unreadable or not a file")

    def list_files() -> bytes:
        from dynvm.frontend.onnx.files import external_files, open_model

        names = external_files(open_model(source)[0])
        _need_unchanged(source, cache.file_digest(source) == own)
        return json.dumps(names).encode()

    names = json.loads(cache.cached(cache.digest("external files", own, own_code()), list_files))
    paths = (file_beside(source, name) for name in names)
    return cache.digest(own, *(cache.file_digest(path) if path else "" for path in paths))


def _need_unchanged(source: Path | bytes, unchanged: bool) -> None:
    """Or else what was made from the new file would be kept under the old one's key."""
    if not unchanged:
        raise ModelError(f"{source!s} changed while it was being read\n  hint: try again")
