"""Writing the body of an LLVM function as text."""

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

_FLOATS = {"half": 16, "float": 32, "double": 64}


class Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_float(self) -> bool:
        return self.type in _FLOATS

    @property
    def bits(self) -> int:
        return _FLOATS.get(self.type) or int(self.type[1:])


def llvm_type(kind: str) -> str:
    """The LLVM type for a PTX type."""
    return {"pred": "i1", "f32": "float", "f64": "double"}.get(kind) or f"i{kind[1:]}"


def constant(type: str, value: float) -> Value:
    if type in _FLOATS:
        return Value(type, "0x" + struct.pack(">d", value).hex())
    return Value(type, str(int(value) % (1 << int(type[1:]))))


class Builder:
    """A plain number beside a `Value` takes its type."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self._labels = 0

    def do(self, text: str) -> None:
        self.lines.append(text)

    def let(self, type: str, text: str) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return Value(type, name)

    def label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    def enter(self, label: str) -> None:
        self.do(f"br label %{label}\n{label}:")

    def leave(self, terminator: str) -> None:
        """End the block. What follows is out of reach until the next label."""
        self.do(f"{terminator}\n{self.label()}:")

    @contextlib.contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        taken, after = self.label(), self.label()
        self.do(f"br {condition}, label %{taken}, label %{after}\n{taken}:")
        yield
        self.enter(after)

    def op(self, name: str, a: Value, b: Value | float) -> Value:
        return self.let("i1" if "cmp " in name else a.type, f"{name} {a}, {_like(a, b).name}")

    def select(self, condition: Value, yes: Value | float, no: Value) -> Value:
        return self.let(no.type, f"select {condition}, {_like(no, yes)}, {no}")

    def cast(self, name: str, value: Value, type: str) -> Value:
        return value if value.type == type else self.let(type, f"{name} {value} to {type}")

    def as_integer(self, value: Value) -> Value:
        return self.cast("bitcast", value, f"i{value.bits}")

    def resize(self, value: Value, bits: int, signed: bool = False) -> Value:
        return self.cast("trunc" if bits < value.bits else "sext" if signed else "zext", value, f"i{bits}")

    def reinterpret(self, value: Value, type: str, signed: bool = False) -> Value:
        """The low bits of `value`, extended if need be, as `type`."""
        if value.type == type:
            return value
        return self.cast("bitcast", self.resize(self.as_integer(value), Value(type, "").bits, signed), type)

    def load(self, type: str, pointer: Value) -> Value:
        return self.let(type, f"load {type}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    def offset(self, pointer: Value, distance: Value | int) -> Value:
        if distance == 0:
            return pointer
        return self.let("ptr", f"getelementptr i8, {pointer}, {_like(Value('i64', ''), distance)}")

    def call(self, type: str, name: str, *arguments: Value) -> Value:
        self.declarations[name] = f"declare {type} @{name}({', '.join(a.type for a in arguments)}) nounwind"
        text = f"call {type} @{name}({', '.join(map(str, arguments))})"
        if type != "void":
            return self.let(type, text)
        self.do(text)
        return Value(type, "")

    def intrinsic(self, name: str, first: Value, *rest: Value | float) -> Value:
        """One of LLVM's own functions, whose result has the type of `first`."""
        return self.call(first.type, f"llvm.{name}.{suffix(first.type)}", first, *(_like(first, v) for v in rest))


def suffix(type: str) -> str:
    """How `type` appears in the name of an intrinsic."""
    return f"f{_FLOATS[type]}" if type in _FLOATS else type


def _like(model: Value, value: Value | float) -> Value:
    return value if isinstance(value, Value) else constant(model.type, value)
