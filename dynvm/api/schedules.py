"""From a schedule to text, or to an executable with one kernel for each stage that is not inside another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from dynvm.bytecode.executable import Executable
from dynvm.compiler.pipeline import compile_function
from dynvm.compiler.target import Target
from dynvm.errors import InputError, ScheduleError, ShapeError
from dynvm.frontend.kernels.schedules import Schedule, Stage, refusing
from dynvm.frontend.python.arrays import Array
from dynvm.frontend.python.integers import described
from dynvm.frontend.python.tracing import placed
from dynvm.hybrid import tensors
from dynvm.ir import loops, sizes
from dynvm.ir.dtypes import pointer_to
from dynvm.ir.exprs import Var
from dynvm.ir.graph import Function, TensorType, Value, map_sizes
from dynvm.ir.sizes import Size, Symbol
from dynvm.ops.builder import Builder, Tensor
from dynvm.ops.conditions import between
from dynvm.ops.lowered.kernels import KernelCode, Scheduled
from dynvm.ops.sources import Reshape
from dynvm.system.shielding import shielded
from dynvm.targets.registry import target_named
from dynvm.te.lower import Job
from dynvm.te.lower import lower as lower_loops
from dynvm.te.stages import Plan
from dynvm.te.text import format_loops, stored_at, subscript
from dynvm.vm.device_arrays import DeviceArray
from dynvm.vm.machine import VirtualMachine


class Kernel:
    """A built schedule. Call it with an array for each of its arguments: it fills those that are outputs.

    `executable` can be saved and loaded like any other. It takes the inputs, and returns the outputs.
    """

    def __init__(self, executable: Executable, arguments: list[Stage], machine: VirtualMachine) -> None:
        self.executable, self._machine = executable, machine
        self._states = [stage._state for stage in arguments]

    @placed
    def __call__(self, *arrays: Any) -> None:
        if len(arrays) != len(self._states):
            filled = ", ".join(state.name for state in self._states if state.formula)
            raise InputError(
                f"the kernel takes {len(self._states)} arrays, but was given {len(arrays)}"
                f"\n  hint: pass {', '.join(state.name for state in self._states)}; it writes its result into {filled}"
            )
        outputs = [(state, array) for state, array in zip(self._states, arrays) if state.formula]
        for state, array in outputs:
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise InputError(f"output {state.name!r} must be a NumPy array that can be written to")
            if array.dtype != state.dtype.numpy:
                raise InputError(f"output {state.name!r} is {state.dtype}, but the array for it is {array.dtype}")
        feed = {state.name: array for state, array in zip(self._states, arrays) if not state.formula}
        results = [each.numpy() if isinstance(each, DeviceArray) else each for each in self._machine.run(feed)]
        for (state, array), result in zip(outputs, results):
            if array.shape != result.shape:
                problem = f"output {state.name!r} has shape {list(result.shape)}"
                raise ShapeError(f"{problem}, but the array for it has {list(array.shape)}")
        for (_, array), result in zip(outputs, results):
            np.copyto(array, result)


@placed
def lower(schedule: Schedule, args: Sequence[Array], target: str | None = None) -> str:
    """The loops as text. With a `target`, the schedule must suit it."""
    with refusing("lower the schedule"):
        arguments, plan = _arguments(schedule, args)
        on_gpu = any(plan.use_of(root, "block", "thread", "shared") for root in plan.roots)
        machine = target_named(("cuda" if on_gpu else "cpu") if target is None else target)
        if target is not None:
            _check_target(plan, machine)
        pointers = {stage: Var(state.name, pointer_to(state.dtype)) for stage, state in plan.stages.items()}
        shapes = {stage: subscript(state.shape) for stage, state in plan.stages.items()}
        body: list[loops.Stmt] = []
        for root in plan.roots:
            body += [] if root in arguments else [loops.Allocate(pointers[root], shapes[root])]
            body += lower_loops(_job(plan, root, pointers, machine, whole=True)[0], whole=True)
        constants = [stage for stage in plan.stages if stage._definition.constant]
        return format_loops([(pointers[stage], shapes[stage]) for stage in arguments + constants], tuple(body))


@placed
def build(
    schedule: Schedule,
    args: Sequence[Array],
    target: str = "cpu",
    *,
    device: str | None = None,
    threads: int | None = None,
) -> Kernel:
    """Compile the schedule for inputs of any size. `args` are its placeholders and outputs, in the order of a call.

    `device` and `threads` are those of a `VirtualMachine`.
    """
    machine = target_named(target)
    with shielded(), refusing(f"build for {target}"):
        arguments, plan = _arguments(schedule, args)
        _check_target(plan, machine)
        executable = compile_function(_function(plan, arguments, machine), machine)
    return Kernel(executable, arguments, VirtualMachine(executable, device=device, threads=threads))


def _arguments(schedule: object, args: object) -> tuple[list[Stage], Plan[Stage]]:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"expected a schedule, not {described(schedule)}\n  hint: make one with Schedule(output)")
    if not isinstance(args, (list, tuple)):
        raise ScheduleError(f"the arguments are a list of its placeholders and outputs, not {described(args)}")
    schedule = schedule._taking(args)
    arguments = list(map(schedule._find, args))
    for stage, state in schedule._plan.stages.items():
        if stage in arguments:
            if arguments.count(stage) > 1:
                raise ScheduleError(f"{stage} is in the arguments twice")
            if stage._definition.constant:
                raise ScheduleError(f"{stage} is a constant, so it cannot be an argument")
            if state.is_inlined or state.at:
                where = f"computed inside {state.at.stage}" if state.at else "inlined"
                raise ScheduleError(f"{stage} is {where}, so it is never stored and cannot be an argument")
        elif stage in schedule._outputs:
            hint = "add it to the list: a kernel writes its result into an array that it is given"
            raise ScheduleError(f"the output {stage} is missing from the arguments\n  hint: {hint}")
        elif not state.formula and not stage._definition.constant:
            raise ScheduleError(f"the placeholder {stage} is missing from the arguments")
    return arguments, schedule._plan


def _check_target(plan: Plan[Stage], target: Target) -> None:
    for root in plan.roots:
        state, nest = plan.stages[root], plan.placed[root].nest
        if target.is_host:
            if use := plan.use_of(root, "block", "thread", "shared"):
                raise ScheduleError(f"{use}, which needs a GPU\n  hint: on a CPU, use parallel and local memory")
            continue
        if use := plan.use_of(root, "parallel"):
            raise ScheduleError(f"{use}, which needs a CPU\n  hint: on a GPU, bind loops to blocks and threads")
        is_bound = any(axis.kind in ("block", "thread") for axis in nest.axes)
        if not (is_bound or state.is_automatic or sizes.provably_le(sizes.product(state.shape), 1)):
            raise ScheduleError(
                f"{root} is not scheduled for a GPU: none of its loops is bound, so one thread would compute all of it"
                "\n  hint: bind its loops to blocks and threads, or call auto() on it for the default schedule"
            )
        for member in plan.members(root):
            if plan.stages[member].memory == "shared" and not plan.placed[member].nest.of_kind("thread"):
                raise ScheduleError(f"{member} is in shared memory, but none of its loops is bound to threads")
        plan.check_scratch(root)


def _job(
    plan: Plan[Stage], root: Stage, pointers: dict[Stage, Var], target: Target, whole: bool = False
) -> tuple[Job, int | None]:
    """The job for one kernel, and how many threads its blocks have if that is not for the job to say."""

    def buffers(whole: bool) -> dict[Stage, tensors.KernelTensor]:
        return {stage: stored_at(pointer, plan.stages[stage].shape, whole) for stage, pointer in pointers.items()}

    state, stored = plan.stages[root], buffers(whole)
    if not (state.formula and state.is_automatic):
        return plan.job(root, stored, not target.is_host, whole), None
    flat, shown = (state.formula.element(plan.operands(state, each.get)) for each in (buffers(False), stored))
    job, threads = target.default_job(tensors.KernelTensor(state.shape, state.dtype, flat), stored[root])
    return attrs.evolve(job, value=shown(*job.nest.index)) if whole else job, threads


def _kernel_code(plan: Plan[Stage], root: Stage, target: Target, dims: tuple[Symbol, ...]) -> KernelCode:
    """One kernel. It is lowered with the dims themselves, since its legality may rest on their bounds."""
    stages = [*plan.inputs(root), root]
    pointers = {stage: Var("buffer", pointer_to(plan.stages[stage].dtype.storage)) for stage in stages}
    return KernelCode(tuple(pointers.values()), dims, target.lower_job(*_job(plan, root, pointers, target)))


def _function(plan: Plan[Stage], arguments: list[Stage], target: Target) -> Function:
    builder = Builder()
    params = {stage: _parameter(stage) for stage in arguments if not stage._state.formula}
    values = _dims(plan, params)

    def actual(item: Any) -> Any:
        return map_sizes(item, lambda size: sizes.substitute(size, values))

    with builder.active():
        for symbol, value in values.items():
            inside = between(symbol.lo, value, symbol.hi)
            allowed = f"at least {symbol.lo}" if symbol.hi == sizes.MAX_DIM else f"from {symbol.lo} to {symbol.hi}"
            builder.require(inside, f"the inputs make {symbol} ", value, f", but it must be {allowed}")
        for stage, param in params.items():
            declared, given = stage._state.shape, param.shape
            for size, found in zip(declared, given):
                problem = (f"input {param.name!r} has shape ", given, f", but must have {list(declared)}, which is ")
                builder.require(sizes.equal(actual(size), found), *problem, actual(declared))
    built: dict[Stage, Tensor] = {}
    for stage, state in plan.stages.items():
        made, kind = stage._definition, TensorType(state.dtype, actual(state.shape))
        with builder.active(made.origin):
            for check in made.checks:
                builder.require(actual(check.op.condition), actual(check.op.message))
            if stage in params:
                (built[stage],) = builder.add(Reshape(kind.shape), [Tensor(params[stage])], [kind])
            elif made.constant:
                built[stage] = builder.constant(made.constant.array)
            elif stage in plan.roots:
                title = "+".join(map(str, reversed(plan.members(stage))))
                op = Scheduled(title, _kernel_code(plan, stage, target, tuple(values)), tuple(values.values()), (kind,))
                (built[stage],) = builder.add(op, [built[each] for each in plan.inputs(stage)], [kind])
    outputs = [stage for stage in arguments if stage not in params]
    symbols = tuple(size for param in params.values() for size in param.shape if isinstance(size, Symbol))
    body = builder.block([built[stage] for stage in outputs], tuple(params.values()), symbols)
    return Function(body, tuple(map(str, outputs)))


def _parameter(stage: Stage) -> Value:
    """An input, with a symbol of its own for each size that is not fixed."""
    state = stage._state
    shape = (n if isinstance(n, int) else Symbol(str(n) if isinstance(n, Symbol) else "size") for n in state.shape)
    return Value(TensorType(state.dtype, tuple(shape)), state.name)


def _dims(plan: Plan[Stage], params: dict[Stage, Value]) -> dict[Symbol, Size]:
    """The value of each dim, from the first axis of an input that is a multiple of it plus what is already known."""
    axes = [pair for stage, param in params.items() for pair in zip(stage._state.shape, param.shape)]
    axes.sort(key=lambda pair: not isinstance(pair[0], Symbol))
    values: dict[Symbol, Size] = {}
    for declared, given in axes * len(plan.sizes):
        unknown = [symbol for symbol in sizes.symbols_of([declared]) if symbol not in values]
        if len(unknown) == 1 and (factor := sizes.terms_of(declared).get((unknown[0],))):
            if unknown[0] not in sizes.symbols_of([rest := declared - factor * unknown[0]]):
                values[unknown[0]] = (given - sizes.substitute(rest, values)) // factor
    checks = (check for stage in plan.stages for check in stage._definition.checks)
    needed = plan.sizes | sizes.symbols_of(
        n for check in checks for n in (check.op.condition, *check.op.message.values)
    )
    if missing := sorted(symbol.name for symbol in needed if symbol not in values):
        hint = "pass a placeholder that has it in its shape, even one that is never read"
        raise ScheduleError(f"the dim {missing[0]} cannot be told from the shapes of the inputs\n  hint: {hint}")
    return values
