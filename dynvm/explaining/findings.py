"""The facts of an explanation, as plain data."""

import attrs

from dynvm.explaining.sizing import Memory


@attrs.frozen
class Port:
    name: str
    dtype: str | None
    shape: tuple[int | str, ...] | None
    text: str


@attrs.frozen
class Named:
    """A size that the caller chooses, and each place in the inputs that has it."""

    name: str
    places: tuple[str, ...]


@attrs.frozen
class Constraint:
    text: str
    nodes: tuple[str, ...]


@attrs.frozen
class DataSize:
    name: str
    node: str
    bound: str | None


@attrs.frozen
class RunTimeCheck:
    message: str
    node: str
    condition: str | None
    in_kernel: bool


@attrs.frozen
class Synchronisation:
    """`reads` is empty for the one at the end."""

    node: str | None
    reads: tuple[str, ...]
    when: str


@attrs.frozen(repr=False)
class Findings:
    entry: str
    target: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sizes: tuple[Named, ...]
    constraints: tuple[Constraint, ...]
    indices: tuple[Constraint, ...]
    data_sizes: tuple[DataSize, ...]
    checks: tuple[RunTimeCheck, ...]
    synchronisations: tuple[Synchronisation, ...]
    memory: Memory
