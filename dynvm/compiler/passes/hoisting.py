"""Moves work out of loops: what no iteration changes, and products whose rows the iterations take one by one."""

import attrs

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.ir import sizes
from dynvm.ir.graph import Block, Constant, Function, Loop, Node, TensorType, Value, rewrite_nodes, symbols_used
from dynvm.ops.indexing import Indexed
from dynvm.ops.matmul import MatMul
from dynvm.ops.primitive import Primitive
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Window


def hoist_from_loops(function: Function) -> Function:
    return rewrite_nodes(function, lambda node: _hoisted(node) if isinstance(node.op, Loop) else [node])


def _hoisted(loop: Node) -> list[Node]:
    (block,), before, inside = loop.blocks, list[Node](), list[Node]()
    varying: set[object] = {*block.params, *block.defines}
    sources: dict[Value, Node] = {}
    checked = False  # what follows a check may make no sense without it, and the loop may not run
    for node in block.nodes:
        checked |= node.op.has_effect or bool(node.blocks)
        if isinstance(node.op, Constant) or (
            not checked and _cannot_fail(node) and varying.isdisjoint((*node.inputs, *symbols_used(node)))
        ):
            before.append(node)
            continue
        outside, own = (not checked and _batched(node, loop, block, sources, varying)) or ([], [node])
        before, inside = before + outside, inside + own
        varying.update(each for made in own for each in made.outputs + made.defines)
        sources.update(dict.fromkeys(node.outputs, node))
    return [*before, attrs.evolve(loop, blocks=(attrs.evolve(block, nodes=tuple(inside)),))]


def _cannot_fail(node: Node) -> bool:
    """Gathers check indices, and integers may divide by zero. Only the library's own operators are known."""
    plain = isinstance(node.op, Primitive) and not isinstance(node.op, Indexed) and not node.defines
    known = type(node.op).__module__.rpartition(".")[0] == Primitive.__module__.rpartition(".")[0]
    return plain and known and all(output.dtype.is_float for output in node.outputs)


def _batched(
    node: Node, loop: Node, block: Block, sources: dict[Value, Node], varying: set[object]
) -> tuple[list[Node], list[Node]] | None:
    """For `x[counter] @ w` in a loop over all of `x`: `x @ w` before it, and a window of that inside."""
    if node.op != MatMul() or node.inputs[1] in varying or node.inputs[1].ndim != 2:
        return None
    row, weights = node.inputs
    source = sources.get(row)
    while source and isinstance(source.op, Reshape):
        source = sources.get(source.inputs[0])
    if not source or not isinstance(source.op, Window) or source.inputs[0] in varying:
        return None
    (x,), window, kind, nodes = source.inputs, source.op, node.outputs[0].type, Replacement(node)
    whole = window.extents == (1, *x.shape[1:]) and set(window.starts[1:]) <= {0} and set(window.steps) == {1}
    visits_all = x.shape[0] == loop.op.limit and block.nodes[-1].op.condition == 1
    if not (whole and visits_all and varying.isdisjoint(sizes.symbols_of(row.shape + kind.shape))):
        return None
    steps, inner = x.shape[0], Replacement(node)
    rows = nodes.add(Reshape((steps, *row.shape)), x)
    product = nodes.add(MatMul(), rows, weights, kind=TensorType(kind.dtype, (steps, *kind.shape)))
    step = Window((window.starts[0], *[0] * kind.ndim), (1,) * (kind.ndim + 1), (1, *kind.shape))
    return nodes.made, inner.finish(Reshape(kind.shape), inner.add(step, product))
