"""LLVM IR to object code, and object code into this process."""

import functools
from collections.abc import Iterable

import llvmlite
import llvmlite.binding as llvm

from dynvm import cache
from dynvm.cpu import dot_product
from dynvm.cpu.target import Target, host

TOOLCHAIN = f"llvmlite {llvmlite.__version__}, LLVM {llvm.llvm_version_info}"


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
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


def to_object(bitcode: bytes, target: Target, optimise: bool = False) -> bytes:
    """Machine code. Kernels are written as they should run and need no `optimise`, which is slow."""
    machine = _machine(target)
    context = llvm.create_context()
    with llvm.parse_bitcode(bitcode, context) as module:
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


def cached_object(bitcode: bytes, target: Target) -> bytes:
    return cache.cached(cache.digest("kernel", TOOLCHAIN, repr(target), bitcode), lambda: to_object(bitcode, target))


class Library:
    """Linked code, which stays in memory as long as this object does. It may call the C libraries in the process."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str], imports: dict[str, int] | None = None) -> None:
        _machine(host())
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        # One each, since a shared one never gives memory back. JITLink keeps an object's sections together; the older
        # linker maps them one by one, and aborts the process if they land over 2 GB apart.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._code = builder.link(self._jit, "dynvm")

    def __getitem__(self, name: str) -> int:
        return self._code[name]
