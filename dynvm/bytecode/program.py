"""What an executable holds, as plain data."""

import json

from dynvm.ir import objects
from dynvm.ir.frozen import Frozen
from dynvm.ir.maps import MapLayout
from dynvm.ir.nesting import CallNesting
from dynvm.ir.objects import BoxType, ListType, ObjectType, Records
from dynvm.ir.states import State


class Spec(Frozen, hidden=("default", "map")):
    """An input or output. `shape` is that of its tensor, or of those in its lists; a size that is not fixed is text.

    For a `map`, the `type`, `dtype` and `shape` are those of the tensor that holds its values.
    """

    name: str
    type: ObjectType
    shape: tuple[int | str, ...] | None = None  # None also if the rank varies
    default: tuple[int, tuple[int, ...]] | None = None  # its offset and shape
    map: MapLayout | None = None

    @property
    def is_translated(self) -> bool:
        """Whether users see strings or maps where the bytecode has tensors of numbers."""
        return self.map is not None or self.dtype == "string"

    @property
    def dtype(self) -> str | None:
        item = objects.innermost(self.type)
        return item.dtype.name if isinstance(item, objects.BoxType | objects.Nothing) and item.dtype else None

    @property
    def containers(self) -> tuple[str, ...]:
        """The words "optional", "sequence" and "map", for the outermost first."""
        if self.map:
            return ("sequence", "map") if self.map.is_sequence else ("map",)
        words, kind = [], self.type
        while isinstance(kind, ListType):
            words.append("optional" if kind.optional else "sequence")
            kind = kind.item
        return tuple(words)

    def __str__(self) -> str:
        name = self.name if self.name.isidentifier() else json.dumps(self.name, ensure_ascii=False)
        if self.map:
            return f"{name}: {' of '.join(self.containers)} from {self.map.key_dtype} to {self.dtype}"
        plain = isinstance(self.type, BoxType) and self.shape is not None
        kind = f"{self.dtype}[{', '.join(map(str, self.shape or ()))}]" if plain else self.type
        return f"{name}: {kind}{' (has a default)' if self.default else ''}"


def register_kind(kind: object) -> str:
    """What a reference register holds, for a value of this type."""
    named = {objects.IntType: "integer", objects.FunctionType: "closure"}.get(type(kind))
    return named or ("list" if isinstance(kind, ListType | objects.TupleType | objects.RecordType) else "tensor")


class Entry(Frozen, hidden=("vocabulary", "state", "nesting")):
    """A function that Python can call. One that `applies` closures is named after their type, and takes one first."""

    name: str
    routine: int
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    vocabulary: tuple[str, ...] = ()  # the string that each code stands for
    state: tuple[State, ...] = ()
    nesting: CallNesting | None = None

    @property
    def is_translated(self) -> bool:
        """Without a vocabulary, strings cross as their codes, which is how the compiler folds constants."""
        return bool(self.vocabulary) or any(spec.map for spec in self.inputs + self.outputs)

    @property
    def applies(self) -> bool:
        return not self.name.isidentifier()

    def __str__(self) -> str:
        return "({}) -> ({})".format(*(", ".join(map(str, side)) for side in (self.inputs, self.outputs)))


class Work(Frozen):
    """For a profile: what a kernel does, as the text of sizes over its own `n0`, `n1` and so on."""

    shapes: tuple[tuple[str, ...], ...] = ()  # of its buffers
    dtypes: tuple[str, ...] = ()
    outputs: int = 0
    flops: str = "0"
    bytes: str = "0"
    scratch: tuple[tuple[str, str], ...] = ()  # at most: each allocation's bytes, and how many tasks may each make it


class Subroutine(Frozen, hidden=("machine_code", "bitcode")):
    """Code that CPU kernels call. Its symbol is named after it, and a program links and saves each only once."""

    symbol: str
    machine_code: bytes
    bitcode: bytes


class Kernel(Frozen, hidden=("machine_code", "bitcode")):
    symbol: str
    title: str  # the operators that it computes
    buffers: int
    sizes: int
    messages: tuple[tuple[tuple[str, ...], int | None], ...]  # each one's text, and which of its operators gives it
    loops: str  # its loop IR, only ever shown
    machine_code: bytes
    bitcode: bytes
    source: str = ""  # for CUDA: the Numba-CUDA source, only ever shown, of the PTX that is its `machine_code`
    threads: int = 0  # for a GPU: in a block. The last of its sizes is then the number of blocks.
    work: Work = Work()
    members: int = 1  # how many independent nodes one launch of it computes
    subroutines: tuple[Subroutine, ...] = ()  # those that it calls

    def blamed(self, origins: tuple[str, ...], member: int, culprit: int | None) -> str:
        """The node that a failed check belongs to. `origins` are those of the instruction, member after member."""
        each = len(origins) // self.members
        return origins[member * each + (each - 1 if culprit is None else culprit)] if each else ""


def subroutines_of(kernels: tuple[Kernel, ...]) -> list[Subroutine]:
    """Those that any of `kernels` calls, each once."""
    return list({each.symbol: each for kernel in kernels for each in kernel.subroutines}.values())


class Routine(Frozen):
    """The code from `start` to the next routine's. Each call of it has registers of its own.

    At first `s[0]` holds the weights, and the next `params` registers the inputs, or a closure and its arguments.
    """

    name: str
    start: int
    params: int
    results: int
    constants: tuple[int, ...]  # the first of the `r` registers
    int_count: int
    ref_kinds: tuple[str, ...]  # what each `s` register may hold


class Bytecode(Frozen):
    code: tuple[int, ...]
    routines: tuple[Routine, ...]
    messages: tuple[tuple[str, ...], ...]
    origins: tuple[tuple[int, tuple[str, ...]], ...]  # for an instruction's position, the nodes that it came from

    def spans(self) -> list[range]:
        """The positions that each routine takes up."""
        starts = [routine.start for routine in self.routines]
        return list(map(range, starts, [*starts[1:], len(self.code)]))


class Program(Frozen, eq=False, hidden=("analysis",)):
    entries: tuple[Entry, ...]  # the first is the default
    records: Records
    bytecode: Bytecode
    kernels: tuple[Kernel, ...]
    machine: tuple[str, str, str]  # the triple, processor and features that `machine_code` is for
    weights: memoryview  # aligned to 64 bytes
    target: str = "cpu"
    analysis: bytes | memoryview = b"{}"  # see `analysis.analysis_of`
