"""Turns fused blocks into machine code. Blocks that differ only in the names of their sizes share one kernel."""

from __future__ import annotations

import functools
from typing import Any

import attrs

from dynvm.bytecode.program import Kernel, Work
from dynvm.compiler.backends import PLACEHOLDER, AnyTarget, build_kernel, lower_formula
from dynvm.compiler.scratch import scratch_of
from dynvm.cpu.target import Target
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.tensors import Tensor, buffer
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import pointer_to
from dynvm.ir.exprs import Const, Expr, Var, var_of
from dynvm.ir.graph import Block, Constant, TensorType, Value, map_sizes
from dynvm.ir.loop_verifier import verify_procedure
from dynvm.ir.sizes import Shape, SizeExpr, Symbol
from dynvm.ops.indexing import Gather
from dynvm.ops.views import Concat, Window
from dynvm.te.compute import compute


@attrs.frozen
class _Step:
    op: Any
    inputs: tuple[int, ...]  # positions among the parameters and the outputs of earlier steps
    outputs: tuple[TensorType, ...]


@attrs.frozen
class _Recipe:
    """A fused block, with each atom of its sizes replaced by a parameter. Equal recipes make equal kernels."""

    params: tuple[TensorType, ...]
    steps: tuple[_Step, ...]
    sizes: tuple[Symbol, ...]


class KernelTable:
    def __init__(self, target: AnyTarget) -> None:
        self.target = target
        self.kernels: list[Kernel] = []
        self._numbers: dict[_Recipe, tuple[int, Shape]] = {}
        self._parameter = functools.cache(_parameter)

    def add(self, block: Block) -> tuple[int, Shape]:
        """The number of the kernel for `block`, and the sizes to pass it."""
        atoms: dict[SizeExpr, Symbol] = {}

        def parameter(atom: SizeExpr) -> Symbol:
            return atoms.setdefault(atom, self._parameter(len(atoms), atom.lo >= 0))

        def abstract(item: Any) -> Any:
            return map_sizes(item, lambda size: sizes.map_atoms(size, parameter))

        positions: dict[Value, int] = {param: position for position, param in enumerate(block.params)}
        params, steps = abstract(tuple(param.type for param in block.params)), []
        for node in block.nodes:
            inputs = tuple(positions[value] for value in node.inputs)
            steps.append(_Step(abstract(node.op), inputs, abstract(tuple(value.type for value in node.outputs))))
            for output in node.outputs:
                positions[output] = len(positions)
        recipe = _Recipe(params, tuple(steps), tuple(atoms.values()))
        if recipe not in self._numbers:
            kernel, derived = _compile(recipe, self.target)
            self._numbers[recipe] = len(self.kernels), derived
            self.kernels.append(kernel)
        number, derived = self._numbers[recipe]
        actual = dict(zip(atoms.values(), atoms))
        return number, (*atoms, *(sizes.substitute(size, actual) for size in derived))


def _parameter(position: int, natural: bool) -> Symbol:
    return Symbol(f"n{position}", 0 if natural else -(1 << 63), (1 << 63) - 1)


def _compile(recipe: _Recipe, target: AnyTarget) -> tuple[Kernel, Shape]:
    procedure = _procedure(recipe, target)
    verify_procedure(procedure)
    titles = [step.op.title for step in recipe.steps if step.inputs] or [recipe.steps[-1].op.title]
    title = "+".join(titles if len(titles) <= 6 else [*titles[:3], "...", *titles[-2:]])
    kernel, derived = build_kernel(procedure, title, target)
    scratch = () if kernel.source else scratch_of(procedure, recipe.sizes)  # a GPU's is not in its memory
    return attrs.evolve(kernel, work=attrs.evolve(_work(recipe), scratch=scratch)), derived


def _work(recipe: _Recipe) -> Work:
    """Each buffer counts as moved once, but for the data of a gather, which counts as what is picked from it."""
    types, results = (
        [*recipe.params, *(kind for step in recipe.steps for kind in step.outputs)],
        recipe.steps[-1].outputs,
    )
    steps = [step for step in recipe.steps if not isinstance(step.op, Constant)]
    flops = sum(step.op.flops(step.outputs[0], *(types[at] for at in step.inputs)) for step in steps)
    picked = {step.inputs[0]: step.outputs[0] for step in steps if isinstance(step.op, Gather | Window)}
    moved = sum(picked.get(at, kind).nbytes for at, kind in enumerate(recipe.params)) + sum(k.nbytes for k in results)
    shapes = tuple(tuple(map(sizes.format_size, kind.shape)) for kind in (*recipe.params, *results))
    return Work(shapes, len(results), sizes.format_size(flops), sizes.format_size(moved))


def _procedure(recipe: _Recipe, target: AnyTarget) -> loops.Procedure:
    results = recipe.steps[-1].outputs
    sources = [Var(f"in{position}", pointer_to(kind.dtype)) for position, kind in enumerate(recipe.params)]
    targets = [Var(f"out{position}", pointer_to(kind.dtype)) for position, kind in enumerate(results)]
    inputs = [buffer(pointer, kind.shape, writable=False) for pointer, kind in zip(sources, recipe.params)]
    outputs = [buffer(pointer, kind.shape) for pointer, kind in zip(targets, results)]
    scripted = next((step for step in recipe.steps if not _is_formula(step)), None)

    def formulas(given: Expr | None = None) -> list[Tensor]:
        """Every value of the block, with `given` standing for the element that the scripted step has computed."""
        values = list(inputs)
        for number, step in enumerate(recipe.steps):
            out = step.outputs[0]
            if step is scripted:
                element = _always(given)
            elif isinstance(step.op, Constant):
                element = _always(Const(step.op.array.data.item(), out.dtype))
            else:
                element = step.op.compute(out, *(values[position] for position in step.inputs))
            values.append(compute(out.shape, out.dtype, element, number))
        return values

    values = formulas()
    if scripted is None and isinstance(last := recipe.steps[-1].op, Concat) and isinstance(target, Target):
        parts = [values[position] for position in recipe.steps[-1].inputs]
        pairs = zip(
            parts, last.slots(outputs[0], parts)
        )  # loops for each part, which then need not ask whose turn it is
        body = tuple(stmt for part, slot in pairs for stmt in lower_formula(part, slot, target))
    elif scripted is None:
        body = lower_formula(values[-1], outputs[0], target)
    elif hasattr(scripted.op, "statements"):
        body = scripted.op.statements([*(sources[position] for position in scripted.inputs), *targets])
    else:
        if scripted is not recipe.steps[-1]:
            (stored,), (own,) = outputs, scripted.outputs
            outputs = [Tensor(own.shape, own.dtype, None, lambda at, value: stored.store(at, formulas(value)[-1][at]))]
        body = lower_script(scripted.op.kernel, *(values[position] for position in scripted.inputs), *outputs)
    return loops.Procedure(PLACEHOLDER, (*sources, *targets, *map(var_of, recipe.sizes)), body)


def _is_formula(step: _Step) -> bool:
    return isinstance(step.op, Constant) or hasattr(step.op, "compute")


def _always(value: Expr | None) -> Any:
    return lambda *index: value
