"""Lowers each hybrid-script kernel for which a GPU has no rule to a `LoopKernel`, as a user's kernel is."""

from collections.abc import Container

from dynvm.hybrid.intrinsics import parallel
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.ir import loops
from dynvm.ir.dtypes import pointer_to
from dynvm.ir.exprs import Var
from dynvm.ir.graph import Function, Node, Operator, applies, rewrite_nodes
from dynvm.ir.loop_rewriting import rewritten
from dynvm.ops.lowered.kernels import KernelCode, LoopKernel
from dynvm.ops.lowered.parameters import Parameters
from dynvm.ops.primitive import ScriptOp


def lower_scripts(function: Function, tuned: Container[type[Operator]]) -> Function:
    """This must come before any kernels are chosen, since a GPU's own are scripts too, and already have threads."""

    def lower(node: Node) -> list[Node]:
        if applies(node, ScriptOp) and type(node.op) not in tuned:
            return [Node(_as_loop_kernel(node), node.inputs, node.outputs, origin=node.origin)]
        return [node]

    return rewrite_nodes(function, lower)


def _as_loop_kernel(node: Node[ScriptOp]) -> LoopKernel:
    parameters = Parameters()
    op = parameters.abstract(node.op)
    pointers: list[Var] = []
    tensors: list[KernelTensor] = []
    for position, value in enumerate(node.inputs + node.outputs):
        is_output = position >= len(node.inputs)
        pointers.append(Var("output" if is_output else "input", pointer_to(value.dtype.storage)))
        tensors.append(buffer(pointers[-1], parameters.abstract(value.shape), writable=is_output))
    body = op.lower(*tensors)
    if op.updates_first:
        *copying, _ = lower_script(_copy, tensors[0], tensors[len(node.inputs)])  # Its `return` is dropped.
        body = (*copying, *body)
    # Hints about a CPU's cache mean nothing here.
    body = rewritten(body, statement=lambda stmt: [] if isinstance(stmt, loops.Prefetch) else [stmt])
    code = KernelCode(tuple(pointers), parameters.symbols, body)
    results = tuple(output.tensor_type for output in node.outputs)
    return LoopKernel(node.op.title, code, parameters.values, results, sums_in_blocks=True)


@script
def _copy(source: KernelTensor, target: KernelTensor) -> None:
    elements = source.reshape(source.size)
    places = target.reshape(target.size)
    for position in parallel(target.size):
        places[position] = elements[position]
