"""Finds the inputs of a fused kernel that it can store its output over.

An input qualifies if each of its elements is read only for the output's element in the same place, and so before that
is stored. A reduction of rows may read it too, since lowering finishes those before it starts on the row's outputs.
That holds only while they are the kernel's only loops. If each element has a loop too, a schedule may make each
element a task, which reduces the row again.
"""

from dynvm.compiler.passes.fusion import Stage
from dynvm.ir.graph import Block, Node, Value, applies
from dynvm.ops.elementwise import Cast, Map
from dynvm.ops.primitive import Access, FormulaOp, Primitive
from dynvm.ops.reductions import Reduce


def overwritable_params(kernel: Block) -> list[int]:
    """The positions of such inputs among the parameters of a `Fused` node's block."""
    if len(kernel.results) != 1:
        return []
    (output,) = kernel.results
    for member in kernel.nodes:
        if applies(member, Primitive) and not isinstance(member.op, FormulaOp) and not member.op.reads_before_storing:
            return []
    loops = [member for member in kernel.nodes if applies(member, Primitive) and member.op.has_loops]
    in_place = output.shape, (*output.shape[:-1], 1)
    read_elsewhere: set[Value] = set()
    for member in reversed(kernel.nodes):
        # Another formula might read an operand in a branch, out of which no reduction is hoisted.
        is_eager = isinstance(member.op, Map | Cast | Reduce | Stage)
        is_in_place = member.outputs[0] not in read_elsewhere and (is_eager or not loops)
        for position, value in enumerate(member.inputs):
            if not (is_in_place and value.shape in in_place and _reads_own_row(member, position)):
                read_elsewhere.add(value)
    once_per_row = [_reduces_rows(loop) and loop.outputs[0] not in read_elsewhere for loop in loops]
    if any(once_per_row) and not all(once_per_row):
        return []
    return [
        position
        for position, param in enumerate(kernel.params)
        if param not in read_elsewhere and (param.shape, param.dtype) == (output.shape, output.dtype)
    ]


def _reduces_rows(member: Node) -> bool:
    return applies(member, Reduce) and _reads_own_row(member, 0)


def _reads_own_row(member: Node, position: int) -> bool:
    if isinstance(member.op, Stage):
        return True
    if not applies(member, FormulaOp):
        return False
    types = (value.tensor_type for value in (member.outputs[0], *member.inputs))
    return member.op.access(position, *types) in (Access.ELEMENTWISE, Access.ROWS)
