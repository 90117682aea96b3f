"""Whether a node can stop a run. Its own loop IR says so, for a user's operator as for a built-in one."""

from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.tensors import buffer
from dynvm.ir import loops
from dynvm.ir.dtypes import pointer_to
from dynvm.ir.exprs import Expr, Guard, Var, as_expr, walk
from dynvm.ir.graph import Node, TensorType, applies
from dynvm.ops.composite import CompositeOp, expand_node
from dynvm.ops.primitive import FormulaOp, LoweredOp, Primitive, ScriptOp
from dynvm.te.compute import axis


def can_fail(node: Node[Primitive]) -> bool:
    """Whether its kernel checks the data, as a gather does its indices. A kernel that cannot be seen yet may."""
    if isinstance(node.op, CompositeOp):
        return any(can_fail(part) for part in expand_node(node) if applies(part, Primitive))
    expressions = _expressions(node)
    return expressions is None or any(isinstance(part, Guard) for part in walk(expressions))


def _expressions(node: Node[Primitive]) -> list[Expr] | None:
    op = node.op
    kinds = [TensorType(value.dtype.storage, value.shape) for value in node.inputs + node.outputs]
    pointers = [Var("buffer", pointer_to(kind.dtype)) for kind in kinds]
    tensors = [buffer(pointer, kind.shape) for pointer, kind in zip(pointers, kinds)]
    if isinstance(op, FormulaOp):
        *inputs, output = tensors
        if 0 in output.shape:
            return []
        index = [axis("i", extent) for extent in output.shape]
        return [as_expr(op.compute(kinds[-1], *inputs)(*index))]
    if isinstance(op, ScriptOp):
        body = lower_script(op.kernel, *tensors)
    elif isinstance(op, LoweredOp) and op.runs_on_host:
        body = op.statements(pointers)
    else:
        return None
    return [operand for stmt in loops.statements(body) for operand in stmt.operands]
