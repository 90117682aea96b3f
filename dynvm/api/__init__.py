"""`compile`, `explain`, `bench` and `profile`. Their work is imported when they are called, to keep loading light."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dynvm.bytecode.executable import Executable
from dynvm.errors import InputError
from dynvm.system.collector import collecting_seldom
from dynvm.system.shielding import shielded
from dynvm.vm import runtime

if TYPE_CHECKING:
    from dynvm.explaining.explanation import Explanation
    from dynvm.profiling.report import Profile
    from dynvm.profiling.timing import Timing
    from dynvm.vm.machine import VirtualMachine

_PATIENCE = 2.0  # seconds before a compile shows its progress


def compile(
    model: object,
    target: str = "cpu",
    *,
    cpu: str | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    operators: Mapping[str, type] | None = None,
    checked: bool = True,
    state: Mapping[str, str] | None = None,
) -> Executable:
    """Compile a model for inputs of any size.

    It is ONNX, as a path, bytes or an `onnx.ModelProto`; a `torch.export.ExportedProgram`, or the path of a `.pt2`;
    or a `dynvm.lang.function`, or a list or dict of those.
    `cpu` names the processor to tune for, such as "x86-64-v3", if that is not this one.
    `dims` pins or bounds the sizes of inputs by their names, as in {"batch": 1, "length": (1, 512)}.
    `operators` gives the custom operator for each "domain.OpType".
    `checked=False` trusts the indices in their kernels, where a wrong one can then corrupt memory.
    `state` gives, for each input that a stream is to keep from call to call, the output that feeds it. A `*`
    stands for the same text in both names, as in {"past_key_values.*": "present.*"}.
    """
    with shielded():
        from dynvm.compiler import progress
        from dynvm.compiler.lowering.head_start import worker_started_for

        # The runtime is built beside the imports too, which take about as long.
        with progress.shown(_PATIENCE), collecting_seldom(), runtime.built_meanwhile(), worker_started_for(model):
            from dynvm.compiler.pipeline import compile_module
            from dynvm.frontend.models import import_model
            from dynvm.frontend.states import with_state
            from dynvm.targets.registry import target_named

            machine = target_named(target, cpu)
            module, records = import_model(model, dims, operators, checked)
            return Executable(compile_module(with_state(module, state), machine), records)


@shielded()
def explain(
    executable: Executable,
    feed: Mapping[str, object] | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    entry: str | None = None,
    threads: int | None = None,
) -> "Explanation":
    """An entry's shapes, what its inputs must satisfy, what is left to check, and its memory. Nothing is run.

    The memory is for inputs like those of `feed`, or that have the named `sizes`, on that many `threads`.
    """
    from dynvm.explaining.explanation import explain_entry

    if not isinstance(executable, Executable):
        raise InputError(f"expected what dynvm.compile or dynvm.load gives, not {type(executable).__name__}")
    return explain_entry(executable, entry, sizes, feed, threads)


def bench(vm: "VirtualMachine", feed: Mapping[str, object], *, seconds: float = 1.0) -> "Timing":
    """Time `vm.run(feed)`, again and again for about that many `seconds`."""
    from dynvm.profiling.timing import time_runs

    return time_runs(vm, feed, seconds)


def profile(vm: "VirtualMachine", feed: Mapping[str, object], *, seconds: float = 1.0) -> "Profile":
    """Time each kernel of `vm.run(feed)`, as medians over about that many `seconds`. On a GPU, each is waited for."""
    from dynvm.profiling.profiler import profile_runs

    return profile_runs(vm, feed, seconds)
