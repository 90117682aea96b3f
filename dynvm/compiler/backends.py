"""What differs between targets once a kernel's tensors are known: its schedule, and how it becomes code."""

from typing import Any, TypeAlias

import attrs

from dynvm import cache
from dynvm.bytecode.program import Kernel
from dynvm.cpu import machine_code
from dynvm.cpu.codegen import kernel_module
from dynvm.cpu.target import Target, host
from dynvm.errors import UnsupportedError
from dynvm.gpu.cuda.numba_cuda import to_ptx, with_directives
from dynvm.gpu.cuda.source import check_shared_memory, cuda_source, launch_bounds
from dynvm.gpu.opencl.source import opencl_source
from dynvm.gpu.target import CudaTarget, OpenCLTarget
from dynvm.gpu.writer import launch_of
from dynvm.hybrid.tensors import Tensor
from dynvm.ir import loops
from dynvm.ir.dtypes import int64, pointer_to
from dynvm.ir.loop_text import format_procedure
from dynvm.ir.summing import sum_in_blocks
from dynvm.te.lower import Job, lower, unrolled, whole_job
from dynvm.tuning.gpu.launch import launch
from dynvm.tuning.gpu.rows import lower_rows
from dynvm.tuning.gpu.schedules import default_gpu_schedule
from dynvm.tuning.gpu.streaming import lower_streaming
from dynvm.tuning.schedules import default_schedule

AnyTarget: TypeAlias = Target | CudaTarget | OpenCLTarget
_TARGETS: dict[str, Any] = {"cpu": host, "cuda": CudaTarget, "opencl": OpenCLTarget}
PLACEHOLDER = "dynvm_kernel"  # a procedure's name, until a hash of its code replaces that


def target_named(name: Any) -> AnyTarget:
    if not isinstance(name, str) or name not in _TARGETS:
        known = ", ".join(map(repr, _TARGETS))
        raise UnsupportedError(f"the target {name!r} is not available\n  hint: the targets are {known}")
    return _TARGETS[name]()


def describe(target: AnyTarget) -> tuple[str, Any]:
    """The name of the target, and the machine, as a program records them."""
    if isinstance(target, CudaTarget):
        return "cuda", ("nvptx64", target.architecture, "")
    return ("cpu", attrs.astuple(target)) if isinstance(target, Target) else ("opencl", ("", "OpenCL 1.2", ""))


def lower_formula(tensor: Tensor, output: Tensor, target: AnyTarget) -> loops.Body:
    if isinstance(target, CudaTarget) and (body := lower_rows(tensor, output) or lower_streaming(tensor, output)):
        return body
    return lower_job(*default_job(tensor, output, target), target)


def default_job(tensor: Tensor, output: Tensor, target: AnyTarget) -> tuple[Job, int | None]:
    """The job of filling `output` under the default schedule, and how many threads a GPU's block has for it."""
    nest, threads = (
        (default_schedule(tensor, output), None) if isinstance(target, Target) else default_gpu_schedule(tensor)
    )
    return whole_job(tensor, output, nest), threads


def lower_job(job: Job, threads: int | None, target: AnyTarget) -> loops.Body:
    body = lower(job) if isinstance(target, Target) else launch(lower(job), job.nest, threads)
    body = with_accurate_sums(body, target)
    return unrolled(body) if job.guests or job.nest.of_kind("unroll") else body


def with_accurate_sums(body: loops.Body, target: AnyTarget) -> loops.Body:
    """On a GPU the loops are already those of one thread, which has no lanes."""
    return sum_in_blocks(body, target.lanes if isinstance(target, Target) else 1)


def build_kernel(procedure: loops.Procedure, title: str, target: AnyTarget) -> Kernel:
    """A GPU's kernel takes one more size than the procedure: the number of blocks."""
    buffers = sum(param.dtype.kind == "pointer" for param in procedure.params)
    count, text = len(procedure.params) - buffers, format_procedure(attrs.evolve(procedure, name="kernel"))
    if isinstance(target, Target):
        module, messages = kernel_module(procedure, target)
        symbol = _symbol(module)
        bitcode = machine_code.to_bitcode(module.replace(PLACEHOLDER, symbol))
        code = machine_code.cached_object(bitcode, target)
        return Kernel(symbol, title, buffers, count, tuple(messages), text, code, bitcode)
    shape, params = launch_of(procedure), [*(param.dtype for param in procedure.params), pointer_to(int64), int64]
    source = (cuda_source if isinstance(target, CudaTarget) else opencl_source)(procedure)
    symbol = _symbol(source.text + repr(params))
    named = source.text.replace(PLACEHOLDER, symbol)
    if isinstance(target, CudaTarget):
        check_shared_memory(procedure, title, target)
        code, shown = with_directives(to_ptx(named, symbol, params, target), launch_bounds(shape)), named
    else:
        code, shown = named.encode(), ""
    return Kernel(symbol, title, buffers, count + 1, tuple(source.messages), text, code, b"", shown, shape.threads)


def _symbol(code: str) -> str:
    return f"kernel_{cache.digest(code)[:24]}"
