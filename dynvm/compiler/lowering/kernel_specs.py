"""Turns one fused block, with parameters for its sizes, into loop IR."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from dynvm.bytecode.program import Work
from dynvm.compiler.lowering.scratch import scratch_of
from dynvm.compiler.target import PLACEHOLDER, Target
from dynvm.hybrid.lowering import lower_script
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import pointer_to
from dynvm.ir.exprs import Const, Expr, Var, var_of
from dynvm.ir.graph import Constant, Node, TensorType
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.indexing import Gather
from dynvm.ops.primitive import FormulaOp, LoweredOp
from dynvm.ops.views import Concat, Window
from dynvm.te.compute import compute

_parameters: list[list[Symbol]] = []
_lock = threading.Lock()


@attrs.frozen
class Step:
    op: Any
    inputs: tuple[int, ...]  # positions among the parameters and the outputs of earlier steps
    outputs: tuple[TensorType, ...]


@attrs.frozen
class KernelSpec:
    """A fused block, with each atom of its sizes replaced by a parameter. Equal recipes make equal kernels."""

    params: tuple[TensorType, ...]
    steps: tuple[Step, ...]
    sizes: tuple[Symbol, ...]


def parameter(position: int, natural: bool) -> Symbol:
    """They are made in order, which decides the order of terms, and so the code, alike in every process."""
    with _lock:
        while len(_parameters) <= position:
            _parameters.append([Symbol(f"n{len(_parameters)}", lo, (1 << 63) - 1) for lo in (-1 << 63, 0)])
    return _parameters[position][natural]


def kernel_title(steps: Sequence[Step | Node]) -> str:
    titles = [step.op.title for step in steps if step.inputs] or [steps[-1].op.title]
    return "+".join(titles if len(titles) <= 6 else [*titles[:3], "...", *titles[-2:]])


def work_of(recipe: KernelSpec, on_host: loops.Procedure | None, shown: Mapping[Symbol, Size]) -> Work:
    """Each buffer counts as moved once, but for the data of a gather, which counts as what is picked from it.

    `shown` gives the recipe's sizes in terms of the kernel's arguments. Only the host's kernels allocate scratch.
    """

    def text(size: Size) -> str:
        return sizes.format_size(size if on_host else sizes.substitute(size, shown))

    types = [*recipe.params, *(kind for step in recipe.steps for kind in step.outputs)]
    results = recipe.steps[-1].outputs
    buffers = (*recipe.params, *results)
    steps = [step for step in recipe.steps if not isinstance(step.op, Constant)]
    flops = sum(step.op.flops(step.outputs[0], *(types[at] for at in step.inputs)) for step in steps)
    picked = {step.inputs[0]: step.outputs[0] for step in steps if isinstance(step.op, Gather | Window)}
    moved = sum(picked.get(at, kind).nbytes for at, kind in enumerate(recipe.params)) + sum(k.nbytes for k in results)
    shapes = tuple(tuple(map(text, kind.shape)) for kind in buffers)
    dtypes = tuple(kind.dtype.name for kind in buffers)
    scratch = scratch_of(on_host, recipe.sizes) if on_host else ()
    return Work(shapes, dtypes, len(results), text(flops), text(moved), scratch)


def _as_stored(recipe: KernelSpec) -> KernelSpec:
    """`recipe` with the bits of each narrow dtype in its place."""

    def stored(kinds: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
        return tuple(TensorType(kind.dtype.storage, kind.shape) for kind in kinds)

    steps = tuple(attrs.evolve(step, outputs=stored(step.outputs)) for step in recipe.steps)
    return KernelSpec(stored(recipe.params), steps, recipe.sizes)


def procedure_of(recipe: KernelSpec, target: Target) -> loops.Procedure:
    recipe = _as_stored(recipe)
    results = recipe.steps[-1].outputs
    sources = [Var(f"in{position}", pointer_to(kind.dtype)) for position, kind in enumerate(recipe.params)]
    targets = [Var(f"out{position}", pointer_to(kind.dtype)) for position, kind in enumerate(results)]
    inputs = [buffer(pointer, kind.shape, writable=False) for pointer, kind in zip(sources, recipe.params)]
    outputs = [buffer(pointer, kind.shape) for pointer, kind in zip(targets, results)]
    scripted = next((step for step in recipe.steps if not _is_formula(step)), None)

    def formulas(given: Expr | None = None) -> list[KernelTensor]:
        """Every value of the block, with `given` standing for the element that the scripted step has computed."""
        values = list(inputs)
        for number, step in enumerate(recipe.steps):
            out = step.outputs[0]
            if step is scripted:
                element = _always(given)
            elif isinstance(step.op, Constant):
                element = _always(Const(step.op.array.data.view(out.dtype.numpy).item(), out.dtype))
            else:
                element = step.op.compute(out, *(values[position] for position in step.inputs))
            values.append(compute(out.shape, out.dtype, element, number))
        return values

    values = formulas()
    if scripted is None and isinstance(last := recipe.steps[-1].op, Concat) and target.is_host:
        parts = [values[position] for position in recipe.steps[-1].inputs]
        # Each part gets loops of its own, which then need not ask whose turn it is.
        pairs = zip(parts, last.slots(outputs[0], parts))
        body = tuple(stmt for part, slot in pairs for stmt in target.lower_formula(part, slot))
    elif scripted is None:
        body = target.lower_formula(values[-1], outputs[0])
    elif isinstance(scripted.op, LoweredOp):
        body = scripted.op.statements([*(sources[position] for position in scripted.inputs), *targets])
    else:
        if scripted is not recipe.steps[-1]:
            (stored,), (own,) = outputs, scripted.outputs
            outputs = [
                KernelTensor(own.shape, own.dtype, None, lambda at, value: stored.store(at, formulas(value)[-1][at]))
            ]
        body = lower_script(scripted.op.kernel, *(values[position] for position in scripted.inputs), *outputs)
        body = target.with_accurate_sums(body)
    return loops.Procedure(PLACEHOLDER, (*sources, *targets, *map(var_of, recipe.sizes)), body)


def _is_formula(step: Step) -> bool:
    return isinstance(step.op, Constant | FormulaOp)


def _always(value: Expr | None) -> Any:
    return lambda *index: value
