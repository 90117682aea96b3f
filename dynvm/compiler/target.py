"""What the compiler asks of a target. The targets themselves are in `dynvm.targets`."""

import abc
from collections.abc import Callable, Iterable
from typing import ClassVar, TypeAlias

import attrs

from dynvm.bytecode.program import Kernel
from dynvm.compiler.passes.expansion import expand_grouped_products
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import loops
from dynvm.ir.graph import Function
from dynvm.ir.loop_text import format_procedure
from dynvm.ir.sizes import Size
from dynvm.system import cache
from dynvm.te.lower import Job, unrolled

Pass: TypeAlias = Callable[[Function], Function]

# The name of a procedure until `kernel_symbol` replaces it.
PLACEHOLDER = "dynvm_kernel"


def kernel_symbol(code: str) -> str:
    """A kernel is named after its code, so that equal kernels meet in the cache."""
    return f"kernel_{cache.digest(code)[:24]}"


class Target(abc.ABC):
    """One kind of machine: its passes, its way to lower a kernel, and its code generator.

    A target is a small frozen value, since it is sent to the processes that compile kernels.
    """

    name: ClassVar[str]  # as users give it, and as saved files record it
    # Whether kernels run on the processor and in the memory of the VM. If so, they can allocate scratch of any size.
    is_host: ClassVar[bool]
    # Whether the code generator is so slow that even a small model gains from worker processes.
    compiles_slowly: ClassVar[bool] = False
    # Whether `assemble` has work to do, which another process could take.
    assembles_apart: ClassVar[bool] = False

    @abc.abstractmethod
    def identity(self) -> tuple[str, str, str]:
        """The triple, model and features that a saved file records as its machine."""

    # Passes

    def routing_passes(self) -> list[Pass]:
        """The passes that settle how a mixture of experts runs. They come before counts are separated."""
        return [expand_grouped_products]

    @abc.abstractmethod
    def passes(self) -> list[Pass]:
        """The passes between the shared ones and fusion. They choose kernels, expand composites and fold constants."""

    def launch_passes(self) -> list[Pass]:
        """The passes after fusion, which change how kernels are launched but not what they compute."""
        return []

    # Lowering to loop IR

    @abc.abstractmethod
    def default_job(self, tensor: KernelTensor, output: KernelTensor) -> tuple[Job, int | None]:
        """The job of filling `output` under the default schedule, and how many threads a GPU's block has for it."""

    @abc.abstractmethod
    def place_loops(self, job: Job, threads: int | None) -> loops.Body:
        """The loops of a job, in the form that this target's code generator takes."""

    @abc.abstractmethod
    def with_accurate_sums(self, body: loops.Body) -> loops.Body:
        """`body` with its long sums taken in blocks, as `ir.summing` describes."""

    def lower_job(self, job: Job, threads: int | None) -> loops.Body:
        body = self.with_accurate_sums(self.place_loops(job, threads))
        return unrolled(body) if job.producers or job.nest.of_kind("unroll") else body

    def lower_formula(self, tensor: KernelTensor, output: KernelTensor) -> loops.Body:
        """The statements that store each element of `tensor` in `output`."""
        return self.lower_job(*self.default_job(tensor, output))

    def lower_ragged(self, tensor: KernelTensor, output: KernelTensor, flops: Size) -> loops.Body:
        """`lower_formula` for a kernel that `has_ragged_loops`, whose work of about `flops` they do not show."""
        return self.lower_formula(tensor, output)

    # Code generation

    def grid_size(self, procedure: loops.Procedure) -> Size:
        """How many blocks a launch of `procedure` needs, on a target that launches grids."""
        return 0

    @abc.abstractmethod
    def build_kernel(self, procedure: loops.Procedure, title: str) -> Kernel:
        """Compile a procedure that is named `PLACEHOLDER`, but for what `assemble` does."""

    def assemble(self, kernel: Kernel, is_cold: bool) -> Kernel:
        """Finish what `build_kernel` gave. If it `is_cold`, time to compile matters more than time to run."""
        return kernel

    def toolchain(self) -> str:
        """The versions of what decides a kernel's code, other than dynvm."""
        return ""


def kernel_for(
    procedure: loops.Procedure,
    title: str,
    symbol: str,
    messages: Iterable[tuple[tuple[str, ...], int | None]],
    code: bytes,
) -> Kernel:
    """What an executable keeps of any kernel. A target adds what is particular to it."""
    buffers = sum(param.dtype.kind == "pointer" for param in procedure.params)
    text = format_procedure(attrs.evolve(procedure, name="kernel"))
    return Kernel(symbol, title, buffers, len(procedure.params) - buffers, tuple(messages), text, code, b"")
