"""NVIDIA's GPUs as a target."""

import functools

import attrs

from dynvm.bytecode.program import Kernel
from dynvm.compiler.passes.expansion import expand_composites
from dynvm.compiler.passes.selection import select_patterns
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from dynvm.compiler.target import Pass
from dynvm.gpu.cuda.numba_cuda import to_ptx, toolchain, with_directives
from dynvm.gpu.cuda.source import check_shared_memory, cuda_source, launch_bounds
from dynvm.gpu.machines import CudaGpu
from dynvm.gpu.writer import Source, launch_of
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import loops
from dynvm.ir.dtypes import DType
from dynvm.ir.graph import Node
from dynvm.ops.narrow import Decode, Encode
from dynvm.targets.cpu.target import evaluate_on_host
from dynvm.targets.cuda import narrow
from dynvm.targets.cuda.attention.choosing import fits_kernel, select_attention
from dynvm.targets.cuda.launching.blas import offer_products_to_blas
from dynvm.targets.cuda.launching.counts import keep_counts_on_device
from dynvm.targets.cuda.launching.grouping import group_launches
from dynvm.targets.cuda.products.choosing import CudaProductSelector
from dynvm.targets.cuda.products.integer_conv import fold_weight_zero_points, may_take_tensor_cores, select_byte_conv
from dynvm.targets.cuda.rounding import round_operands
from dynvm.targets.cuda.rows import lower_rows
from dynvm.targets.cuda.streaming import lower_streaming
from dynvm.targets.gpu.target import GPU_RULES, GpuTarget


def _has_kernel(node: Node) -> bool:
    """Whether a pattern may take this big operator."""
    return fits_kernel(node) or may_take_tensor_cores(node)


@attrs.frozen
class CudaTarget(GpuTarget):
    machine: CudaGpu = attrs.Factory(CudaGpu)

    name = "cuda"
    compiles_slowly = True  # Numba takes the time.
    rules = GPU_RULES | {Decode: narrow.tune_decode, Encode: narrow.tune_encode}
    product_selector = CudaProductSelector

    def identity(self) -> tuple[str, str, str]:
        return "nvptx64", self.machine.architecture, ""

    def early_passes(self) -> list[Pass]:
        return [
            functools.partial(round_operands, machine=self.machine),
            functools.partial(expand_composites, keeps=_has_kernel),
            functools.partial(fold_weight_zero_points, run=evaluate_on_host),
            eliminate_common_subexpressions,
            remove_dead_code,
            functools.partial(select_patterns, patterns=[select_attention, select_byte_conv], machine=self.machine),
            remove_dead_code,
            expand_composites,
        ]

    def launch_passes(self) -> list[Pass]:
        return [keep_counts_on_device, group_launches, offer_products_to_blas]

    def lower_formula(self, tensor: KernelTensor, output: KernelTensor) -> loops.Body:
        """The default schedule is for the formulas that suit neither of the kernels with wide accesses."""
        return lower_rows(tensor, output) or lower_streaming(tensor, output) or super().lower_formula(tensor, output)

    def toolchain(self) -> str:
        return toolchain()

    def write_source(self, procedure: loops.Procedure) -> Source:
        return cuda_source(procedure)

    def compile_source(self, kernel: Kernel, procedure: loops.Procedure, params: list[DType]) -> Kernel:
        check_shared_memory(procedure, kernel.title, self.machine)
        source = kernel.machine_code.decode()
        ptx = to_ptx(source, kernel.symbol, params, self.machine)
        return kernel.replace(machine_code=with_directives(ptx, launch_bounds(launch_of(procedure))), source=source)
