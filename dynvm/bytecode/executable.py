"""The compiled model as users hold it."""

import os
from pathlib import Path
from typing import Any

from dynvm.bytecode import file_format
from dynvm.bytecode.program import Program, TensorSpec
from dynvm.errors import InputError


class Executable:
    """A compiled model: bytecode, kernels and weights. `dynvm.compile` and `dynvm.load` make one; it never changes."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype` and a `shape`, in which a size that is not fixed is text."""
        return self._program.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """As `inputs`. The `shape` is None if even the rank depends on the inputs."""
        return self._program.outputs

    @property
    def target(self) -> str:
        return self._program.target

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.dvm` file. If that fails, whatever was at `path` is left whole."""
        file_format.write(self._program, _path(path))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<dynvm.Executable for {self.target}: ({inputs}) -> ({outputs})>"


def load(path: str | os.PathLike[str]) -> Executable:
    """Open a `.dvm` file. It holds machine code: trust it as you would a shared library."""
    return Executable(file_format.read(_path(path)))


def program_of(executable: Executable) -> Program:
    return executable._program


def _path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    return Path(path)
