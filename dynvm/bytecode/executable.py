"""The compiled model as users hold it."""

import itertools
import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType

from dynvm.bytecode import file_format
from dynvm.bytecode.program import Entry, Program, Spec
from dynvm.errors import InputError
from dynvm.system.shielding import shielded


class Executable:
    """A compiled model: bytecode, kernels and weights. `dynvm.compile` and `dynvm.load` make one; it never changes.

    It pickles as the bytes of its `.dvm` file, with those of its record classes that can be pickled.
    """

    def __init__(self, program: Program, records: Iterable[type] = ()) -> None:
        self._program = program
        variants = {variant.name: variant for family in program.records.values() for variant in family}
        self._records = {getattr(cls, "__name__", repr(cls)): cls for cls in records}
        if unknown := sorted(self._records.keys() - variants.keys()):
            known = ", ".join(variants) or "none"
            raise InputError(f"the model has no record named {unknown[0]}\n  hint: its records are {known}")
        for name in variants.keys() - self._records.keys():
            self._records[name] = _record_class(name, variants[name].fields)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """Each has a `name`, a `dtype` and a `shape`, in which a size that is not fixed is text."""
        return self._program.entries[0].inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """As `inputs`. The `shape` is None if even the rank depends on the inputs."""
        return self._program.entries[0].outputs

    @property
    def state(self) -> Mapping[str, str]:
        """For each input that a stream keeps, the output that feeds it."""
        return {each.input: each.output for each in self._program.entries[0].state}

    @property
    def entries(self) -> Mapping[str, Entry]:
        """By name, the `inputs` and `outputs` of each function that can be called. The first is the default."""
        return {entry.name: entry for entry in self._program.entries if not entry.applies}

    @property
    def records(self) -> Mapping[str, type]:
        """By name, the classes of the records that come out."""
        return MappingProxyType(self._records)

    @property
    def target(self) -> str:
        return self._program.target

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.dvm` file. If that fails, whatever was at `path` is left whole."""
        file_format.write(self._program, _path(path))

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (file_format.to_bytes(self._program), list(filter(_pickles, self._records.values())))

    def __copy__(self) -> "Executable":
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "Executable":
        return self

    def __repr__(self) -> str:
        signatures = [
            f"{name if len(self.entries) > 1 else ''}({_first(entry.inputs, 160)}) -> ({_first(entry.outputs, 120)})"
            for name, entry in self.entries.items()
        ]
        kernels, weights = len(self._program.kernels), len(self._program.weights)
        contents = f"{kernels} kernel{'s' * (kernels != 1)}, {weights:,} bytes of weights"
        return f"<dynvm.Executable for {self.target}: {_first(signatures, 360)}; {contents}>"


@shielded()
def load(path: str | os.PathLike[str], *, records: Iterable[type] = (), shared: bool = False) -> Executable:
    """Open a `.dvm` file. It holds machine code: trust it as you would a shared library.

    Records come out as instances of those of `records` that have their names, or else of dataclasses made for them.
    If `shared`, the file is mapped and not read, so that processes share one copy of the weights. It must then not be
    written to while it is in use, as `cp` would; it may be replaced, as by `save` or `mv`.
    """
    return Executable(file_format.read(_path(path), shared), records)


def program_of(executable: Executable) -> Program:
    return executable._program


@shielded()
def _unpickle(data: bytes, records: Iterable[type]) -> Executable:
    """Stored pickles refer to this function by its module and name, so both must stay."""
    return Executable(file_format.from_bytes(data, "the pickled executable"), records)


def _record_class(name: str, fields: Iterable[str]) -> type:
    import dataclasses  # Most models have no records, and start sooner without this.

    return dataclasses.make_dataclass(name, fields, frozen=True)


def _pickles(cls: type) -> bool:
    try:
        pickle.dumps(cls)
    except (pickle.PicklingError, AttributeError):  # it was defined in a function, or made for the record
        return False
    return True


def _first(items: Iterable[object], width: int) -> str:
    """As many as fit in `width` characters, or the start of the first, and a count of the rest."""
    texts = [text if len(text) <= width else text[: width - 3] + "..." for text in map(str, items)]
    count = sum(end <= width + 2 for end in itertools.accumulate(len(text) + 2 for text in texts))
    return ", ".join(texts[:count] + [f"and {len(texts) - count} more"] * (count < len(texts)))


def _path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    return Path(path)
