"""Finds the stages behind arrays that were made outside any model: one for each call, whatever nodes it built."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs

from dynvm.errors import ScheduleError, UnsupportedError
from dynvm.frontend.kernels.formulas import name_of
from dynvm.frontend.python.arrays import Array
from dynvm.frontend.python.tracing import MadeBy
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.exprs import Const, Guard, walk
from dynvm.ir.graph import Check, Constant, Node, Value
from dynvm.ir.sizes import Symbol
from dynvm.ops.formulas import Compute
from dynvm.ops.primitive import FormulaOp
from dynvm.te.compute import compute
from dynvm.te.formula import Formula, operand


@attrs.frozen
class Definition:
    """A placeholder, a `constant`, or a formula of other values, which is valid once `checks` have passed."""

    name: str
    formula: Formula | None = None
    operands: tuple[Value, ...] = ()
    constant: Constant | None = None
    checks: tuple[Node, ...] = ()
    origin: str = ""


def definitions(outputs: Iterable[Array]) -> dict[Value, Definition]:
    """All that `outputs` are computed from, operands first."""
    found: dict[Value, Definition] = {}
    pending = [(array, False) for array in reversed(list(outputs))]
    while pending:
        array, is_ready = pending.pop()
        value, made_by = array.tensor.value, array.made_by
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
    needed, nodes = {result}, list[Node]()
    for node in reversed(made_by.nodes):
        if node.defines or node.blocks or not needed.isdisjoint(node.outputs):
            if node.defines or not isinstance(node.op, Constant | FormulaOp):
                why = "its sizes depend on the data" if node.defines else "it has no formula for an element"
                hint = "call it in a dv.function, or pass its result to the kernel as a placeholder"
                raise UnsupportedError(f"{name} cannot be a stage: {why}\n  at {made_by.origin}\n  hint: {hint}")
            needed.update(node.inputs)
            nodes.insert(0, node)
    checks = tuple(node for node in made_by.nodes if isinstance(node.op, Check))
    own = Definition(name, checks=checks, origin=made_by.origin)
    if isinstance(op := nodes[-1].op, Constant):
        return attrs.evolve(own, constant=op)
    if isinstance(op, Compute) and len(nodes) == 1:
        return attrs.evolve(own, formula=op.formula, operands=nodes[0].inputs)
    tensors: dict[Value, KernelTensor] = {}
    operands: list[Value] = []
    for node in nodes:
        for value in node.inputs:
            if value not in tensors:
                tensors[value] = operand(len(operands), value.shape, value.dtype)
                operands.append(value)
        (output,), element = node.outputs, Any
        if not isinstance(node.op, Constant):
            element = node.op.compute(output.type, *(tensors[value] for value in node.inputs))
        elif node.op.array.data.size == 1:
            element = _always(Const(node.op.array.data.item(), output.dtype))
        else:
            found[output] = Definition(f"{name}_constant", constant=node.op)
            continue
        tensors[output] = compute(output.shape, output.dtype, element)
    shape = result.shape
    index = tuple(Symbol(f"i{axis}", upper=extent - 1) for axis, extent in enumerate(shape))
    element = tensors[result][tuple(0 if extent == 1 else at for at, extent in zip(index, shape))]
    for guard in walk([element]):
        if isinstance(guard, Guard) and "\n  at " not in "".join(guard.pieces):  # a kernel may hold several stages
            guard.pieces = (*guard.pieces[:-1], f"{guard.pieces[-1]}\n  at {made_by.origin}")
    return attrs.evolve(own, formula=Formula.of(index, shape, element).pruned(), operands=tuple(operands))


def _always(value: Const) -> Any:
    return lambda *index: value
