"""Chooses where a command writes, which is never over a file that it reads, by whatever name or link."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dynvm.cli.arrays import is_onnx_data
from dynvm.cli.files import is_compiled
from dynvm.errors import InputError


def output_for(model: Path, output: Path | None, suffix: str) -> Path:
    """By default, it is beside the model."""
    output = output or model.parent / f"{model.stem}{suffix}"
    need_spared(output, model)
    return output


def fault_file(model: Path, inputs: Sequence[str], output: Path | None) -> Path:
    """The default gets a number if it is an input, as it is when an earlier fault is tried again."""
    if output:
        need_spared(output, model, inputs)
        return output
    names = (Path(f"{model.stem}.fault{number or ''}.npz") for number in itertools.count())
    return next(name for name in names if not _role(name, model, inputs))


def need_spared(output: Path, model: Path, inputs: Sequence[str] = ()) -> None:
    if role := _role(output, model, inputs):
        raise InputError(f"{output} is {role}\n  hint: choose another output file")


def _role(output: Path, model: Path, inputs: Sequence[str]) -> str | None:
    """What `output` is to the command, if the command reads it."""
    written = os.path.realpath(output)  # as `save` finds it, even through a folder that is missing
    if os.path.isfile(written):
        for path, role in _files_read(model, inputs):
            if os.path.exists(path) and path.samefile(written):
                return role
    return None


def _files_read(model: Path, inputs: Sequence[str]) -> Iterator[tuple[Path, str]]:
    yield model, "the model itself"
    for given in inputs:
        # Names and paths may both hold `=`, so every way to read it counts.
        parts = given.split("=")
        for path in ("=".join(parts[start:]) for start in range(len(parts))):
            yield Path(path), "an input"
            if is_onnx_data(path) and (os.path.isfile(path) or os.path.isdir(path)):
                from dynvm.cli.onnx_data import onnx_data_files

                with contextlib.suppress(OSError):  # Reading the inputs reports it.
                    yield from ((file, "an input") for file in onnx_data_files(Path(path)))
    if os.path.isfile(model) and not is_compiled(model):
        from dynvm.frontend.onnx.files import external_files, open_model

        for name in external_files(open_model(model)[0]):
            yield model.parent / name, "the model's external data"
