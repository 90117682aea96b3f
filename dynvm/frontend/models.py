"""Chooses the front end for a model. Each is imported only when it is needed."""

from collections.abc import Mapping

from dynvm.errors import InputError
from dynvm.ir.graph import Module
from dynvm.ops.custom.building import checking


def import_model(
    model: object, dims: Mapping[str, int | tuple[int, int]] | None, operators: Mapping[str, type] | None, checked: bool
) -> tuple[Module, list[type]]:
    """The graph IR, and the classes of its records. The arguments are those of `dynvm.compile`."""
    with checking(checked):
        if callable(model) or isinstance(model, list | tuple | Mapping):
            from dynvm.frontend.python.entries import import_functions

            if operators:
                raise InputError("`operators` is for ONNX nodes\n  hint: a model in Python just calls its operators")
            return import_functions(model, dims)
        from dynvm.frontend.onnx.importer import import_onnx

        return Module({"main": import_onnx(model, operators, dims)}), []
