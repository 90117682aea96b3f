"""Emits bytecode for fused functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from dynvm.bytecode import analysis, opcodes
from dynvm.bytecode.program import Program, register_kind
from dynvm.compiler.emitting.linker import Linker, Pending
from dynvm.compiler.emitting.notes import Notes
from dynvm.compiler.emitting.places import Place
from dynvm.compiler.emitting.reading import Reader
from dynvm.compiler.emitting.signature import describe_entry
from dynvm.compiler.emitting.storage import StoragePlan, plan_storage, updated_input
from dynvm.compiler.launch_nodes import Counted, Either, Estimate, Group, Setting, Settle, spans_of
from dynvm.compiler.lowering.table import KernelTable, is_library_product
from dynvm.compiler.passes.fusion import view_offset
from dynvm.compiler.passes.reads import sources_of
from dynvm.ir import graph, sizes
from dynvm.ir.graph import Block, Module, Node, TensorType, Value, symbols_captured, values_used
from dynvm.ir.messages import Message
from dynvm.ir.objects import ListType
from dynvm.ir.sizes import Size, Symbol

_OWN_CLOSURE = 1  # the register in which a routine finds it
_MEASURES = {graph.Length: opcodes.LENGTH, graph.Tag: opcodes.TAG, graph.Unwrap: opcodes.UNWRAP}


def emit_program(module: Module, planned: dict[str, Block], table: KernelTable) -> Program:
    """`planned` has the body of each entry once its launches are planned."""
    linker = Linker()
    notes, entries = {name: Notes(function) for name, function in module.entries.items()}, []
    for name, function in module.entries.items():
        routine = _Emitter(linker, table, notes[name]).entry(name, planned[name])
        entries.append(describe_entry(name, routine, function, linker, notes[name].names))
    bytecode, kind, machine = linker.bytecode(), table.target.name, table.target.identity()
    found = analysis.encode({name: each.finish() for name, each in notes.items()})
    return Program(tuple(entries), module.records, bytecode, table.kernels, machine, linker.weights(), kind, found)


def _read_only_by_host(body: Block) -> set[Value]:
    """The inputs that decide sizes and do nothing else, which need not be copied to the device."""
    owners = {param: param for param in body.params}
    used = set(body.results)
    for node in body.nodes:
        if view_offset(node) is not None and node.inputs[0] in owners:
            owners[node.outputs[0]] = owners[node.inputs[0]]
        elif type(node.op) is not graph.Read:
            used.update(values_used(node))
    return set(body.params) - {owners[value] for value in used if value in owners}


def _hand_down(node: Node, plan: StoragePlan, kept: tuple[Value, ...] = ()) -> tuple[Value, ...]:
    """Take over releasing the lists that `node` is the last to use. If that is done early, they can grow in place."""
    kept = (*kept, *node.outputs)  # one that nothing uses is done with only afterwards
    lists = tuple(each for each in plan.releases[node] if isinstance(each.type, ListType) and each not in kept)
    plan.releases[node] = [each for each in plan.releases[node] if each not in lists]
    return lists


class _Emitter(Reader):
    """Emits one routine."""

    def __init__(self, linker: Linker, table: KernelTable, notes: Notes) -> None:
        super().__init__(linker, notes, has_own_memory=not table.target.is_host)
        self.table = table
        self.weights = self.new_ref()

    def entry(self, name: str, body: Block) -> int:
        self.take_params(body, "input")
        staying = _read_only_by_host(body)
        for param in filter(lambda param: isinstance(param.type, TensorType), body.params):
            self.as_given[param] = self.places[param]
            if param not in staying:
                self.places[param] = self.bring(self.places[param], param, to_device=True)
        # A list that is let go of can grow in place.
        plan = self.nodes(body, tuple(param for param in body.params if isinstance(param.type, ListType)))
        results = tuple(map(self.boxed, body.results))
        self.release([owner for owner in plan.releases[None] if isinstance(owner.type, TensorType)])
        self.emit(opcodes.RETURN, results)
        self.finish(name, len(body.params), len(results))
        return self.number

    def take_params(self, body: Block, word: str, first: Callable[[], None] = lambda: None) -> None:
        given = [self.new_ref(register_kind(param.type)) for param in body.params]
        first()
        for param, register in zip(body.params, given):
            self.unbox(register, param, body.defines)
        for param, register in zip(body.params, given):
            for axis, size in enumerate(getattr(param.type, "shape", ())):
                label = f"axis {axis} of {word} {param.name!r}"
                if isinstance(size, int):
                    continue
                if size in body.defines and size not in self.input_axes:
                    self.input_axes[found := size] = label
                else:
                    found = Symbol(size.name if isinstance(size, Symbol) else f"{param.name}_{axis}")
                    self.emit(opcodes.SIZE, self.define(found), register, axis)
                    self.check(sizes.equal(found, size), Message.of(label, " is ", found, ", but must be ", size))
                if word == "input":
                    self.notes.axes[found] = param.name, axis
            if isinstance(param.type, TensorType):
                self.emit(opcodes.RELEASE, register)

    def nodes(self, block: Block, owned: tuple[Value, ...] = (), but_last: bool = False) -> StoragePlan:
        # On a GPU, an output that took over storage would move the earlier kernels' addresses whenever it moved.
        plan = plan_storage(block, owned, recycle=not self.has_own_memory)
        for node in block.nodes[: len(block.nodes) - but_last]:
            self.origins = (node.origin,)
            self.node(node, plan)
            self.release(plan.releases[node])
        return plan

    def node(self, node: Node, plan: StoragePlan) -> None:
        match node.op:
            case graph.Constant(array):
                self.places[node.outputs[0]] = Place(self.weights, self.linker.weight(array))
            case graph.Check(condition, message):
                self.check(condition, message)
            case graph.Read():
                self.read(sources_of(node))
            case Estimate():
                self.estimate(node)
            case Settle():
                self.settle(node)
            case Setting(number):
                self.emit(opcodes.SETTING, self.define(node.defines[0]), number)
            case graph.Define(size):
                self.known[node.defines[0]] = self.register(size)
            case graph.Draw(seeded):
                self.emit(opcodes.DRAW, self.define(node.defines[0]), int(seeded))
            case graph.Box():
                self.places[node.outputs[0]] = Place(self.boxed(node.inputs[0]))
            case graph.If():
                self.branch(node, _hand_down(node, plan))
            case graph.Loop():
                self.loop(node, plan)
            case graph.Iterate():
                pass  # its loop reads it
            case graph.Fused() | Group():
                self.invoke(node, plan)
            case graph.MakeClosure():
                self.closure(node)
            case graph.Call():
                self.call(node)
            case graph.MakeList(tag):
                with self.objects(node.inputs) as items:
                    out = self.new_object(node.outputs[0])
                    self.emit(*((opcodes.MAKE_LIST, out) if tag is None else (opcodes.MAKE_RECORD, out, tag)), items)
            case graph.Item(position):
                out = self.new_ref(register_kind(node.outputs[0].type))
                self.emit(opcodes.ITEM, out, self.places[node.inputs[0]].register, self.register(position))
                self.receive(out, node.outputs[0], node.defines, to_device=True)
            case graph.Splice():
                self.splice(node, plan)
            case graph.Wrap(size):
                self.emit(opcodes.WRAP, self.new_object(node.outputs[0]), self.register(size))
            case graph.Length() | graph.Tag() | graph.Unwrap():
                self.emit(_MEASURES[type(node.op)], self.define(node.defines[0]), self.places[node.inputs[0]].register)
            case _:
                (source,), (view,) = node.inputs[:1], node.outputs
                for places in filter(lambda places: source in places, (self.places, self.as_given)):
                    offset = places[source].offset + view_offset(node) * view.dtype.itemsize
                    places[view] = Place(places[source].register, offset)

    def invoke(self, node: Node, plan: StoragePlan) -> None:
        members = node.blocks[0].nodes if isinstance(node.op, Group) else (node,)
        for member in members:
            self.origins = (member.origin,)
            self.provide_outputs(member, plan)
        if is_library_product(node):
            return self.multiply(node)
        kernel, buffers, arguments = self.table.arguments(node)
        places = tuple(part for buffer in buffers for part in self.locate(*buffer))
        registers = self.registers(arguments)
        self.origins = tuple(step.origin for member in members for step in member.blocks[0].nodes)
        self.emit(opcodes.INVOKE, kernel, places, registers)

    def provide_outputs(self, node: Node, plan: StoragePlan) -> None:
        bounds = spans_of(node.op.counts if isinstance(node.op, Counted) else ())
        for output in node.outputs:
            if output in plan.reuses:
                self.places[output] = Place(self.places[plan.reuses[output]].register)
            else:
                self.places[output] = Place(self.new_ref())
                size = self.register(bounds.most(output.nbytes))
                self.emit(opcodes.ALLOCATE, self.places[output].register, size)
        source, first = updated_input(node), node.outputs[0]
        if source and self.places[source].register != self.places[first].register:
            size = self.register(bounds.most(first.nbytes))
            self.emit(opcodes.COPY, *self.locate(first), *self.locate(source), size)

    def multiply(self, node: Node) -> None:
        (block,), (step,) = node.blocks, node.blocks[0].nodes
        operands = [node.inputs[block.params.index(param)] for param in step.inputs]
        places = tuple(part for value in (*operands, *node.outputs) for part in self.locate(value))
        dtype, transposed = operands[0].dtype.code, int(step.op.transposed)
        self.emit(opcodes.MATMUL, places, dtype, transposed, self.registers(step.op.dimensions))

    # Objects

    def splice(self, node: Node, plan: StoragePlan) -> None:
        (source, *inserted), out = node.inputs, self.new_object(node.outputs[0])
        self.emit(opcodes.SHARE, out, self.places[source].register)
        if source in plan.releases[node]:  # let go first, so that the list can change in place
            plan.releases[node].remove(source)
            self.release([source])
        with self.objects(inserted) as items:
            self.emit(opcodes.INSERT if items else opcodes.REMOVE, out, self.register(node.op.position), *items)

    # Functions

    def closure(self, node: Node) -> None:
        (block,), inner = node.blocks, _Emitter(self.linker, self.table, self.notes)
        values, symbols = [], symbols_captured(block)
        for value in values_used(node):
            if self.places[value].register == self.weights and isinstance(self.places[value].offset, int):
                inner.places[value] = self.places[value]
            else:
                values.append(value)

        def take_captures() -> None:
            captures: list[Any] = [*symbols, *values]
            for position, thing in enumerate(captures):
                register = inner.new_ref("integer" if isinstance(thing, Symbol) else register_kind(thing.type))
                inner.emit(opcodes.ITEM, register, _OWN_CLOSURE, inner.register(position))
                if isinstance(thing, Symbol):
                    inner.emit(opcodes.UNWRAP, inner.define(thing), register)
                else:
                    inner.receive(register, thing, (), to_device=True)

        inner.origins = (node.origin,)
        inner.take_params(block, "argument", take_captures)
        inner.returning(block, block.params)
        inner.finish(node.op.name, len(block.params), len(block.results))
        integers = [self.new_ref("integer") for _ in symbols]
        for register, symbol in zip(integers, symbols):
            self.emit(opcodes.WRAP, register, self.register(symbol))
        with self.objects(values) as kept:
            self.emit(opcodes.MAKE_CLOSURE, self.new_object(node.outputs[0]), inner.number, (*integers, *kept))

    def returning(self, block: Block, owned: tuple[Value, ...] = ()) -> None:
        """Emit a block whose results are the routine's. A call that gives just those takes over the frame."""
        last = block.nodes[-1] if block.nodes and block.nodes[-1].outputs == block.results else None
        if last is None or not isinstance(last.op, graph.Call | graph.If):
            self.nodes(block, owned)
            return self.emit(opcodes.RETURN, tuple(map(self.boxed, block.results)))
        plan = self.nodes(block, owned, but_last=True)
        self.origins = (last.origin,)
        if isinstance(last.op, graph.Call):
            closure, *args = map(self.boxed, last.inputs)
            return self.emit(opcodes.TAIL_CALL, closure, tuple(args))
        otherwise = self.choose(last)
        lists = _hand_down(last, plan)
        with self.path():
            self.returning(last.blocks[0], lists)
        self.place(otherwise)
        self.returning(last.blocks[1], lists)

    def call(self, node: Node) -> None:
        out = tuple(self.new_ref(register_kind(output.type)) for output in node.outputs)
        with self.objects(node.inputs) as (closure, *args):
            self.emit(opcodes.CALL, out, closure, tuple(args))
        for register, output in zip(out, node.outputs):
            self.receive(register, output, node.defines)

    # Control flow

    def choose(self, node: Node) -> Pending:
        """Go on to the first side of an `If`, or else to the label that this gives."""
        condition, otherwise = self.register(node.op.condition), Pending()
        if not isinstance(node.op, Either):
            self.notes.branches.append((node.origin, self.here(), node.op.condition))
        self.emit(opcodes.JUMP_UNLESS, condition, otherwise)
        return otherwise

    def branch(self, node: Node, lists: tuple[Value, ...]) -> None:
        otherwise, done = self.choose(node), Pending()
        for symbol in node.defines:
            self.define(symbol)
        for output in node.outputs:
            self.new_place(output)
        for block in node.blocks:
            with self.path():
                plan, pairs = self.nodes(block, lists), list(zip(node.outputs, block.results))
                shapes = (zip(a.shape, b.shape) for a, b in pairs if isinstance(a.type, TensorType))
                counts = {size: given for shape in shapes for size, given in shape if size in node.defines}
                self.hand_over(pairs, counts.items(), plan.releases[None])
            if block is node.blocks[0]:
                self.emit(opcodes.JUMP, done)
                self.place(otherwise)
        self.place(done)

    def loop(self, node: Node, outer: StoragePlan) -> None:
        (block,), state = node.blocks, len(node.inputs)
        counter, *carried = block.defines
        repeat, joined = block.nodes[-1].op, list(zip(node.outputs[state:], block.results[state:]))
        for inner, after in zip(block.defines, node.defines):  # what is left in these registers is the result
            self.known[after] = self.define(inner)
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
        self.release(list(_hand_down(node, outer, kept=values_used(attrs.evolve(node, inputs=())))))
        again, done = Pending(), Pending()
        last = self.register(node.op.limit - 1)
        self.notes.loops.append((node.origin, again, done, last))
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
        (rows, *rest), (added, *given) = output.shape, part.shape
        counts = [(used, used + part.nbytes)] + [(rows, rows + added)] * (rows in decided)
        for size, now in zip(rest, given):
            if size in decided:
                problem = Message.of("parts of one output differ in shape: a size of ", size, " is now ", now)
                self.check(sizes.maximum(sizes.equal(counter, 0), sizes.equal(size, now)), problem)
                counts.append((size, now))
        target = self.places[output].register
        self.emit(opcodes.RESERVE, target, *self.registers([used, used + part.nbytes]))
        self.emit(opcodes.COPY, target, self.register(used), *self.locate(part), self.register(part.nbytes))
        return counts
