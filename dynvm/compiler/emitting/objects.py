"""Emits the instructions on objects: lists, tuples, records, boxed integers and calls of closures."""

from dynvm.bytecode import opcodes
from dynvm.bytecode.program import register_kind
from dynvm.compiler.emitting.places import Places
from dynvm.compiler.emitting.storage import StoragePlan
from dynvm.ir import sizes
from dynvm.ir.graph import Item, MakeList, Node, Splice, Unbox
from dynvm.ir.sizes import Size, Symbol


def emit_make_list(out: Places, node: Node[MakeList]) -> None:
    with out.objects(node.inputs) as items:
        made = out.new_object(node.outputs[0])
        if node.op.tag is None:
            out.emit(opcodes.MAKE_LIST, made, items)
        else:
            out.emit(opcodes.MAKE_RECORD, made, node.op.tag, items)


def emit_item(out: Places, node: Node[Item]) -> None:
    (holder,) = node.inputs
    (item,) = node.outputs
    box = out.new_ref(register_kind(item.type))
    out.emit(opcodes.ITEM, box, out.places[holder].register, out.register(node.op.position))
    # The holder may have come from the caller, with its tensors still on the host.
    out.receive(box, item, node.defines, to_device=True)


def emit_unbox(out: Places, node: Node[Unbox]) -> None:
    """The box counts its axes from the first, so which of them each axis of the output is depends on its rank."""
    (tensor,) = node.outputs
    box = out.new_ref("tensor")
    out.emit(opcodes.SHARE, box, out.places[node.inputs[0]].register)
    stored = [Symbol("axis") for _ in node.defines]
    for axis, size in enumerate(stored):
        out.emit(opcodes.SIZE, out.define(size), box, axis)
    for from_end, symbol in enumerate(reversed(node.defines), 1):
        found: Size = 1
        for rank in range(from_end, len(stored) + 1):
            found = sizes.select(sizes.equal(node.op.rank, rank), stored[rank - from_end], found)
        out.define(symbol, out.register(found))
    out.receive(box, tensor, (), to_device=True)


def emit_splice(out: Places, node: Node[Splice], plan: StoragePlan) -> None:
    """Insert an item, or remove one if none is given. The output starts as a second reference to the same list."""
    original, *inserted = node.inputs
    changed = out.new_object(node.outputs[0])
    out.emit(opcodes.SHARE, changed, out.places[original].register)
    # The VM changes a list in place if nothing else refers to it, so the original is released first.
    if original in plan.after[node]:
        plan.after[node].remove(original)
        out.release([original])
    with out.objects(inserted) as items:
        position = out.register(node.op.position)
        if items:
            out.emit(opcodes.INSERT, changed, position, *items)
        else:
            out.emit(opcodes.REMOVE, changed, position)


def emit_call(out: Places, node: Node) -> None:
    results = tuple(out.new_ref(register_kind(output.type)) for output in node.outputs)
    with out.objects(node.inputs) as (closure, *args):
        out.emit(opcodes.CALL, results, closure, tuple(args))
    for box, output in zip(results, node.outputs):
        out.receive(box, output, node.defines)
