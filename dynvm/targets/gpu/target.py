"""What every GPU target has in common."""

import abc
import functools
from collections.abc import Mapping
from typing import ClassVar

import attrs

from dynvm.bytecode.program import Kernel
from dynvm.compiler.passes.expansion import expand_composites
from dynvm.compiler.passes.folding import fold_constants
from dynvm.compiler.passes.layers import merge_layers, reshape_before_layers
from dynvm.compiler.passes.reads import gather_reads
from dynvm.compiler.passes.selection import Rule, select_kernels
from dynvm.compiler.passes.simplify import eliminate_common_subexpressions, remove_dead_code
from dynvm.compiler.target import PLACEHOLDER, Pass, Target, kernel_for, kernel_symbol
from dynvm.gpu.machines import Gpu
from dynvm.gpu.writer import Source, launch_of
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, loops
from dynvm.ir.dtypes import DType, int64, pointer_to
from dynvm.ir.graph import Operator
from dynvm.ir.sizes import Size
from dynvm.ir.summing import sum_in_blocks
from dynvm.ops.compaction import FillIndices, MarkNonzero
from dynvm.ops.detection import NonMaxSuppression
from dynvm.ops.indexing import ScatterAlong, ScatterND
from dynvm.ops.lowered.kernels import LoopKernel
from dynvm.ops.reductions import Reduce
from dynvm.ops.running import CumProd, CumSum
from dynvm.ops.sorting import TopK
from dynvm.ops.unique import OrderRows
from dynvm.ops.views import Concat
from dynvm.targets.cpu.target import evaluate_on_host
from dynvm.targets.gpu import compaction, concat, detection, reductions, scan, scatter, top_k
from dynvm.targets.gpu.launch import launch
from dynvm.targets.gpu.mapping.phases import map_to_launches
from dynvm.targets.gpu.mapping.scripts import lower_scripts
from dynvm.targets.gpu.products.choosing import ProductSelector, select_products
from dynvm.targets.gpu.schedules import default_gpu_schedule
from dynvm.te.lower import Job, lower, whole_job

GPU_RULES: dict[type[Operator], Rule[Gpu]] = {
    Reduce: reductions.tune_reduce,
    Concat: concat.tune_concat,
    LoopKernel: map_to_launches,
    MarkNonzero: compaction.tune_mark,
    FillIndices: compaction.tune_fill,
    CumSum: scan.tune_cumsum,
    CumProd: scan.tune_cumprod,
    TopK: top_k.tune_top_k,
    OrderRows: top_k.tune_order_rows,
    NonMaxSuppression: detection.tune_suppression,
    ScatterND: scatter.tune_scatter,
    ScatterAlong: scatter.tune_scatter,
}


@attrs.frozen
class GpuTarget(Target):
    machine: Gpu

    is_host = False
    rules: ClassVar[Mapping[type[Operator], Rule[Gpu]]] = GPU_RULES
    product_selector: ClassVar[type[ProductSelector]] = ProductSelector

    def passes(self) -> list[Pass]:
        """Folding runs on the host, which cannot run a GPU's operators, so most of those are chosen after it."""
        return [
            functools.partial(lower_scripts, tuned=self.rules),
            # Scalars come first, so that patterns see their factors.
            functools.partial(fold_constants, run=evaluate_on_host, most=1),
            *self.early_passes(),
            eliminate_common_subexpressions,
            remove_dead_code,
            # Products come before the weights are folded, so that those are laid out for them and stay narrow.
            functools.partial(select_products, machine=self.machine, selector=self.product_selector),
            remove_dead_code,
            merge_layers,
            reshape_before_layers,
            functools.partial(fold_constants, run=evaluate_on_host),
            functools.partial(select_kernels, rules=self.rules, machine=self.machine),
            remove_dead_code,
            gather_reads,
        ]

    def early_passes(self) -> list[Pass]:
        """The passes of one kind of GPU that see products as the model gave them. They leave no big operator."""
        return [expand_composites]

    def default_job(self, tensor: KernelTensor, output: KernelTensor) -> tuple[Job, int | None]:
        nest, threads = default_gpu_schedule(tensor)
        return whole_job(tensor, output, nest), threads

    def place_loops(self, job: Job, threads: int | None) -> loops.Body:
        return launch(lower(job), job.nest, threads)

    def with_accurate_sums(self, body: loops.Body) -> loops.Body:
        """The loops are already those of one thread, which has no lanes."""
        return sum_in_blocks(body, 1)

    def grid_size(self, procedure: loops.Procedure) -> Size:
        blocks = exprs.size_of(launch_of(procedure).grid.extent)
        assert blocks is not None, "the number of blocks must be a size"
        return blocks

    def build_kernel(self, procedure: loops.Procedure, title: str) -> Kernel:
        """Beyond the procedure's parameters, the kernel takes a place to report a failure and the number of blocks."""
        params = [*(param.dtype for param in procedure.params), pointer_to(int64), int64]
        source = self.write_source(procedure)
        symbol = kernel_symbol(source.text + repr(params))
        text = source.text.replace(PLACEHOLDER, symbol)
        kernel = kernel_for(procedure, title, symbol, source.messages, text.encode())
        kernel = kernel.replace(sizes=kernel.sizes + 1, threads=launch_of(procedure).threads)
        return self.compile_source(kernel, procedure, params)

    @abc.abstractmethod
    def write_source(self, procedure: loops.Procedure) -> Source:
        """The procedure in this GPU's language."""

    def compile_source(self, kernel: Kernel, procedure: loops.Procedure, params: list[DType]) -> Kernel:
        """`kernel` has its source as its machine code. That suits a GPU whose driver compiles source."""
        return kernel
