"""Chooses the front end for a model. Each is imported only when it is needed."""

import importlib.util
import os
import sys
from collections.abc import Mapping

from dynvm.errors import InputError, UnsupportedError
from dynvm.ir.graph import Module
from dynvm.ops.custom.building import checking


def import_model(
    model: object, dims: Mapping[str, int | tuple[int, int]] | None, operators: Mapping[str, type] | None, checked: bool
) -> tuple[Module, list[type]]:
    """The graph IR, and the classes of its records. The arguments are those of `dynvm.compile`."""
    with checking(checked):
        if is_pytorch(model):
            if operators:
                raise InputError("`operators` is for ONNX nodes, and this is a PyTorch model")
            if importlib.util.find_spec("torch") is None:
                raise UnsupportedError("compiling a .pt2 file needs PyTorch\n  hint: pip install 'dynvm[torch]'")
            from dynvm.frontend.torch.importer import import_torch

            return Module({"main": import_torch(model, dims)}), []
        if callable(model) or isinstance(model, list | tuple | Mapping):
            from dynvm.frontend.python.entries import import_functions

            if operators:
                raise InputError("`operators` is for ONNX nodes\n  hint: a model in Python just calls its operators")
            return import_functions(model, dims)
        from dynvm.frontend.onnx.importer import import_onnx

        return Module({"main": import_onnx(model, operators, dims)}), []


def is_pytorch(model: object) -> bool:
    """An object can be PyTorch's only if that has been imported, so asking imports nothing."""
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model).endswith(".pt2")
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.export.ExportedProgram | torch.nn.Module)
