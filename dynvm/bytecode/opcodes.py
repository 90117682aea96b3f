"""The instruction set. Saved files depend on it: a number is never reused, and a row never changes.

Each call of a routine has two banks of registers. `r` holds 64-bit integers, and starts as a copy of the routine's
constants. `s` holds counted references, to storage or objects; writing one releases what it held. An object is a
tensor, an integer, a closure or a list, which also serves as a tuple and, with a tag, as a record.
An instruction is its opcode and its operands, an int32 each; a list is its length and then its items.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from dynvm.ir.frozen import Frozen

OBJECTS = ("tensor", "integer", "closure", "list")
# The VM's settings: whether it can run `matmul`, and the bytes that a run may spend so as not to wait for a count.
SETTINGS = HAS_BLAS, SPARE_BYTES = range(2)


class OperandKind(Frozen):
    """What one operand may be. The encoder, verifier, disassembler and VM know these, never particular opcodes."""

    space: Literal["int", "ref", "label", "routine", "kernel", "message", "dtype", "number"]
    access: Literal["read", "write", "clear"] = "read"
    holds: tuple[str, ...] = ("storage", *OBJECTS)


class Many(Frozen):
    """A list whose items are groups of operands."""

    group: tuple[OperandKind, ...]


Int, IntOut = OperandKind("int"), OperandKind("int", "write")
Storage, StorageOut = OperandKind("ref", "read", ("storage",)), OperandKind("ref", "write", ("storage",))
Tensor, TensorOut = OperandKind("ref", "read", ("tensor",)), OperandKind("ref", "write", ("tensor",))
List, ListOut = OperandKind("ref", "read", ("list",)), OperandKind("ref", "write", ("list",))
Integer, IntegerOut = OperandKind("ref", "read", ("integer",)), OperandKind("ref", "write", ("integer",))
Closure, ClosureOut = OperandKind("ref", "read", ("closure",)), OperandKind("ref", "write", ("closure",))
Item, ItemOut = OperandKind("ref", "read", OBJECTS), OperandKind("ref", "write", OBJECTS)
Holder = OperandKind("ref", "read", ("list", "closure"))
Ref, RefOut, RefCleared = OperandKind("ref"), OperandKind("ref", "write"), OperandKind("ref", "clear")
Label, Routine, Kernel = OperandKind("label"), OperandKind("routine"), OperandKind("kernel")
Message, DType, Number = OperandKind("message"), OperandKind("dtype"), OperandKind("number")
Ints, Items, ItemsOut, Buffers = Many((Int,)), Many((Item,)), Many((ItemOut,)), Many((Storage, Int))


class Opcode(Frozen, eq=False):
    number: int
    name: str
    meaning: str
    operands: dict[str, OperandKind | Many]
    falls_through: bool


OPCODES: dict[int, Opcode] = {}


def opcode(number: int, name: str, meaning: str, falls_through: bool = True, **operands: OperandKind | Many) -> Opcode:
    assert number not in OPCODES
    OPCODES[number] = Opcode(number, name, meaning, operands, falls_through)
    return OPCODES[number]


MOVE = opcode(0x01, "move", "r[out] = r[a]", out=IntOut, a=Int)
ADD = opcode(0x02, "add", "r[out] = r[a] + r[b], failing on overflow", out=IntOut, a=Int, b=Int)
MULTIPLY = opcode(0x03, "multiply", "r[out] = r[a] * r[b], failing on overflow", out=IntOut, a=Int, b=Int)
DIVIDE = opcode(0x04, "divide", "r[out] = r[a] // r[b], or 0 if r[b] is 0", out=IntOut, a=Int, b=Int)
MIN = opcode(0x05, "min", "r[out] = min(r[a], r[b])", out=IntOut, a=Int, b=Int)
MAX = opcode(0x06, "max", "r[out] = max(r[a], r[b])", out=IntOut, a=Int, b=Int)
EQUAL = opcode(0x07, "equal", "r[out] = r[a] == r[b]", out=IntOut, a=Int, b=Int)
LESS_EQUAL = opcode(0x08, "less_equal", "r[out] = r[a] <= r[b]", out=IntOut, a=Int, b=Int)
SELECT = opcode(0x09, "select", "r[out] = r[a] if r[condition] else r[b]", out=IntOut, condition=Int, a=Int, b=Int)
DRAW = opcode(
    0x0A, "draw", "r[out] = the VM's next key, offset by its entropy unless seeded", out=IntOut, seeded=Number
)
SETTING = opcode(0x0B, "setting", "r[out] = the VM's setting of this number", out=IntOut, which=Number)

JUMP = opcode(0x10, "jump", "pc = target", False, target=Label)
JUMP_UNLESS = opcode(0x11, "jump_unless", "if not r[condition]: pc = target", condition=Int, target=Label)
CHECK = opcode(
    0x12, "check", "if not r[condition]: fail, showing r[values]", condition=Int, message=Message, values=Ints
)
RETURN = opcode(0x13, "return", "stop, giving s[results] to the caller", False, results=Items)
CALL = opcode(0x14, "call", "s[out] = s[closure](s[args])", out=ItemsOut, closure=Closure, args=Items)
TAIL_CALL = opcode(
    0x15, "tail_call", "return s[closure](s[args]), whose frame replaces this one", False, closure=Closure, args=Items
)

ALLOCATE = opcode(0x20, "allocate", "s[out] = new storage of r[size] bytes", out=StorageOut, size=Int)
SHARE = opcode(0x21, "share", "s[out] = s[source]", out=RefOut, source=Ref)
RELEASE = opcode(0x22, "release", "s[target] = nothing", target=RefCleared)
COPY = opcode(
    0x23, "copy", "copy r[size] bytes from s[source] at r[start] to s[target] at r[at]",
    target=Storage, at=Int, source=Storage, start=Int, size=Int,
)  # fmt: skip
READ = opcode(
    0x24, "read", "r[out] = the integer in s[source] at r[at], saturated to ±2**61",
    out=IntOut, source=Storage, at=Int, dtype=DType,
)  # fmt: skip
RESERVE = opcode(
    0x25, "reserve", "make s[target] hold r[size] bytes, keeping the first r[kept]; it at least doubles if it grows",
    target=Storage, kept=Int, size=Int,
)  # fmt: skip
BRING = opcode(
    0x26, "bring", "s[out], r[at] = the r[size] bytes in s[source] at r[start], on the device or else on the host",
    out=StorageOut, at=IntOut, source=Storage, start=Int, size=Int, to_device=Number,
)  # fmt: skip
ROOM = opcode(
    0x27, "room", "r[out] = the rows for which the stream has room in the state of this number, or else r[length]",
    out=IntOut, state=Number, length=Int,
)  # fmt: skip
GROW = opcode(
    0x28, "grow",
    "s[out] = storage with the rows of s[tensor] and room for r[room] in each run: the stream's for this state, or else"
    " a copy; r[sizes] are the runs, the bytes of a row, the rows held and wanted, and the first and the end of those"
    " to be written",
    out=StorageOut, room=IntOut, state=Number, tensor=Tensor, sizes=Ints,
)  # fmt: skip

MAKE_TENSOR = opcode(
    0x30, "make_tensor", "s[out] = the tensor of r[shape] in s[source] at r[at]",
    out=TensorOut, source=Storage, at=Int, dtype=DType, shape=Ints,
)  # fmt: skip
LOCATE = opcode(0x31, "locate", "s[out], r[at] = where s[tensor] is stored", out=StorageOut, at=IntOut, tensor=Tensor)
SIZE = opcode(0x32, "size", "r[out] = s[tensor].shape[axis]", out=IntOut, tensor=Tensor, axis=Number)
RANK = opcode(0x33, "rank", "r[out] = len(s[tensor].shape)", out=IntOut, tensor=Tensor)

INVOKE = opcode(0x40, "invoke", "launch a kernel on buffers and r[sizes]", kernel=Kernel, buffers=Buffers, sizes=Ints)
MATMUL = opcode(
    0x41, "matmul", "multiply two buffers into a third by a library; r[sizes] are matrices, rows, columns and depth",
    buffers=Buffers, dtype=DType, transposed=Number, sizes=Ints,
)  # fmt: skip

# Positions are checked by the code before. A list changes in place only if nothing else refers to it.
MAKE_LIST = opcode(0x50, "make_list", "s[out] = the list of s[items]", out=ListOut, items=Items)
LENGTH = opcode(0x51, "length", "r[out] = len(s[items])", out=IntOut, items=List)
ITEM = opcode(0x52, "item", "s[out] = s[items][r[at]]", out=ItemOut, items=Holder, at=Int)
INSERT = opcode(0x53, "insert", "s[items] = s[items] with s[item] put at r[at]", items=List, at=Int, item=Item)
REMOVE = opcode(0x54, "remove", "s[items] = s[items] without the item at r[at]", items=List, at=Int)
MAKE_RECORD = opcode(0x55, "make_record", "s[out] = the record of s[items]", out=ListOut, tag=Number, items=Items)
TAG = opcode(0x56, "tag", "r[out] = the tag of s[record]", out=IntOut, record=List)
MAKE_CLOSURE = opcode(
    0x57, "make_closure", "s[out] = the routine, keeping s[items]", out=ClosureOut, routine=Routine, items=Items
)
WRAP = opcode(0x58, "wrap", "s[out] = r[a], as an object", out=IntegerOut, a=Int)
UNWRAP = opcode(0x59, "unwrap", "r[out] = the value of s[integer]", out=IntOut, integer=Integer)


class Instruction(NamedTuple):
    """`operands` follow the opcode's row. A list is a flat tuple of its groups."""

    opcode: Opcode
    operands: tuple[Any, ...]

    def encode(self) -> list[int]:
        words = [self.opcode.number]
        for kind, operand in zip(self.opcode.operands.values(), self.operands, strict=True):
            words += [len(operand) // len(kind.group), *operand] if isinstance(kind, Many) else [operand]
        return words

    def flat(self) -> Iterator[tuple[OperandKind, int]]:
        """Each single operand with its kind."""
        for kind, operand in zip(self.opcode.operands.values(), self.operands):
            if isinstance(kind, Many):
                yield from zip(kind.group * (len(operand) // len(kind.group)), operand)
            else:
                yield kind, operand


def decode(code: Sequence[int]) -> dict[int, Instruction]:
    """The instructions, by position. Raises `ValueError` if `code` is not a sequence of whole ones."""
    instructions, pc = {}, 0
    while pc < len(code):
        if (row := OPCODES.get(code[pc])) is None:
            raise ValueError(f"opcode {code[pc]:#x} at {pc} is unknown")
        operands: list[Any] = []
        end = pc + 1
        for kind in row.operands.values():
            length = code[end] * len(kind.group) if isinstance(kind, Many) and end < len(code) else 0
            if length < 0 or end + length >= len(code):
                raise ValueError(f"the instruction at {pc} is cut short")
            operands.append(tuple(code[end + 1 : end + 1 + length]) if isinstance(kind, Many) else code[end])
            end += 1 + length
        instructions[pc], pc = Instruction(row, tuple(operands)), end
    return instructions
