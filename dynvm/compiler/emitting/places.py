"""Where each value is, in the bytecode's terms.

A tensor is a storage register and an offset, and its shape is sizes in registers, so a view emits nothing. Tensor
objects exist only where a shape has to travel with the data: into and out of routines, and inside other objects.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from dynvm.bytecode import opcodes
from dynvm.bytecode.program import register_kind
from dynvm.compiler.emitting.assembler import Assembler
from dynvm.compiler.emitting.linker import Linker, Pending
from dynvm.compiler.emitting.notes import Notes
from dynvm.ir import sizes
from dynvm.ir.graph import TensorType, Value
from dynvm.ir.messages import Message
from dynvm.ir.sizes import Size, Symbol


@attrs.frozen
class Place:
    """A tensor's storage and byte offset; for an object, its register."""

    register: int
    offset: Size = 0


class Places(Assembler):
    def __init__(self, linker: Linker, notes: Notes, has_own_memory: bool) -> None:
        super().__init__(linker)
        self.notes = notes
        notes.routines.append(self.number)
        self.has_own_memory = has_own_memory  # whether the device cannot use the host's
        self.as_given: dict[Value, Place] = {}  # the inputs and their views, before they were brought to the device
        self.places: dict[Value, Place] = {}
        self.highs: dict[Symbol, Symbol] = {}  # for each count that has been left on the device, the most that it is
        self.input_axes: dict[Symbol, str] = {}

    def define(self, symbol: Symbol) -> Pending:
        self.known[symbol] = self.new_int()
        return self.known[symbol]

    def variable(self) -> Symbol:
        """A size that instructions set."""
        symbol = Symbol("variable", upper=(1 << 63) - 1)
        self.define(symbol)
        return symbol

    def new_object(self, value: Value) -> int:
        self.places[value] = Place(self.new_ref(register_kind(value.type)))
        return self.places[value].register

    def new_place(self, value: Value) -> None:
        """Give `value` registers of its own, which can be pointed at any other of its type."""
        if isinstance(value.type, TensorType):
            self.places[value] = Place(self.new_ref(), self.variable())
        else:
            self.new_object(value)

    def locate(self, value: Value, left_out: Size = 0) -> tuple[int, Any]:
        """Its storage and its offset, less some elements that a kernel will add."""
        offset = self.places[value].offset - left_out * value.dtype.itemsize
        return self.places[value].register, self.register(offset)

    def bring(self, place: Place, value: Value, to_device: bool) -> Place:
        """Where `value`, now at `place`, can be used by the device, or else by the host."""
        if not self.has_own_memory:
            return place
        there = Place(self.new_ref(), self.variable())
        start, size = self.registers([place.offset, value.nbytes])
        self.emit(
            opcodes.BRING, there.register, self.register(there.offset), place.register, start, size, int(to_device)
        )
        return there

    def boxed(self, value: Value) -> int:
        """The register of an object for `value`."""
        if not isinstance(value.type, TensorType):
            return self.places[value].register
        out, shape = self.new_ref("tensor"), self.registers(value.shape)
        self.emit(opcodes.MAKE_TENSOR, out, *self.locate(value), value.dtype.code, shape)
        return out

    @contextlib.contextmanager
    def objects(self, values: Sequence[Value]) -> Iterator[tuple[int, ...]]:
        """The registers of objects for `values`. Those made for the purpose are released afterwards."""
        registers = tuple(map(self.boxed, values))
        yield registers
        for value, register in zip(values, registers):
            if isinstance(value.type, TensorType):
                self.emit(opcodes.RELEASE, register)

    def receive(self, source: int, value: Value, defines: tuple[Symbol, ...], to_device: bool = False) -> None:
        """`unbox`, and let go of the box. `to_device` is for a tensor that may have come from Python."""
        self.unbox(source, value, defines)
        if isinstance(value.type, TensorType):
            self.emit(opcodes.RELEASE, source)
            if to_device and self.has_own_memory:
                found = self.places[value]
                self.places[value] = self.bring(found, value, to_device=True)
                self.emit(opcodes.RELEASE, found.register)

    def unbox(self, source: int, value: Value, defines: tuple[Symbol, ...]) -> None:
        """Let `value` be the object in `source`. Those of its axes that are among `defines` are read from there."""
        if not isinstance(value.type, TensorType):
            self.places[value] = Place(source)
            return
        self.new_place(value)
        self.emit(opcodes.LOCATE, *self.locate(value), source)
        for axis, size in enumerate(value.shape):
            if size in defines and size not in self.known:
                self.emit(opcodes.SIZE, self.define(size), source, axis)

    def release(self, owners: list[Value]) -> None:
        for owner in owners:
            self.emit(opcodes.RELEASE, self.places[owner].register)

    def hand_over(self, values: Any, counts: Any, done_with: list[Value]) -> None:
        """For pairs of values and pairs of sizes, make the first stand for the second; then release `done_with`.

        All happen at once: a loop's state may swap places.
        """
        values = [(self.places[target], self.places[source]) for target, source in values]
        ints = [(self.register(a), self.register(b)) for a, b in (*counts, *((a.offset, b.offset) for a, b in values))]
        refs = [(target.register, source.register) for target, source in values]
        for opcode, moves in (opcodes.MOVE, ints), (opcodes.SHARE, refs):
            moves = [(target, source) for target, source in moves if target != source]
            saved = {}
            for source in dict.fromkeys(source for _, source in moves if any(source == target for target, _ in moves)):
                saved[source] = self.new_int() if opcode is opcodes.MOVE else self.new_ref(self.kind_of(source))
                self.emit(opcode, saved[source], source)
            for target, source in moves:
                self.emit(opcode, target, saved.get(source, source))
        spent = [*saved.values(), *(self.places[owner].register for owner in done_with)]
        for register in spent:
            if all(register != target for target, _ in refs):
                self.emit(opcodes.RELEASE, register)

    def check(self, condition: Size, message: Message) -> None:
        """The sizes that the message shows are computed only if it is to be shown."""
        always = len(self.known.maps) == 1 and self.number == self.notes.routines[0]
        noted = condition, message, self.origins[-1] if self.origins else ""
        involved = sizes.symbols_of([condition])
        axes = [(symbol, text) for symbol, text in self.input_axes.items() if symbol in involved]
        for position, (symbol, text) in enumerate(axes[:6]):
            message = Message.of(message, "; " if position else "\n  where ", text, " is ", symbol)
        holds, passed = self.register(condition), Pending()
        with self.path():
            if any(value not in self.known for value in message.values):
                self.emit(opcodes.JUMP_UNLESS, self.operate(opcodes.EQUAL, holds, self.register(0)), passed)
            shown = self.registers(message.values)
            self.notes.checks.append((*noted, self.here(), always))
            self.emit(opcodes.CHECK, holds, self.linker.message(message.pieces), shown)
        self.place(passed)
