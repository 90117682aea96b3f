"""Groups nodes into kernels.

A kernel has one root, whose outputs are stored; its other members are computed where they are read. Walking
backwards, a node joins its readers' kernel if that repeats no work, which is tracked by where each read happens:

- Reads in one *frame* are at the same index, up to the last axis. Elementwise operators and reductions of the last
  axis stay in their reader's frame; any other read opens a new one. An axis that may or may not be broadcast seldom is.
- A *loop* is one sweep along that last axis. What does not vary along it is computed once per row, and what several
  loops read is staged in a row of scratch. So softmax and layer norm, however they are spelled, make one kernel.

Operators that cost only index arithmetic join every kernel that reads them. A matrix product joins the elementwise
kernel that follows it, which becomes its epilogue.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import attrs

from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.graph import Block, Constant, Function, Fused, Node, TensorType, Value, values_used
from dynvm.ir.sizes import Shape
from dynvm.ops.elementwise import Map
from dynvm.ops.primitive import Access, ElementAt, FormulaOp, Primitive, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.te.compute import stage_rows

_MOST_MEMBERS = 40
_REPEATED = "repeated"  # in place of a frame: elements are read many times
_CHEAP = (Map("add"), Map("sub"), Map("mul"), Map("neg"))


@operator
class Stage(FormulaOp):
    """Its input, with each row computed once."""

    @script
    def shape(self, x: Operand) -> Shape:
        return x.shape

    def compute(self, out: TensorType, x: KernelTensor) -> ElementAt:
        staged = stage_rows(x)
        return lambda *index: staged[index]


@attrs.define(eq=False)
class _Kernel:
    root: Node
    members: list[Node]  # last first
    has_script: bool  # whether a member is a hybrid-script kernel, whose reads cannot hold loops
    has_loops: bool
    staged: set[Node] = attrs.Factory(set)


@attrs.frozen
class _Read:
    kernel: _Kernel
    frame: Any
    loop: Node | None  # None where the rows are not swept in order
    stretched: bool = False  # whether an axis that may be 1 is broadcast, so that a loop must not be repeated


def fuse(function: Function, stage: bool = True) -> Function:
    """Wrap every operator that needs a kernel in a `Fused` node. Those left outside are views.

    Without `stage`, a row is computed again by each loop that reads it, for targets that have no scratch to hold it.
    """
    return attrs.evolve(function, body=fuse_block(function.body, {}, stage))


def view_offset(node: Node) -> Any:
    """Where the output starts in the first input, in elements, if the node is a view."""
    return node.op.view(*_types(node)) if isinstance(node.op, Primitive) else None


def _types(node: Node) -> list[TensorType]:
    return [node.outputs[0].type, *(value.type for value in node.inputs)]


def _is_leaf(node: Node) -> bool:
    """Whether kernels get the node's value without any memory."""
    if isinstance(node.op, Constant):
        return node.op.array.data.size == 1
    return isinstance(node.op, Primitive) and not node.inputs and node.op.is_free(*_types(node))


def fuse_block(block: Block, outer_leaves: dict[Value, Node], stage: bool) -> Block:
    leaves = outer_leaves | {node.outputs[0]: node for node in block.nodes if _is_leaf(node)}
    stored = set(block.results)
    reads: defaultdict[Value, set[_Read]] = defaultdict(set)
    kept: list[Node | _Kernel] = []
    for node in reversed(block.nodes):
        op, uses = node.op, reads[node.outputs[0]] if node.outputs else set()
        if not isinstance(op, Primitive):
            node = attrs.evolve(node, blocks=tuple(fuse_block(inner, leaves, stage) for inner in node.blocks))
            stored.update(values_used(node))
            kept.append(node)
        elif (
            len(node.outputs) == 1
            and node.outputs[0] not in stored
            and (node.outputs[0] in leaves or _joins(node, uses))
        ):
            if node.outputs[0] not in leaves:
                _join(node, uses, reads, stored)
        elif view_offset(node) is not None:
            stored.add(node.inputs[0])
            kept.append(node)
        else:
            kept.append(kernel := _Kernel(node, [], False, False))
            _join(node, {_Read(kernel, kernel, node)}, reads, stored)
    nodes = (_fused(item, leaves, stage) if isinstance(item, _Kernel) else item for item in reversed(kept))
    return attrs.evolve(block, nodes=tuple(nodes))


def _joins(node: Node, uses: set[_Read]) -> bool:
    op, out = node.op, node.outputs[0].type
    if any(len(use.kernel.members) >= _MOST_MEMBERS for use in uses):
        return False
    if op.is_free(*_types(node)):
        return True
    if view_offset(node) is not None or len({(use.kernel, use.frame) for use in uses}) != 1:
        return False
    kernel, frame = next((use.kernel, use.frame) for use in uses)
    if isinstance(op, FormulaOp):
        return frame != _REPEATED and not (op.has_loops and (kernel.has_script or any(use.stretched for use in uses)))
    plain = not kernel.has_script and not kernel.has_loops
    return op.takes_epilogue and plain and frame is kernel and out.shape == kernel.root.outputs[0].shape


def _join(node: Node, uses: set[_Read], reads: defaultdict[Value, set[_Read]], stored: set[Value]) -> None:
    op, (out, *inputs) = node.op, _types(node)
    for kernel in {use.kernel for use in uses}:
        kernel.members.append(node)
        kernel.has_script |= not isinstance(op, FormulaOp)
        kernel.has_loops |= op.has_loops
        own = [use for use in uses if use.kernel is kernel]
        swept_again = len({use.loop for use in own}) > 1 and out.shape[-1:] not in ((), (1,))
        if swept_again and not op.is_free(out, *inputs) and not _is_cheap(node):
            kernel.staged.add(node)
            own, swept_again = [_Read(kernel, own[0].frame, node)], False
        for position, value in enumerate(node.inputs):
            access = op.access(position, out, *inputs)
            if access is Access.STORED:
                stored.add(value)
            reads[value].update(_read_through(node, position, access, use, swept_again) for use in own)


def _is_cheap(node: Node) -> bool:
    """Whether computing an element again costs no more than loading it from scratch."""
    return node.op in _CHEAP and sum(value.shape[-1:] not in ((), (1,)) for value in set(node.inputs)) == 1


def _read_through(node: Node, position: int, access: Access, use: _Read, swept_again: bool) -> _Read:
    """How `node`, being read as `use`, reads one of its inputs."""
    own, full = node.inputs[position].shape, node.outputs[0].shape
    if use.frame != _REPEATED:
        if access is Access.ROWS:
            return _Read(use.kernel, use.frame, node, use.stretched)
        if access is Access.ELEMENTWISE and (own == full or (own == (*full[:-1], 1) and use.loop)):
            return use
        undecided = len(own) == len(full) and all(a == b or not isinstance(a, int) for a, b in zip(own, full))
        if (access is Access.ONCE or (access is Access.ELEMENTWISE and undecided)) and not swept_again:
            return _Read(use.kernel, (use.frame, node, position), None, use.stretched or access is Access.ELEMENTWISE)
    return _Read(use.kernel, _REPEATED, None)


def _fused(kernel: _Kernel, leaves: dict[Value, Node], stage: bool) -> Node:
    inside: dict[Value, Value] = {}
    params: dict[Value, Value] = {}
    nodes: list[Node] = []

    def copy(node: Node) -> None:
        inputs = tuple(operand(value, node, position) for position, value in enumerate(node.inputs))
        outputs = tuple(Value(output.type, output.name) for output in node.outputs)
        nodes.append(Node(node.op, inputs, outputs, origin=node.origin))
        if stage and node in kernel.staged:
            nodes.append(Node(Stage(), outputs, (Value(outputs[0].type, "row"),), origin=node.origin))
        inside.update(zip(node.outputs, nodes[-1].outputs))

    def operand(value: Value, reader: Node, position: int) -> Value:
        if reader.op.access(position, *_types(reader)) is not Access.STORED:
            if value not in inside and value in leaves:
                copy(leaves[value])
            if value in inside:
                return inside[value]
        return params.setdefault(value, Value(value.type, value.name))

    for member in reversed(kernel.members):
        copy(member)
    block = Block(tuple(params.values()), tuple(nodes), nodes[-1].outputs)
    return Node(Fused(), tuple(params), kernel.root.outputs, (), (block,), kernel.root.origin)
