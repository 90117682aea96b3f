"""Emits bytecode for a fused function."""

from __future__ import annotations

from typing import Any

from dynvm.bytecode import opcodes
from dynvm.bytecode.program import Program, TensorSpec
from dynvm.compiler.assembler import Pending
from dynvm.compiler.backends import AnyTarget, describe
from dynvm.compiler.fusion import view_offset
from dynvm.compiler.kernels import KernelTable
from dynvm.compiler.places import Place, Places, object_kind
from dynvm.compiler.storage import StoragePlan, plan_storage, updated_input
from dynvm.errors import UnsupportedError
from dynvm.ir import graph, sizes
from dynvm.ir.graph import Block, Function, ListType, Node, TensorType, Value
from dynvm.ir.messages import Message
from dynvm.ir.names import Names
from dynvm.ir.sizes import Size, Symbol

_MOST_AXES = 64
_LONGEST_SHOWN = 40  # terms of a size, in the signature


def emit_program(function: Function, target: AnyTarget) -> Program:
    body, names = function.body, Names(sizes.FUNCTIONS)
    emitter = _Emitter(target)
    emitter.enter(body)
    plan = emitter.nodes(body)
    results = tuple(map(emitter.boxed, body.results))
    emitter.release([owner for owner in plan.releases[None] if isinstance(owner.type, TensorType)])
    emitter.emit(opcodes.RETURN, results)

    def text(size: Size | None) -> int | str:
        if size is None or sizes.weight(size) > _LONGEST_SHOWN:
            return "?"
        return size if isinstance(size, int) else sizes.format_size(size, lambda symbol: names(symbol, symbol.name))

    def spec(name: str, value: Value, default: Any = None) -> TensorSpec:
        kind = value.type
        shape: Any = kind.extents if isinstance(kind, ListType) else getattr(kind, "shape", None)
        if len(shape or ()) > _MOST_AXES:
            raise UnsupportedError(f"{name!r} has rank {len(shape)}, but a NumPy array has at most {_MOST_AXES} axes")
        stored = default and (emitter.weight(default), default.data.shape)
        return TensorSpec(
            name, kind.dtype.name, shape and tuple(map(text, shape)), stored, getattr(kind, "containers", ())
        )

    inputs = tuple(spec(param.name, param, function.defaults.get(param.name)) for param in body.params)
    outputs = tuple(map(spec, function.output_names, body.results))
    bytecode, weights = emitter.finish()
    name, machine = describe(target)
    return Program(inputs, outputs, bytecode, tuple(emitter.table.kernels), machine, weights, name)


class _Emitter(Places):
    def __init__(self, target: AnyTarget) -> None:
        super().__init__(has_own_memory=describe(target)[0] != "cpu")
        self.table = KernelTable(target)
        self.weights = self.new_ref()

    def enter(self, body: Block) -> None:
        given = [self.new_ref(object_kind(param.type)) for param in body.params]
        for param, register in zip(body.params, given):
            self.unbox(register, param, body.defines)
        for param, register in zip(body.params, given):
            for axis, size in enumerate(getattr(param.type, "shape", ())):
                label = f"axis {axis} of input {param.name!r}"
                if isinstance(size, Symbol) and size not in self.input_axes:
                    self.input_axes[size] = label
                elif not isinstance(size, int):
                    self.emit(opcodes.SIZE, self.register(found := self.variable()), register, axis)
                    self.check(sizes.equal(found, size), Message.of(label, " is ", found, ", but must be ", size))
        for param in filter(lambda param: isinstance(param.type, TensorType), body.params):
            self.as_given[param] = self.places[param]
            self.places[param] = self.bring(self.places[param], param, to_device=True)

    def nodes(self, block: Block, owned: tuple[Value, ...] = ()) -> StoragePlan:
        plan = plan_storage(block, owned)
        for node in block.nodes:
            self.origins = (node.origin,)
            self.node(node, plan)
            self.release(plan.releases[node])
        return plan

    def node(self, node: Node, plan: StoragePlan) -> None:
        match node.op:
            case graph.Constant(array):
                self.places[node.outputs[0]] = Place(self.weights, self.weight(array))
            case graph.Check(condition, message):
                self.check(condition, message)
            case graph.Read():
                (source,), dtype = node.inputs, node.inputs[0].type.dtype
                place = self.bring(self.as_given.get(source, self.places[source]), source, to_device=False)
                for position, symbol in enumerate(node.defines):
                    at = self.register(place.offset + position * dtype.itemsize)
                    self.emit(opcodes.READ, self.define(symbol), place.register, at, dtype.code)
            case graph.Define(size):
                self.known[node.defines[0]] = self.register(size)
            case graph.Draw(seeded):
                self.emit(opcodes.DRAW, self.define(node.defines[0]), int(seeded))
            case graph.Box():
                self.places[node.outputs[0]] = Place(self.boxed(node.inputs[0]))
            case graph.If(condition):
                self.branch(node, condition)
            case graph.Loop():
                self.loop(node)
            case graph.Iterate():
                pass  # its loop reads it
            case graph.Fused():
                self.invoke(node, plan)
            case graph.MakeList() | graph.Length() | graph.Item() | graph.Splice():
                self.on_list(node, plan)
            case _:
                (source,), (view,) = node.inputs[:1], node.outputs
                for places in filter(lambda places: source in places, (self.places, self.as_given)):
                    offset = places[source].offset + view_offset(node) * view.type.dtype.itemsize
                    places[view] = Place(places[source].register, offset)

    def invoke(self, node: Node, plan: StoragePlan) -> None:
        for output in node.outputs:
            if output in plan.reuses:
                self.places[output] = Place(self.places[plan.reuses[output]].register)
            else:
                self.places[output] = Place(self.new_ref())
                self.emit(opcodes.ALLOCATE, self.places[output].register, self.register(output.type.nbytes))
        source, first = updated_input(node), node.outputs[0]
        if source and self.places[source].register != self.places[first].register:
            self.emit(opcodes.COPY, *self.locate(first), *self.locate(source), self.register(first.type.nbytes))
        kernel, arguments = self.table.add(node.blocks[0])
        buffers = tuple(part for value in node.inputs + node.outputs for part in self.locate(value))
        registers = self.registers(arguments)
        self.origins = tuple(member.origin for member in node.blocks[0].nodes)
        self.emit(opcodes.INVOKE, kernel, buffers, registers)

    # Lists

    def on_list(self, node: Node, plan: StoragePlan) -> None:
        if isinstance(node.op, graph.Length):
            return self.emit(opcodes.LENGTH, self.define(node.defines[0]), self.places[node.inputs[0]].register)
        (output,) = node.outputs
        out = self.new_ref(object_kind(output.type))
        if isinstance(node.op, graph.MakeList):
            self.emit(opcodes.MAKE_LIST, out, int(output.type.containers[0] == "optional"))
            for position, item in enumerate(node.inputs):
                self.insert(out, position, item)
            return self.unbox(out, output, ())
        source, *inserted = node.inputs
        if isinstance(node.op, graph.Item):
            self.emit(opcodes.ITEM, out, self.places[source].register, self.register(node.op.position))
        else:
            self.emit(opcodes.SHARE, out, self.places[source].register)
            if source in plan.releases[node]:  # let go first, so that the list can change in place
                plan.releases[node].remove(source)
                self.release([source])
            if inserted:
                self.insert(out, node.op.position, inserted[0])
            else:
                self.emit(opcodes.REMOVE, out, self.register(node.op.position))
        self.unbox(out, output, node.defines)
        if isinstance(output.type, TensorType):
            self.emit(opcodes.RELEASE, out)
            found = self.places[output]
            self.places[output] = self.bring(found, output, to_device=True)  # the list may be an input
            if self.places[output] != found:
                self.emit(opcodes.RELEASE, found.register)

    def insert(self, items: int, position: Size, item: Value) -> None:
        self.emit(opcodes.INSERT, items, self.register(position), boxed := self.boxed(item))
        if isinstance(item.type, TensorType):
            self.emit(opcodes.RELEASE, boxed)

    # Control flow

    def branch(self, node: Node, condition: Size) -> None:
        otherwise, done = Pending(), Pending()
        self.emit(opcodes.JUMP_UNLESS, self.register(condition), otherwise)
        for symbol in node.defines:
            self.define(symbol)
        for output in node.outputs:
            self.new_place(output)
        for block in node.blocks:
            with self.path():
                plan, pairs = self.nodes(block), list(zip(node.outputs, block.results))
                shapes = (zip(a.type.shape, b.type.shape) for a, b in pairs if isinstance(a.type, TensorType))
                counts = {size: given for shape in shapes for size, given in shape if size in node.defines}
                self.hand_over(pairs, counts.items(), plan.releases[None])
            if block is node.blocks[0]:
                self.emit(opcodes.JUMP, done)
                self.place(otherwise)
        self.place(done)

    def loop(self, node: Node) -> None:
        (block,), state = node.blocks, len(node.inputs)
        counter, *carried = block.defines
        repeat, joined = block.nodes[-1].op, list(zip(node.outputs[state:], block.results[state:]))
        for inner, outer in zip(block.defines, node.defines):  # what is left in these registers is the result
            self.known[outer] = self.define(inner)
        decided = node.defines[len(block.defines) :]
        for symbol in decided:
            self.define(symbol)
        for param, output in zip(block.params, node.outputs):
            self.new_place(param)
            self.places[output] = self.places[param]
        filled = [self.variable() for _ in joined]
        for output, _ in joined:
            self.places[output] = Place(self.new_ref())
            self.emit(opcodes.ALLOCATE, self.places[output].register, self.register(0))
        zeros = [(symbol, 0) for symbol in (counter, *decided, *filled)]
        self.hand_over(zip(block.params, node.inputs), [*zeros, *zip(carried, node.op.sizes)], [])
        again, done = Pending(), Pending()
        last = self.register(node.op.limit - 1)
        self.place(again)
        with self.path():
            # Not a comparison of sizes, which would take the counter's bound for granted.
            self.emit(opcodes.JUMP_UNLESS, self.operate(opcodes.LESS_EQUAL, self.register(counter), last), done)
            plan = self.nodes(block, block.params)
            self.origins = (node.origin,)
            counts: list[tuple[Size, Size]] = [(counter, counter + 1), *zip(carried, repeat.sizes)]
            for (output, part), used in zip(joined, filled):
                counts += self.append(output, part, used, counter, decided)
            self.emit(opcodes.MOVE, self.register(going := self.variable()), self.register(repeat.condition))
            self.hand_over(zip(block.params, block.results), counts, plan.releases[None])
            if repeat.condition != 1:
                self.emit(opcodes.JUMP_UNLESS, self.register(going), done)
            self.emit(opcodes.JUMP, again)
        self.place(done)

    def append(
        self, output: Value, part: Value, used: Symbol, counter: Symbol, decided: Any
    ) -> list[tuple[Size, Size]]:
        """Add one iteration's `part` to a joined output, and give the updates of the sizes that describe that."""
        (rows, *rest), (added, *given) = output.type.shape, part.type.shape
        counts = [(used, used + part.type.nbytes)] + [(rows, rows + added)] * (rows in decided)
        for size, now in zip(rest, given):
            if size in decided:
                problem = Message.of("parts of one output differ in shape: a size of ", size, " is now ", now)
                self.check(sizes.maximum(sizes.equal(counter, 0), sizes.equal(size, now)), problem)
                counts.append((size, now))
        target = self.places[output].register
        self.emit(opcodes.RESERVE, target, *self.registers([used, used + part.type.nbytes]))
        self.emit(opcodes.COPY, target, self.register(used), *self.locate(part), self.register(part.type.nbytes))
        return counts
