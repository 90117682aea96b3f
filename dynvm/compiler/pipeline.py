"""The compiler, from graph IR to an executable."""

import contextlib
import functools
import os
from collections.abc import Callable

import numpy as np

from dynvm.bytecode.executable import Executable
from dynvm.bytecode.program import Program
from dynvm.bytecode.verifier import verify_program
from dynvm.compiler import progress
from dynvm.compiler.backends import AnyTarget
from dynvm.compiler.constants import (
    choose_gpu_products,
    choose_tuned,
    fold_constants,
    fold_filters,
    fold_scales,
    recognise_patterns,
)
from dynvm.compiler.counting import separate_counts
from dynvm.compiler.emit import emit_program
from dynvm.compiler.fusion import fuse
from dynvm.compiler.hoisting import hoist_from_loops
from dynvm.compiler.kernels import KernelTable
from dynvm.compiler.launching.blas import offer_products_to_blas
from dynvm.compiler.launching.counts import keep_counts_on_device
from dynvm.compiler.launching.grouping import group_launches
from dynvm.compiler.reads import gather_reads
from dynvm.compiler.simplify import hoist_checks, remove_dead_code, share_common
from dynvm.compiler.tails import sink_result_checks
from dynvm.compiler.workers import Workers
from dynvm.cpu.target import Target, host
from dynvm.gpu.target import CudaTarget
from dynvm.ir.graph import Function, Module, all_nodes
from dynvm.ir.graph_verifier import verify_function
from dynvm.tuning.gpu.products.layers import merge_layers, reshape_before_layers
from dynvm.tuning.gpu.products.rounding import round_operands
from dynvm.tuning.layout import carry_layout
from dynvm.vm.limits import processors
from dynvm.vm.machine import VirtualMachine

Pass = Callable[[Function], Function]
_NODES_PER_WORKER, _MOST_WORKERS = 200, 7


def passes(target: AnyTarget) -> list[Pass]:
    tune: Pass = functools.partial(choose_tuned, target=target)
    fold: Pass = functools.partial(fold_constants, run=evaluate)
    fold_scalars: Pass = functools.partial(fold_constants, run=evaluate, most=1)  # so that patterns see their factors
    recognise: Pass = functools.partial(recognise_patterns, target=target)
    products: Pass = functools.partial(choose_gpu_products, target=target)
    on_cpu = isinstance(target, Target)
    # Folding runs on the host. So it can pack weights for the CPU's operators, but cannot run a GPU's.
    for_target: list[Pass] = (
        [functools.partial(fold_filters, run=evaluate), recognise, remove_dead_code, tune, share_common, fold]
        if on_cpu
        else [
            fold_scalars,
            functools.partial(round_operands, target=target),
            share_common,
            remove_dead_code,
            recognise,
            remove_dead_code,
            products,
            remove_dead_code,
            fold,
            merge_layers,
            reshape_before_layers,
            tune,
            remove_dead_code,
            gather_reads,
        ]
    )
    return [
        hoist_checks,
        remove_dead_code,
        sink_result_checks,
        separate_counts,
        hoist_from_loops,
        carry_layout,
        share_common,
        remove_dead_code,
        fold_scales,
        *for_target,
        remove_dead_code,
        functools.partial(fuse, stage=on_cpu),
        remove_dead_code,
    ]


def launch_passes(target: AnyTarget) -> list[Pass]:
    """They follow the others, and change how kernels are launched but not what they compute."""
    if not isinstance(target, CudaTarget):
        return []
    return [keep_counts_on_device, group_launches, offer_products_to_blas]


def compile_function(function: Function, target: AnyTarget | None = None) -> Executable:
    return Executable(compile_module(Module({"main": function}), target))


def compile_module(module: Module, target: AnyTarget | None = None) -> Program:
    target = target or host()
    nodes = sum(1 for function in module.entries.values() for _ in all_nodes(function.body))
    helpers = min(processors() - 1, _MOST_WORKERS)
    # Numba is so slow that even a small model gains from workers, unless its kernels are in the cache.
    early = min(helpers, nodes // _NODES_PER_WORKER)
    workers = Workers(early, late=helpers - early if isinstance(target, CudaTarget) else 0)
    return _compile(module, passes(target), target, workers)


def evaluate(function: Function) -> list[np.ndarray]:
    """The results of a function that takes no inputs and has no size that depends on data."""
    steps: list[Pass] = [remove_dead_code, share_common, fuse, remove_dead_code]
    with progress.reported_to(None):  # this is one step of another compile
        program = _compile(Module({"main": function}), steps, host(), Workers())
    return VirtualMachine(Executable(program)).run({})


def optimise(function: Function, steps: list[Pass]) -> Function:
    verifying = bool(os.environ.get("DYNVM_VERIFY"))
    if verifying:
        verify_function(function, "the front end")
    for done, step in enumerate(steps):
        progress.report("optimising", done, len(steps))
        function = step(function)
        if verifying:
            verify_function(function, getattr(step, "func", step).__name__)
    return function


def _compile(module: Module, steps: list[Pass], target: AnyTarget, workers: Workers) -> Program:
    with contextlib.closing(workers):
        entries = {name: optimise(function, steps) for name, function in module.entries.items()}
        with progress.reported_to(None):
            planned = {name: optimise(function, launch_passes(target)).body for name, function in entries.items()}
        table = KernelTable(list(planned.values()), target, workers)
    progress.report("writing bytecode")
    program = emit_program(Module(entries, module.records), planned, table)
    try:
        verify_program(program)
    except ValueError as fault:
        raise AssertionError(f"invalid bytecode: {fault}") from None
    return program
