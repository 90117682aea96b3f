"""Emits the operators of `ops/growing.py`. The input of a state that grows stays in its box until one of them runs."""

from dynvm.bytecode import opcodes
from dynvm.compiler.emitting.places import Place, Places
from dynvm.ir import sizes
from dynvm.ir.graph import Node
from dynvm.ops.growing import GrowBuffer, OpenBuffer


def emit_open(out: Places, node: Node[OpenBuffer]) -> None:
    (buffer,) = node.outputs
    out.emit(opcodes.ROOM, out.define(node.defines[0]), node.op.state, out.register(node.op.length))
    out.new_place(buffer)
    out.emit(opcodes.LOCATE, *out.locate(buffer), out.state_boxes[node.op.state])
    if out.has_own_memory:
        as_given = out.places[buffer]
        out.places[buffer] = out.bring(as_given, buffer, to_device=True)
        out.emit(opcodes.RELEASE, as_given.register)


def emit_grow(out: Places, node: Node[GrowBuffer]) -> None:
    op = node.op
    (buffer,) = node.outputs
    runs = sizes.product(buffer.shape[: op.axis])
    row_bytes = sizes.product(buffer.shape[op.axis + 1 :]) * buffer.dtype.itemsize
    growth = out.registers([runs, row_bytes, op.length, op.wanted, op.first, op.end])
    out.places[buffer] = Place(out.new_ref())
    room = out.define(node.defines[0])
    out.emit(opcodes.GROW, out.places[buffer].register, room, op.state, out.state_boxes[op.state], growth)


def emit_close(out: Places, node: Node) -> None:
    buffer = out.places[node.inputs[0]]
    out.places[node.outputs[0]] = Place(out.new_ref(), buffer.offset)
    out.emit(opcodes.SHARE, out.places[node.outputs[0]].register, buffer.register)
