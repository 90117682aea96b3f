"""LLVM IR to object code, and object code into this process."""

import functools
import platform
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from dynvm.cpu import dot_product
from dynvm.cpu.processor import Processor, host
from dynvm.errors import FileError, UnsupportedError


@functools.cache
def _machine(target: Processor) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def to_bitcode(source: str) -> bytes:
    """Target-neutral bitcode for LLVM IR text."""
    with llvm.parse_assembly(source, llvm.create_context()) as module:
        module.verify()
        return module.as_bitcode()


def to_object(bitcode: bytes, target: Processor, optimise: bool = False) -> bytes:
    """Machine code. Kernels are written as they should run and need no `optimise`, which is slow."""
    machine = _machine(target)
    context = llvm.create_context()
    try:
        module = llvm.parse_bitcode(bitcode, context)
    except RuntimeError as error:
        problem = f"a kernel's bitcode cannot be read: {str(error).splitlines()[-1]}"
        raise FileError(f"{problem}\n  hint: if a newer llvmlite wrote it, upgrade this one") from None
    with module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        defined = {function.name for function in module.functions}
        dots = [lanes for lanes in (2, 4, 8, 16) if dot_product.name(lanes) in defined]
        for lanes in dots:
            if dot_product.has_instruction(lanes, target):
                module.link_in(_specific(dot_product.specific(lanes), module, context))
        module.verify()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2 * optimise))
        if optimise:
            passes = builder.getModulePassManager()
        else:
            passes = llvm.create_new_module_pass_manager()
            if dots:
                passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return machine.emit_object(module)


def _specific(source: str, host: llvm.ModuleRef, context: llvm.ContextRef) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source, context)
    module.triple, module.data_layout = host.triple, host.data_layout
    return module


def link(objects: list[bytes], exports: Iterable[str], imports: dict[str, int]) -> tuple[Any, Any]:
    """What must be kept alive, and the addresses by name."""
    _machine(host())
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    # One each, since a shared one never gives memory back. JITLink keeps an object's sections together; the older
    # linker maps them one by one, and aborts the process if they land over 2 GB apart.
    try:
        jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        return jit, builder.link(jit, "dynvm")
    except RuntimeError as error:
        hint = "the C library may lack a function that it calls, or the system may forbid generated code"
        raise UnsupportedError(f"machine code cannot be linked into this process: {error}\n  hint: {hint}") from None


def host_target() -> Processor:
    features = ",".join(sorted(llvm.get_host_cpu_features().flatten().split(",")))
    if not features:  # LLVM cannot tell on some systems, and the processor's name would imply some that go unrecorded
        return Processor(llvm.get_process_triple(), "x86-64" if platform.machine() == "x86_64" else "generic", "")
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
