"""Compiles a model, or takes it from the cache. A hit imports neither `onnx` nor the compiler.

The key is a hash of all that decides the executable: the model, its external data, dynvm's code, the target, the
processor, the pinned sizes and the edits. Paths and times play no part.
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
from dynvm.ort.edits import Edits
from dynvm.system import cache
from dynvm.system.cache import own_code
from dynvm.system.files import file_beside

_Result = TypeVar("_Result")


def compiled(
    source: Path | bytes, target: str, dims: Mapping[str, int], edits: Edits, data_folder: Path | None
) -> tuple[Executable, Description]:
    """`data_folder` has the external data of a model that is given as bytes."""
    content = _content(source, edits, data_folder)

    @functools.cache
    def model() -> object:
        if not edits and not data_folder:
            return source
        from dynvm.ort.editing import edited

        return edited(source, edits, data_folder)

    def unchanged(result: _Result) -> _Result:
        _need_unchanged(source, _content(source, edits, data_folder) == content)
        return result

    def compile() -> Executable:
        from dynvm.ort.describing import dims_of_inputs

        return unchanged(api.compile(model(), target, dims=dims_of_inputs(model(), dims)))

    def describe() -> bytes:
        from dynvm.ort.describing import describe

        return unchanged(describe(model(), executable).to_bytes())

    key = cache.digest("model", content, own_code(), TOOLCHAIN, target, repr(host()), repr(sorted(dims.items())))
    # The cache replaces its files and never writes into them, so processes can share one mapping.
    executable = cache.cached_model(key, compile, functools.partial(load, shared=True), Executable.save)
    return executable, Description.from_bytes(cache.cached(cache.digest("description", key), describe))


def _content(source: Path | bytes, edits: Edits, data_folder: Path | None) -> str:
    """A hash of the model, of its external data and of the edits."""
    if not (own := _own_digest(source)):
        raise ModelError(f"cannot read {source!s}: it is missing, unreadable or not a file")
    owner = source if isinstance(source, Path) else data_folder and data_folder / "model.onnx"
    return cache.digest(own, edits.digest(), *(_external_digests(source, own, owner) if owner else ()))


def _own_digest(source: Path | bytes) -> str:
    return cache.digest(source) if isinstance(source, bytes) else cache.file_digest(source)


def _external_digests(source: Path | bytes, own: str, owner: Path) -> list[str]:
    def list_files() -> bytes:
        from dynvm.frontend.onnx.files import external_files, open_model

        names = external_files(open_model(source)[0])
        _need_unchanged(source, _own_digest(source) == own)
        return json.dumps(names).encode()

    names = json.loads(cache.cached(cache.digest("external files", own, own_code()), list_files))
    paths = (file_beside(owner, name) for name in names)
    return [cache.file_digest(path) if path else "" for path in paths]


def _need_unchanged(source: Path | bytes, unchanged: bool) -> None:
    """Or else what was made from the new file would be kept under the old one's key."""
    if not unchanged:
        what = source if isinstance(source, Path) else "the model's data"
        raise ModelError(f"{what} changed while it was being read\n  hint: try again")
