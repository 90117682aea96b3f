"""Finds the stages behind arrays that were made outside any model: one for each call, whatever nodes it built."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from dynvm.errors import ScheduleError, UnsupportedError
from dynvm.frontend.kernels.formulas import name_of
from dynvm.frontend.python.arrays import Array
from dynvm.frontend.python.tracing import MadeBy
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.exprs import Guard, walk
from dynvm.ir.graph import Check, Constant, Node, Value, applies
from dynvm.ops.formulas import Compute, output_of
from dynvm.ops.primitive import FormulaOp
from dynvm.te.formula import Formula, operand, symbolic_index


@attrs.frozen
class Definition:
    """A placeholder, a `constant`, or a formula of other values, which is valid once `checks` have passed."""

    name: str
    formula: Formula | None = None
    operands: tuple[Value, ...] = ()
    constant: Constant | None = None
    checks: tuple[Node[Check], ...] = ()
    origin: str = ""


def definitions(outputs: Iterable[Array]) -> dict[Value, Definition]:
    """All that `outputs` are computed from, operands first."""
    found: dict[Value, Definition] = {}
    pending = [(array, False) for array in reversed(list(outputs))]
    while pending:
        array, is_ready = pending.pop()
        value = array.tensor.value
        made_by = array.made_by
        if array.scope is not None:
            raise ScheduleError("the arrays of a model cannot be scheduled\n  hint: start from placeholders")
        if value in found:
            continue
        if made_by is None:
            found[value] = Definition(value.name)
        elif is_ready:
            found[value] = _defined(name_of(array), value, made_by, found)
        else:
            pending += [(array, True), *((each, False) for each in reversed(made_by.operands))]
    return found


def _defined(name: str, result: Value, made_by: MadeBy, found: dict[Value, Definition]) -> Definition:
    """The definition of `result`. The weights that its call was given are added to `found`."""
    nodes = _nodes_needed(name, result, made_by)
    checks = tuple(node for node in made_by.nodes if applies(node, Check))
    own = Definition(name, checks=checks, origin=made_by.origin)
    last = nodes[-1].op
    if isinstance(last, Constant):
        return attrs.evolve(own, constant=last)
    if len(nodes) == 1 and isinstance(last, Compute) and last.values == last.formula.sizes:
        # The formula is already in terms of the dims, and tracing it again would lose the names of its axes.
        return attrs.evolve(own, formula=last.formula, operands=nodes[0].inputs)
    tensors: dict[Value, KernelTensor] = {}
    operands: list[Value] = []
    for node in nodes:
        for value in node.inputs:
            if value not in tensors:
                tensors[value] = operand(len(operands), value.shape, value.dtype)
                operands.append(value)
        (output,) = node.outputs
        assert isinstance(node.op, Constant | FormulaOp)
        if isinstance(node.op, Constant) and node.op.array.data.size != 1:
            found[output] = Definition(f"{name}_constant", constant=node.op)
        else:
            tensors[output] = output_of(node.op, output.tensor_type, [tensors[value] for value in node.inputs])
    index = symbolic_index(result.shape)
    element = tensors[result][tuple(0 if extent == 1 else at for at, extent in zip(index, result.shape))]
    # A kernel may hold several stages, so each check says which call it came from.
    for guard in walk([element]):
        if isinstance(guard, Guard) and "\n  at " not in "".join(guard.pieces):
            guard.pieces = (*guard.pieces[:-1], f"{guard.pieces[-1]}\n  at {made_by.origin}")
    return attrs.evolve(own, formula=Formula.of(index, result.shape, element).pruned(), operands=tuple(operands))


def _nodes_needed(name: str, result: Value, made_by: MadeBy) -> list[Node]:
    """The nodes of a call that `result` is computed from, in order. Each must be a constant or have a formula."""
    needed = {result}
    nodes: list[Node] = []
    for node in reversed(made_by.nodes):
        if node.defines or node.blocks or not needed.isdisjoint(node.outputs):
            if node.defines or not isinstance(node.op, Constant | FormulaOp):
                why = "its sizes depend on the data" if node.defines else "it has no formula for an element"
                hint = "call it in a dv.function, or pass its result to the kernel as a placeholder"
                raise UnsupportedError(f"{name} cannot be a stage: {why}\n  at {made_by.origin}\n  hint: {hint}")
            needed.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]
