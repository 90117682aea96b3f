"""What an executable holds, as plain data."""

import json

import attrs


@attrs.frozen
class TensorSpec:
    """An input or output. A size is a number, or the text of an expression; `shape` is None if the rank varies."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    default: tuple[int, tuple[int, ...]] | None = attrs.field(default=None, repr=False)  # its offset and shape
    containers: tuple[str, ...] = ()  # "optional" and "sequence", the outermost first

    @property
    def kind(self) -> str:
        """Of the register that holds it."""
        return "list of " * len(self.containers) + "tensor"

    def __str__(self) -> str:
        name = self.name if self.name.isidentifier() else json.dumps(self.name, ensure_ascii=False)
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        inside = "".join(f"{container} of " for container in self.containers)
        return f"{name}: {inside}{self.dtype}[{sizes}]{' (has a default)' if self.default else ''}"


@attrs.frozen
class Kernel:
    symbol: str
    title: str  # the operators that it computes
    buffers: int
    sizes: int
    messages: tuple[tuple[tuple[str, ...], int | None], ...]  # each one's text, and which of its operators gives it
    loops: str  # its loop IR, only ever shown
    machine_code: bytes = attrs.field(repr=False)
    bitcode: bytes = attrs.field(repr=False)
    source: str = ""  # for a GPU: the Numba-CUDA source, only ever shown, of the PTX that is its `machine_code`
    threads: int = 0  # for a GPU: in a block. The last of its sizes is then the number of blocks.


@attrs.frozen
class Bytecode:
    """At the start, `s[0]` holds the weights, and the registers after it the inputs."""

    code: tuple[int, ...]
    constants: tuple[int, ...]  # the first of the `r` registers
    int_count: int
    ref_kinds: tuple[str, ...]  # what each `s` register may hold
    messages: tuple[tuple[str, ...], ...]
    origins: tuple[tuple[int, tuple[str, ...]], ...]  # for an instruction's position, the nodes that it came from


@attrs.frozen(eq=False)
class Program:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    bytecode: Bytecode
    kernels: tuple[Kernel, ...]
    machine: tuple[str, str, str]  # the triple, processor and features that `machine_code` is for
    weights: memoryview  # aligned to 64 bytes
    target: str = "cpu"
