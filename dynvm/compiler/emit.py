"""Emits bytecode for a fused function.

A tensor is a storage register and an offset, and its shape is sizes in registers, so a view emits nothing. Tensor
objects exist only where a shape has to travel with the data: at the entry, at the return, and in boxes.
"""

from __future__ import annotations

from typing import Any

import attrs

from dynvm.bytecode import opcodes
from dynvm.bytecode.program import Program, TensorSpec
from dynvm.compiler.assembler import Assembler, Pending
from dynvm.compiler.fusion import view_offset
from dynvm.compiler.kernels import KernelTable
from dynvm.compiler.storage import StoragePlan, plan_storage, updated_input
from dynvm.cpu.target import Target
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Box, BoxType, Check, Constant, Function, Fused, If, Node, Read, Value
from dynvm.ir.messages import Message
from dynvm.ir.names import Names
from dynvm.ir.sizes import Size, Symbol


@attrs.frozen
class _Place:
    """Where a tensor's bytes are; for a box, the register of its object."""

    register: int
    offset: Size = 0


def emit_program(function: Function, target: Target) -> Program:
    body, names = function.body, Names(sizes.FUNCTIONS)
    emitter = _Emitter(target)
    emitter.enter(body)
    plan = emitter.nodes(body)
    results = tuple(map(emitter.boxed, body.results))
    emitter.release([owner for owner in plan.releases[None] if not isinstance(owner.type, BoxType)])
    emitter.emit(opcodes.RETURN, results)

    def spec(name: str, value: Value, default: Any = None) -> TensorSpec:
        if isinstance(value.type, BoxType):
            return TensorSpec(name, value.type.dtype.name, None)
        shape = (
            n if isinstance(n, int) else sizes.format_size(n, lambda s: names(s, s.name)) for n in value.type.shape
        )
        return TensorSpec(
            name, value.type.dtype.name, tuple(shape), default and (emitter.weight(default), default.data.shape)
        )

    inputs = tuple(spec(param.name, param, function.defaults.get(param.name)) for param in body.params)
    outputs = tuple(map(spec, function.output_names, body.results))
    bytecode, weights = emitter.finish()
    return Program(inputs, outputs, bytecode, tuple(emitter.table.kernels), attrs.astuple(target), weights)


class _Emitter(Assembler):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.table = KernelTable(target)
        self.weights = self.new_ref()
        self.places: dict[Value, _Place] = {}
        self.input_axes: dict[Symbol, str] = {}

    def variable(self) -> Symbol:
        """A size that instructions set."""
        symbol = Symbol("offset", upper=(1 << 63) - 1)
        self.define(symbol)
        return symbol

    def define(self, symbol: Symbol) -> Pending:
        self.known[symbol] = self.new_int()
        return self.known[symbol]

    def locate(self, value: Value) -> tuple[int, Any]:
        return self.places[value].register, self.register(self.places[value].offset)

    def enter(self, body: Block) -> None:
        for param, tensor in [(param, self.new_ref("tensor")) for param in body.params]:
            self.places[param] = _Place(self.new_ref(), self.variable())
            self.emit(opcodes.LOCATE, *self.locate(param), tensor)
            for axis, size in enumerate(param.type.shape):
                if isinstance(size, Symbol) and size not in self.input_axes:
                    self.input_axes[size] = f"axis {axis} of input {param.name!r}"
                    self.emit(opcodes.SIZE, self.define(size), tensor, axis)
                elif not isinstance(size, int):
                    self.emit(opcodes.SIZE, self.define(given := Symbol("given")), tensor, axis)
                    problem = Message.of(f"axis {axis} of input {param.name!r} is ", given, ", but must be ", size)
                    self.check(sizes.equal(given, size), problem)

    def boxed(self, value: Value) -> int:
        """The register of a tensor object for `value`."""
        if isinstance(value.type, BoxType):
            return self.places[value].register
        out = self.new_ref("tensor")
        self.emit(
            opcodes.MAKE_TENSOR, out, *self.locate(value), value.type.dtype.code, self.registers(value.type.shape)
        )
        return out

    def release(self, owners: list[Value]) -> None:
        for owner in owners:
            self.emit(opcodes.RELEASE, self.places[owner].register)

    def nodes(self, block: Block) -> StoragePlan:
        plan = plan_storage(block)
        for node in block.nodes:
            self.origins = (node.origin,)
            self.node(node, plan)
            self.release(plan.releases[node])
        return plan

    def node(self, node: Node, plan: StoragePlan) -> None:
        match node.op:
            case Constant(array):
                self.places[node.outputs[0]] = _Place(self.weights, self.weight(array))
            case Check(condition, message):
                self.check(condition, message)
            case Read():
                place, dtype = self.places[node.inputs[0]], node.inputs[0].type.dtype
                for position, symbol in enumerate(node.defines):
                    at = self.register(place.offset + position * dtype.itemsize)
                    self.emit(opcodes.READ, self.define(symbol), place.register, at, dtype.code)
            case Box():
                self.places[node.outputs[0]] = _Place(self.boxed(node.inputs[0]))
            case If(condition):
                self.branch(node, condition)
            case Fused():
                self.invoke(node, plan)
            case _:
                source, (view,) = self.places[node.inputs[0]], node.outputs
                self.places[view] = _Place(
                    source.register, source.offset + view_offset(node) * view.type.dtype.itemsize
                )

    def check(self, condition: Size, message: Message) -> None:
        """The sizes that the message shows are computed only if it is to be shown."""
        involved = sizes.symbols_of([condition])
        axes = [Message.of(text, " is ", symbol) for symbol, text in self.input_axes.items() if symbol in involved]
        if axes:
            message = Message.of(message, "\n  where ", *(part for axis in axes[:6] for part in (axis, "; ")))
            message = Message((*message.pieces[:-1], message.pieces[-1].removesuffix("; ")), message.values)
        holds, passed = self.register(condition), Pending()
        with self.path():
            if any(value not in self.known for value in message.values):
                self.emit(opcodes.JUMP_UNLESS, self.register(1 - condition), passed)
            self.emit(opcodes.CHECK, holds, self.message(message.pieces), self.registers(message.values))
        self.place(passed)

    def invoke(self, node: Node, plan: StoragePlan) -> None:
        for output in node.outputs:
            if output in plan.reuses:
                self.places[output] = _Place(self.places[plan.reuses[output]].register)
            else:
                self.places[output] = _Place(self.new_ref())
                self.emit(opcodes.ALLOCATE, self.places[output].register, self.register(output.type.nbytes))
        source, first = updated_input(node), node.outputs[0]
        if source and self.places[source].register != self.places[first].register:
            self.emit(opcodes.COPY, *self.locate(first), *self.locate(source), self.register(first.type.nbytes))
        kernel, arguments = self.table.add(node.blocks[0])
        buffers = tuple(part for value in node.inputs + node.outputs for part in self.locate(value))
        registers = self.registers(arguments)
        self.origins = tuple(member.origin for member in node.blocks[0].nodes)
        self.emit(opcodes.INVOKE, kernel, buffers, registers)

    def branch(self, node: Node, condition: Size) -> None:
        otherwise, done = Pending(), Pending()
        self.emit(opcodes.JUMP_UNLESS, self.register(condition), otherwise)
        for symbol in node.defines:
            self.define(symbol)
        for output in node.outputs:
            boxed = isinstance(output.type, BoxType)
            self.places[output] = _Place(self.new_ref("tensor")) if boxed else _Place(self.new_ref(), self.variable())
        for block in node.blocks:
            with self.path():
                plan = self.nodes(block)
                self.hand_over(block.results, node.outputs, node.defines)
                self.release(plan.releases[None])
            if block is node.blocks[0]:
                self.emit(opcodes.JUMP, done)
                self.place(otherwise)
        self.place(done)

    def hand_over(self, sources: Any, targets: Any, defines: tuple[Symbol, ...]) -> None:
        """Make `targets`, and the symbols among their sizes, stand for `sources`."""
        for source, target in zip(sources, targets, strict=True):
            self.emit(opcodes.SHARE, self.places[target].register, self.places[source].register)
            if not isinstance(target.type, BoxType):
                self.emit(opcodes.MOVE, self.locate(target)[1], self.locate(source)[1])
                for size, given in zip(target.type.shape, source.type.shape):
                    if size in defines:
                        self.emit(opcodes.MOVE, self.register(size), self.register(given))
