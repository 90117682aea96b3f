"""The instructions that move data between registers and memory."""

from dynvm.gpu.emulator.builder import Value, constant, llvm_type
from dynvm.gpu.emulator.floats import flushed
from dynvm.gpu.emulator.memory import WINDOWS
from dynvm.gpu.emulator.ptx import Operand
from dynvm.gpu.emulator.state import Access
from dynvm.gpu.emulator.thread import Thread, instruction

KIND = "(?P<kind>[bsu](8|16|32|64)|f32|f64)"
_SCOPE = "(.cta|.gpu|.sys)?"
_ORDERED = f"(.volatile|.relaxed|.acquire|.release)?{_SCOPE}"
PREFETCH = "(.L2::(64|128|256)B)?"
_CACHING = f"(.ca|.cg|.cs|.lu|.cv|.wb|.wt)?(.nc)?(.L1::(evict_(normal|first|last)|no_allocate))?{PREFETCH}"
_ELEMENTS = f"{_CACHING}(?P<vector>.v2|.v4)?.{KIND}"
_ATOMIC = f"(.relaxed|.acquire|.release|.acq_rel)?{_SCOPE}(?P<space>.global|.shared)?{_SCOPE}"


@instruction(f"mov.{KIND}")
@instruction("mov.(?P<kind>pred)")
def move(t: Thread, d: Operand, a: Operand, *, kind: str) -> None:
    if isinstance(a, tuple):
        whole = constant(llvm_type(kind), 0)
        bits = whole.bits // len(a)
        for i, part in enumerate(t.reads(f"b{bits}", *a)):
            whole = t.op("or", whole, t.op("shl", t.resize(part, whole.bits), i * bits))
        t.write(d, whole)
    elif isinstance(d, tuple):
        whole = t.read(a, kind)
        bits = whole.bits // len(d)
        for i, name in enumerate(d):
            t.write(name, t.resize(t.op("lshr", whole, i * bits), bits))
    else:
        t.write(d, t.read(a, kind))


@instruction(f"selp.{KIND}")
def select(t: Thread, d: Operand, a: Operand, b: Operand, c: Operand, *, kind: str) -> None:
    t.write(d, t.select(t.read(c, "pred"), t.read(a, kind), t.read(b, kind)))


@instruction("cvta(?P<back>.to)?.(?P<space>global|const|shared|local).u64")
def convert_address(t: Thread, d: Operand, a: Operand, *, back: str, space: str) -> None:
    t.write(d, t.op("sub" if back else "add", t.read(a, "u64"), WINDOWS.get(space, 0)))


def _elements(
    t: Thread, address: Operand, registers: Operand, space: str, access: Access, vector: str, kind: str
) -> list[tuple[Operand, Value]]:
    count, width = int(vector[1:] or 1), int(kind[1:]) // 8
    start = t.pointer(address, space, access, count * width)
    names: tuple[Operand, ...] = registers if isinstance(registers, tuple) else (registers,)
    return [(name, t.offset(start, i * width)) for i, name in zip(range(count), names, strict=True)]


@instruction(f"ldu?{_ORDERED}(?P<space>.global|.const|.shared|.local|.param)?{_ELEMENTS}")
def load(t: Thread, d: Operand, a: Operand, *, space: str, vector: str, kind: str) -> None:
    for name, pointer in _elements(t, a, d, space, Access.READ, vector, kind):
        t.write(name, t.load(llvm_type(kind), pointer), kind[0] == "s")


@instruction(f"st{_ORDERED}(?P<space>.global|.shared|.local|.param)?{_ELEMENTS}")
def store(t: Thread, a: Operand, b: Operand, *, space: str, vector: str, kind: str) -> None:
    for name, pointer in _elements(t, a, b, space, Access.WRITE, vector, kind):
        t.store(t.read(name, kind), pointer)


@instruction("prefetch.global.L2")
def prefetch(t: Thread, a: Operand) -> None:
    """It is only a hint, and never faults."""


def _updated(t: Thread, op: str, kind: str, space: str, old: Value, b: Value, c: Value | None = None) -> Value:
    match op:
        case "add" if kind == "f32" and space != "shared":  # in global memory, it flushes subnormal numbers
            return flushed(t, t.op("fadd", flushed(t, old), flushed(t, b)))
        case "add" if old.is_float:
            return t.op("fadd", old, b)
        case "min" | "max":
            return t.intrinsic(kind[0] + op, old, b)
        case "exch":
            return b
        case "cas":
            if c is None:
                raise ValueError("no value to store")
            return t.select(t.op("icmp eq", old, b), c, old)
        case "inc":
            return t.select(t.op("icmp uge", old, b), 0, t.op("add", old, 1))
        case "dec":
            return t.intrinsic("umin", t.op("sub", old, 1), b)
    return t.op(op, old, b)


def _atomics(name: str) -> list[str]:
    kinds = {"add": "[suf](32|64)", "min|max": "[su](32|64)", "and|or|xor|exch|cas": "b32|b64", "inc|dec": "u32"}
    return [f"{name}{_ATOMIC}.(?P<op>{ops}).(?P<kind>{kind})" for ops, kind in kinds.items()]


def atomic(t: Thread, d: Operand, a: Operand, *operands: Operand, space: str, op: str, kind: str) -> None:
    """One thread runs at a time, so a plain update is atomic."""
    pointer = t.pointer(a, space, Access.ATOMIC, int(kind[1:]) // 8)
    old = t.load(llvm_type(kind), pointer)
    t.store(_updated(t, op, kind, space, old, *t.reads(kind, *operands)), pointer)
    t.write(d, old)


def reduce(t: Thread, a: Operand, b: Operand, *, space: str, op: str, kind: str) -> None:
    atomic(t, "_", a, b, space=space, op=op, kind=kind)


for _name, _rule in (("atom", atomic), ("red", reduce)):
    for _pattern in _atomics(_name):
        instruction(_pattern)(_rule)
