"""Turns one fused block, with parameters for its sizes, into loop IR."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

import attrs

from dynvm.bytecode.program import Work
from dynvm.compiler.lowering.scratch import scratch_of
from dynvm.compiler.target import PLACEHOLDER, Target
from dynvm.hybrid.tensors import KernelTensor, buffer
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import int64, pointer_to
from dynvm.ir.exprs import Expr, Var, var_of
from dynvm.ir.graph import Constant, Node, TensorType
from dynvm.ir.sizes import Shape, Size, Symbol
from dynvm.ops.formulas import output_of
from dynvm.ops.growing import Overwrite
from dynvm.ops.indexing import Gather
from dynvm.ops.primitive import FormulaOp, LoweredOp, Primitive, ScriptOp
from dynvm.ops.views import Concat, Window
from dynvm.te.compute import compute

_BRIEF_WORK = 1 << 20  # operations and elements
# A script takes much longer to compile than a formula's step does, and the more operands it has the longer it is.
_STEPS_PER_OPERAND = 20


@attrs.frozen
class Step:
    op: Primitive | Constant
    inputs: tuple[int, ...]  # positions among the parameters and the outputs of earlier steps
    outputs: tuple[TensorType, ...]


@attrs.frozen
class KernelSpec:
    """A fused block, with each atom of its sizes replaced by a parameter. Equal specs make equal kernels."""

    params: tuple[TensorType, ...]
    steps: tuple[Step, ...]
    sizes: tuple[Symbol, ...]


class SizeParameter(Symbol):
    """The size argument of a kernel at `position`. Get one from `parameter`, so that all kernels share it."""

    __slots__ = ("position",)

    def __init__(self, position: int, natural: bool) -> None:
        super().__init__(f"n{position}", 0 if natural else int64.lowest, int64.highest)
        self.position = position


_parameters: dict[tuple[int, bool], SizeParameter] = {}
_lock = threading.Lock()


def parameter(position: int, natural: bool) -> SizeParameter:
    """They are made in order, which decides the order of terms, and so the code, alike in every process."""
    with _lock:
        while (position, natural) not in _parameters:
            following = len(_parameters) // 2
            for is_natural in False, True:
                _parameters[following, is_natural] = SizeParameter(following, is_natural)
    return _parameters[position, natural]


def kernel_title(steps: Sequence[Step | Node]) -> str:
    titles = [step.op.title for step in steps if step.inputs] or [steps[-1].op.title]
    if len(titles) > 6:  # A title must fit a column of a profile.
        titles = [*titles[:3], "...", *titles[-2:]]
    return "+".join(titles)


def work_of(spec: KernelSpec, on_host: loops.Procedure | None, shown: Mapping[Symbol, Size]) -> Work:
    """Each buffer counts as moved once, but for the data of a gather, which counts as what is picked from it.
    An overwrite counts as moving only its rows.

    `shown` gives the spec's sizes in terms of the kernel's arguments. Only the host's kernels allocate scratch.
    """

    def text(size: Size) -> str:
        return sizes.format_size(size if on_host else sizes.substitute(size, shown))

    types = [*spec.params, *(kind for step in spec.steps for kind in step.outputs)]
    results = spec.steps[-1].outputs
    buffers = (*spec.params, *results)
    picked = {step.inputs[0]: step.outputs[0] for step in spec.steps if isinstance(step.op, Gather | Window)}
    moved = sum(picked.get(at, kind).nbytes for at, kind in enumerate(spec.params)) + sum(k.nbytes for k in results)
    if isinstance(spec.steps[-1].op, Overwrite):
        moved = 2 * types[spec.steps[-1].inputs[1]].nbytes
    shapes = tuple(tuple(map(text, kind.shape)) for kind in buffers)
    dtypes = tuple(kind.dtype.name for kind in buffers)
    scratch = scratch_of(on_host, spec.sizes) if on_host else ()
    return Work(shapes, dtypes, len(results), text(_flops(spec)), text(moved), scratch)


def _flops(spec: KernelSpec) -> Size:
    types = [*spec.params, *(kind for step in spec.steps for kind in step.outputs)]
    flops: Size = 0
    for step in spec.steps:
        if isinstance(step.op, Primitive):
            flops += step.op.flops(step.outputs[0], *(types[at] for at in step.inputs))
    return flops


def is_brief(spec: KernelSpec) -> bool:
    """Whether even unoptimised code does its work in a few milliseconds."""
    work = _flops(spec) + sum(kind.size for kind in (*spec.params, *spec.steps[-1].outputs))
    return sizes.provably_le(work, _BRIEF_WORK)


def lowering_cost(spec: KernelSpec) -> int:
    """A rough measure of the time to compile it, by which kernels are ranked."""
    operands = max(len(step.inputs) if isinstance(step.op, ScriptOp | LoweredOp) else 0 for step in spec.steps)
    return _STEPS_PER_OPERAND * operands + len(spec.steps)


def _as_stored(spec: KernelSpec) -> KernelSpec:
    """`spec` with the bits of each narrow dtype in its place."""

    def stored(kinds: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
        return tuple(TensorType(kind.dtype.storage, kind.shape) for kind in kinds)

    steps = tuple(attrs.evolve(step, outputs=stored(step.outputs)) for step in spec.steps)
    return KernelSpec(stored(spec.params), steps, spec.sizes)


def procedure_of(spec: KernelSpec, target: Target) -> loops.Procedure:
    spec = _as_stored(spec)
    results = spec.steps[-1].outputs
    sources = [Var(f"in{position}", pointer_to(kind.dtype)) for position, kind in enumerate(spec.params)]
    targets = [Var(f"out{position}", pointer_to(kind.dtype)) for position, kind in enumerate(results)]
    inputs = [buffer(pointer, kind.shape, writable=False) for pointer, kind in zip(sources, spec.params)]
    outputs = [buffer(pointer, kind.shape) for pointer, kind in zip(targets, results)]
    irregular = next((step for step in spec.steps if not isinstance(step.op, Constant | FormulaOp)), None)
    values = _values(spec, inputs)
    last = spec.steps[-1]
    is_ragged = any(isinstance(step.op, Primitive) and step.op.has_ragged_loops for step in spec.steps)
    if irregular is None and isinstance(last.op, Concat) and target.is_host:
        parts = [values[position] for position in last.inputs]
        # Each part gets loops of its own, which then need not ask whose turn it is.
        pairs = zip(parts, last.op.slots(outputs[0], parts))
        body = tuple(stmt for part, slot in pairs for stmt in target.lower_formula(part, slot))
    elif irregular is None and isinstance(last.op, Overwrite):
        rows = values[last.inputs[1]]
        body = target.lower_formula(rows, last.op.slot(outputs[0], rows))
    elif irregular is None and is_ragged:
        body = target.lower_ragged(values[-1], outputs[0], _flops(spec))
    elif irregular is None:
        body = target.lower_formula(values[-1], outputs[0])
    elif isinstance(irregular.op, LoweredOp):
        body = irregular.op.statements([*(sources[position] for position in irregular.inputs), *targets])
        if irregular.op.sums_in_blocks:
            body = target.with_accurate_sums(body)
    else:
        assert isinstance(irregular.op, ScriptOp)
        if irregular is not last:
            outputs = [_through_epilogue(spec, irregular, inputs, *outputs)]
        operands = [values[position] for position in irregular.inputs]
        body = target.with_accurate_sums(irregular.op.lower(*operands, *outputs))
    return loops.Procedure(PLACEHOLDER, (*sources, *targets, *map(var_of, spec.sizes)), body)


def _values(spec: KernelSpec, inputs: list[KernelTensor], computed: Expr | None = None) -> list[KernelTensor]:
    """The inputs, and the first output of each step. `computed` stands for the element of an irregular step."""
    values = list(inputs)
    for number, step in enumerate(spec.steps):
        out = step.outputs[0]
        if isinstance(step.op, Constant | FormulaOp):
            values.append(output_of(step.op, out, [values[position] for position in step.inputs], number))
        elif computed is None:
            values.append(KernelTensor(out.shape, out.dtype, None))
        else:
            values.append(compute(out.shape, out.dtype, lambda *index: computed, number))
    return values


def _through_epilogue(spec: KernelSpec, step: Step, inputs: list[KernelTensor], output: KernelTensor) -> KernelTensor:
    """The tensor for `step` to write, which passes each element through the later steps on its way to `output`."""

    def write(index: Shape, value: Expr) -> loops.Stmt:
        return output.store(index, _values(spec, inputs, value)[-1][index])

    (kind,) = step.outputs
    return KernelTensor(kind.shape, kind.dtype, None, write)
