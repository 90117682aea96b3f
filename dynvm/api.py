"""`dynvm.compile`. The compiler is imported only when it is called, which keeps loading and running light."""

from collections.abc import Mapping
from typing import Any

from dynvm.bytecode.executable import Executable
from dynvm.errors import InputError, UnsupportedError


def compile(
    model: Any, target: str = "cpu", *, operators: Mapping[str, type] | None = None, checked: bool = False
) -> Executable:
    """Compile a model for inputs of any size.

    It is ONNX, as a path, bytes or an `onnx.ModelProto`; or a `dynvm.lang.function`, or a list or dict of those.
    `operators` gives the custom operator for each "domain.OpType". If `checked`, their kernels check every index.
    """
    if target not in ("cpu", "cuda"):
        raise UnsupportedError(f"the target {target!r} is not available\n  hint: the targets are 'cpu' and 'cuda'")
    from dynvm.compiler.pipeline import compile_module
    from dynvm.gpu.target import CudaTarget
    from dynvm.ir.graph import Module
    from dynvm.ops.custom.building import checking

    with checking(checked):
        if callable(model) or isinstance(model, list | tuple | Mapping):
            from dynvm.frontend.python.entries import import_functions

            if operators:
                raise InputError("`operators` is for ONNX nodes\n  hint: a model in Python just calls its operators")
            module, records = import_functions(model)
        else:
            from dynvm.frontend.onnx.importer import import_onnx

            module, records = Module({"main": import_onnx(model, operators)}), []
    return Executable(compile_module(module, CudaTarget() if target == "cuda" else None), records)
